"""The parts of a sweep's report that depend on its study."""

from collections.abc import Sequence
from dataclasses import dataclass

from end2_lightning.reporting.html import Section
from end2_lightning.reporting.table_format import ReportTable


@dataclass(frozen=True)
class ReportContent:
    """The text, tables and figures of a sweep's page.

    Attributes:
        introduction: The sentence below the title.
        sections: The tables and figures that are visible, in page order.
        collapsed_tables: The tables that follow them, under one collapsed heading.
    """

    introduction: str
    sections: Sequence[Section]
    collapsed_tables: Sequence[ReportTable]
