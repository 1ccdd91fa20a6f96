"""Console output on streams whose encoding is not UTF-8."""

import io
from contextlib import redirect_stdout

import pytest

from end2_lightning.utils import console, diagnostics

MESSAGE = "ρ = −0.2 ± 1 for 猫"


@pytest.mark.parametrize(
    ("encoding", "expected_line"),
    [
        ("utf-8", MESSAGE),
        ("cp1252", r"rho = -0.2 ± 1 for \u732b"),
        ("ascii", r"rho = -0.2 +/- 1 for \u732b"),
    ],
)
def test_output_replaces_unencodable_characters(encoding, expected_line):
    buffer = io.BytesIO()
    stream = io.TextIOWrapper(buffer, encoding)

    with redirect_stdout(stream), diagnostics.print_findings():
        console.print_message(MESSAGE)
        diagnostics.emit_note("any", MESSAGE)

    output = buffer.getvalue().decode(encoding)
    assert output.splitlines() == [expected_line, expected_line]
