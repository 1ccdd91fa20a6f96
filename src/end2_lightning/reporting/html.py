"""Write a self-contained HTML report, and save its figures and tables as separate files too."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure
from PIL import Image

from end2_lightning.artifacts.manifest import replace_report
from end2_lightning.artifacts.run_directory import FIGURES_DIRECTORY, REPORT_FILE, TABLES_DIRECTORY
from end2_lightning.deployment.verdict import Verdict
from end2_lightning.metrics.specs import METRIC_FORMATS
from end2_lightning.reporting.figures import Plot
from end2_lightning.reporting.latex import format_latex
from end2_lightning.reporting.table_format import ReportTable
from end2_lightning.utils.diagnostics import Finding

#: A longer table is moved below the figures.
MAX_SHORT_TABLE_ROWS = 30
SCREEN_DPI = 130
PRINT_DPI = 200
CSS_PIXELS_PER_INCH = 110
MATPLOTLIB_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.titley": 1.0,  # automatic title positioning is slow
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "pdf.fonttype": 42,  # embeds TrueType fonts instead of Type 3
    "text.parse_math": False,  # class names may contain dollar signs
}

type Section = ReportTable | Plot


@dataclass(frozen=True)
class EmbeddedImage:
    """A PNG in base64, with its display width in CSS pixels."""

    base64_data: str
    width: int


def write_page(
    output_directory: Path,
    title: str,
    introduction: str,
    tables: Sequence[ReportTable],
    plots: Sequence[Plot],
    verdict: Verdict | None = None,
    warnings: Sequence[Finding] = (),
    notices: Sequence[Finding] = (),
    details: Mapping[str, str] | None = None,
    for_print: bool = False,
    main_sections: Sequence[Section] = (),
    is_collapsed: bool = False,
    lead_sections: Sequence[Section] = (),
) -> None:
    """Replace the report in a directory.

    Args:
        output_directory: The directory of a run, a sweep or an evaluation.
        title: The page's heading.
        introduction: The paragraph below `title`.
        tables: The tables. Those without rows are omitted.
        plots: The figures.
        verdict: The deployment verdict, if any.
        warnings: The findings that are highlighted. With a `verdict`, they are collapsed below it.
        notices: The findings on how the data was parsed. Those among `warnings` are omitted.
        details: Preformatted texts by heading, which are collapsed at the end of the page.
        for_print: Whether to also write each figure as PDF, and each table as Markdown and LaTeX.
        main_sections: The error analysis, which is collapsed, and comes before `tables` and `plots`.
        is_collapsed: Whether `tables` and `plots` are collapsed.
        lead_sections: Tables and figures that come first, in this order, and are never collapsed.
    """
    tables = [table for table in tables if table.rows]
    main_sections = _drop_empty_tables(main_sections)
    lead_sections = _drop_empty_tables(lead_sections)
    lead_plots = [section for section in lead_sections if isinstance(section, Plot)]
    lead_tables = [section for section in lead_sections if isinstance(section, ReportTable)]
    main_plots = [section for section in main_sections if isinstance(section, Plot)]
    main_tables = [section for section in main_sections if isinstance(section, ReportTable)]

    files, images = _render_plots([*lead_plots, *main_plots, *plots], for_print)
    if for_print:
        files |= _render_tables([*lead_tables, *tables])

    warning_texts = [str(warning) for warning in warnings]
    verdict_warnings = [] if verdict is None else verdict.warnings
    page = _load_template().render(
        title=title,
        introduction=introduction,
        verdict=verdict,
        warnings=[*verdict_warnings, *warning_texts],
        notices=[notice for notice in notices if str(notice) not in warning_texts],
        lead_sections=lead_sections,
        main_sections=main_sections,
        is_collapsed=is_collapsed,
        sections=_sort_sections(tables, plots),
        images=images,
        glossary=_build_glossary(main_tables, [*lead_tables, *tables]),
        details={} if details is None else details,
    )
    files[REPORT_FILE] = page.encode()
    replace_report(output_directory, files)


def render_figure(figure: Figure, name: str, for_print: bool) -> dict[str, bytes]:
    """Return the files of `figure` by relative path: `name`.png and, if `for_print`, `name`.pdf."""
    _freeze_layout(figure)
    stem = f"{FIGURES_DIRECTORY}/{name}"
    dpi = PRINT_DPI if for_print else SCREEN_DPI
    files = {f"{stem}.png": _encode_figure(figure, "png", dpi)}
    if for_print:
        files[f"{stem}.pdf"] = _encode_figure(figure, "pdf", dpi)
    return files


def _drop_empty_tables(sections: Sequence[Section]) -> list[Section]:
    return [section for section in sections if isinstance(section, Plot) or section.rows]


def _render_plots(
    plots: Sequence[Plot], for_print: bool
) -> tuple[dict[str, bytes], dict[str, EmbeddedImage]]:
    """Draw `plots`, and return their files by relative path and their images by plot name."""
    files: dict[str, bytes] = {}
    images = {}
    with matplotlib.rc_context(MATPLOTLIB_STYLE):
        for plot in plots:
            png_name = f"{FIGURES_DIRECTORY}/{plot.name}.png"
            if plot.png is None:
                figure = plot.draw()
                files |= render_figure(figure, plot.name, for_print)
                width_inches = figure.get_figwidth()
            else:
                files[png_name] = plot.png
                width_inches = Image.open(io.BytesIO(plot.png)).width / SCREEN_DPI
            png = files[png_name]
            width = round(CSS_PIXELS_PER_INCH * width_inches)
            images[plot.name] = EmbeddedImage(base64.b64encode(png).decode(), width)
    return files, images


def _render_tables(tables: Sequence[ReportTable]) -> dict[str, bytes]:
    files = {}
    for table in tables:
        stem = f"{TABLES_DIRECTORY}/{table.name}"
        files[f"{stem}.md"] = table.to_markdown().encode()
        files[f"{stem}.tex"] = format_latex(table).encode()
    return files


def _sort_sections(tables: Sequence[ReportTable], plots: Sequence[Plot]) -> list[Section]:
    short_tables = [table for table in tables if len(table.rows) <= MAX_SHORT_TABLE_ROWS]
    long_tables = [table for table in tables if len(table.rows) > MAX_SHORT_TABLE_ROWS]
    return [*short_tables, *plots, *long_tables]


def _build_glossary(
    main_tables: Sequence[ReportTable], tables: Sequence[ReportTable]
) -> dict[str, str]:
    """Return the description of each metric that heads a column, or a row of `main_tables`, by label."""
    headings: set[str] = set()
    for table in [*main_tables, *tables]:
        headings.update(table.header)
    for table in main_tables:
        headings.update(row[0] for row in table.rows)

    glossary = {}
    for metric_format in METRIC_FORMATS.values():
        if metric_format.label in headings:
            glossary[metric_format.label] = metric_format.description
    return glossary


@cache
def _load_template() -> jinja2.Template:
    source = Path(__file__).with_name("page.html").read_text("utf-8")
    return jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)


def _freeze_layout(figure: Figure) -> None:
    """Run the layout engine of `figure` and remove it. With an engine, every `savefig` draws the figure twice."""
    layout_engine = figure.get_layout_engine()
    if layout_engine is not None:
        layout_engine.execute(figure)
    # `set_layout_engine(None)` selects the engine that these parameters enable.
    with matplotlib.rc_context(
        {"figure.constrained_layout.use": False, "figure.autolayout": False}
    ):
        figure.set_layout_engine(None)


def _encode_figure(figure: Figure, file_format: str, dpi: int) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, dpi=dpi)
    return buffer.getvalue()
