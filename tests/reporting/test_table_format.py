"""The Markdown and LaTeX formats of a `ReportTable`."""

from itertools import product

from end2_lightning.reporting.latex import format_latex
from end2_lightning.reporting.table_format import ReportTable

ROW_COUNT = 100
METRIC_COUNT = 12
SPECIAL_CHARACTERS_TABLE = ReportTable("t", "T", ["Name", "Error %"], [["a_b|<i>$", "1 ± 2"]])


def make_large_table():
    rows = []
    for row_index in range(ROW_COUNT):
        cells = [f"cell{row_index}x{column_index} ± 1.234" for column_index in range(METRIC_COUNT)]
        rows.append([f"row{row_index}", *cells, "seeds"])
    return ReportTable("t", "T", ["Method", *"abcdefghijkl", "Interval covers"], rows)


def test_markdown_escapes_special_characters():
    assert r"| a_b\|\<i>$ | 1 ± 2 |" in SPECIAL_CHARACTERS_TABLE.to_markdown()


def test_latex_escapes_special_characters():
    assert r"a\_b$|$$<$i$>$\$ & 1 $\pm$ 2 \\" in format_latex(SPECIAL_CHARACTERS_TABLE)


def test_large_latex_table_contains_each_cell_once():
    latex = format_latex(make_large_table())
    for row_index, column_index in product(range(ROW_COUNT), range(METRIC_COUNT)):
        assert latex.count(f"cell{row_index}x{column_index} ") == 1
    assert latex.count("seeds") == 1  # a constant column moves to the caption


def test_large_latex_table_is_split_into_page_sized_floats():
    latex = format_latex(make_large_table())
    for latex_float in latex.split(r"\begin{table}")[1:]:
        rows = [line for line in latex_float.splitlines() if " & " in line]
        assert len(rows) <= 44
        for row in rows:
            assert row.startswith(("Method", "row"))
            assert row.count("&") <= 5
