"""A table file in any common format yields the same features as clean CSV, or an error that identifies the cause."""

import csv
import gzip
import re
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from helpers import make_loans_table, raises_user_error
from hypothesis import given, settings
from hypothesis import strategies as st
from table_helpers import assert_same_fit, compute_file_features, fit_csv, fit_file, replace_cell

from end2_lightning import UserError
from end2_lightning.tabular import file_reader, text_file
from end2_lightning.tabular.file_reader import is_table_directory, read_chunks, read_table
from end2_lightning.tabular.parse_options import ParseOptions

LOANS = make_loans_table(80)
CLEAN_CSV = LOANS.to_csv(index=False)


def format_loans(**columns):
    """Return the CSV text of `LOANS`, with `columns` replaced."""
    return LOANS.assign(**columns).to_csv(index=False)


def format_loans_with_dates(date_format):
    dates = pd.to_datetime(LOANS["opened"])
    return format_loans(opened=dates.dt.strftime(date_format))


def format_loans_with_cell(column, value):
    return replace_cell(LOANS, column, value).to_csv(index=False)


def format_loans_with_padded_names():
    frame = LOANS.rename(columns=lambda name: f" {name.upper()}  ")
    return frame.to_csv(index=False)


def format_loans_with_full_width_characters():
    text = CLEAN_CSV.replace("4113.16", "４１１３．１６")
    return text.replace("city", "ｃｉｔｙ")


def format_loans_with_space_separator():
    text = LOANS.to_csv(index=False, na_rep="?")
    return " " + text.replace(",", "   ").replace("\n", " \n ")


CSV_VARIANTS = {
    "semicolons and decimal commas": LOANS.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": LOANS.to_csv(index=False, decimal=","),
    "tabs": LOANS.to_csv(index=False, sep="\t"),
    "repeated spaces": format_loans_with_space_separator(),
    "byte-order mark": CLEAN_CSV.encode("utf-8-sig"),
    "UTF-16": CLEAN_CSV.encode("utf-16"),
    "Windows-1252": CLEAN_CSV.encode("cp1252"),
    "CRLF": CLEAN_CSV.replace("\n", "\r\n"),
    "CR": CLEAN_CSV.replace("\n", "\r"),
    "title rows": f"Loans, by branch\nExported 2024-05-01,,,,,,\n\n{CLEAN_CSV}",
    "blank rows": CLEAN_CSV.replace("\n", "\n\n,,,,,,\n", 4),
    "trailing separator": CLEAN_CSV.replace("\n", ",\n"),
    "index column": LOANS.to_csv(),
    "padded upper-case names": format_loans_with_padded_names(),
    "spaces after commas": CLEAN_CSV.replace(",", ", "),
    "mixed-case cells": CLEAN_CSV.replace("Zürich", "ZÜRICH ", 3).replace(",yes\n", ",Yes\n", 2),
    "NUL padding": CLEAN_CSV.replace("Zürich", "Zürich\0\0", 3),
    "full-width characters": format_loans_with_full_width_characters(),
    "currency and thousands": format_loans(
        income=LOANS["income"].map("${:,.2f}".format, na_action="ignore")
    ),
    "day first": format_loans_with_dates("%d/%m/%Y"),
    "month first": format_loans_with_dates("%m/%d/%Y"),
    "dotted dates": format_loans_with_dates("%d.%m.%y"),
    "month names": format_loans_with_dates("%d %b %Y"),
}


@pytest.fixture(scope="module")
def clean_fit(tmp_path_factory):
    return fit_file(tmp_path_factory.mktemp("clean") / "loans.csv", CLEAN_CSV)


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_matches_clean_csv(tmp_path, clean_fit, variant):
    fitted = fit_file(tmp_path / "loans.csv", CSV_VARIANTS[variant])
    assert_same_fit(fitted, clean_fit)


@pytest.mark.parametrize("token", ["NA", "n/a", "?", "NULL", "-", "#N/A"])
def test_default_missing_token_matches_empty_cell(tmp_path, clean_fit, token):
    content = LOANS.to_csv(index=False, na_rep=token)
    assert_same_fit(fit_file(tmp_path / "loans.csv", content), clean_fit)


@pytest.mark.parametrize("file_name", ["loans.xlsx", "loans.parquet"])
def test_binary_format_matches_clean_csv(tmp_path, clean_fit, file_name):
    frame = LOANS.assign(opened=pd.to_datetime(LOANS["opened"]))
    path = tmp_path / file_name
    if path.suffix == ".xlsx":
        frame.to_excel(path, index=False, startrow=2)
    else:
        frame.to_parquet(path)
    assert_same_fit(fit_file(path), clean_fit)


@pytest.fixture(
    params=["a.csv.gz", "a.csv.bz2", "a.csv.xz", "a.csv.zip", "a.zip", "A.CSV.GZ", "a.jsonl.gz"]
)
def compressed_path(request, tmp_path):
    path = tmp_path / request.param
    if "jsonl" in path.name:
        LOANS.to_json(path, orient="records", lines=True)
    else:
        LOANS.to_csv(path, index=False, sep=";", decimal=",", encoding="cp1252")
    return path


def test_compressed_file_matches_clean_csv(compressed_path, clean_fit):
    assert_same_fit(fit_file(compressed_path), clean_fit)
    features = compute_file_features(clean_fit.schema, compressed_path)
    assert np.array_equal(features, clean_fit.features)


def test_corrupt_compressed_file_raises(compressed_path):
    truncated_content = compressed_path.read_bytes()[:200]
    for content in (truncated_content, CLEAN_CSV):
        with raises_user_error(
            "unreadable_file", match=f"{compressed_path.name} cannot be read as a table"
        ):
            fit_file(compressed_path, content)


def test_partitioned_parquet_directory_is_one_table(tmp_path):
    directory = tmp_path / "loans"
    LOANS.to_parquet(directory, partition_cols=["city", "rooms"], index=False)
    (directory / "_SUCCESS").touch()
    (directory / ".part.crc").touch()
    sorted_loans = LOANS.sort_values(["city", "rooms"], kind="stable")
    expected = fit_csv(tmp_path / "loans.csv", sorted_loans)

    assert is_table_directory(directory)
    assert np.array_equal(compute_file_features(expected.schema, directory), expected.features)
    table = read_table(directory, ["repaid"], ParseOptions())
    assert table.data_row_indices.tolist() == list(range(80))


def test_is_table_directory_requires_only_parquet_files(tmp_path):
    assert not is_table_directory(tmp_path)
    LOANS.to_parquet(tmp_path / "a.parquet")
    assert not is_table_directory(tmp_path / "a.parquet")
    (tmp_path / "cat.png").touch()
    assert not is_table_directory(tmp_path)


def test_parquet_files_with_different_columns_raise(tmp_path):
    LOANS.drop(columns="rooms").to_parquet(tmp_path / "a.parquet")
    LOANS.to_parquet(tmp_path / "b.parquet")
    with raises_user_error("missing_column", match=r"b\.parquet.*'rooms'"):
        fit_file(tmp_path)


def measure_peak_read_memory(path, row_count):
    """Return the peak bytes allocated while a gzip file of `row_count` rows is read in chunks."""
    generator = np.random.default_rng(0)
    tokens = [generator.bytes(150).hex() for _ in range(row_count)]
    frame = make_loans_table(row_count).assign(token=tokens)
    frame.to_csv(path, compression={"method": "gzip", "compresslevel": 1})
    # A smaller file would not fill gzip's fixed input buffer, and the buffer would be mistaken for growth.
    assert path.stat().st_size > 2 * gzip.READ_BUFFER_SIZE

    tracemalloc.start()
    chunks = read_chunks(path, ["repaid"], ParseOptions())
    assert sum(map(len, chunks)) == row_count
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes


def test_read_chunks_memory_is_independent_of_row_count(tmp_path, monkeypatch):
    monkeypatch.setattr(file_reader, "ROWS_PER_CHUNK", 200)
    monkeypatch.setattr(text_file, "MAX_DETECTION_BYTES", 10_000)
    small_file_bytes = measure_peak_read_memory(tmp_path / "a.csv.gz", 1600)
    large_file_bytes = measure_peak_read_memory(tmp_path / "a.csv.gz", 6400)
    assert large_file_bytes < 1.1 * small_file_bytes


@pytest.fixture
def json_lines():
    """The rows of `LOANS` as JSON objects, without the keys of missing values."""
    return [row.dropna().to_json() for _, row in LOANS.iterrows()]


def test_json_lines_may_omit_keys(tmp_path, clean_fit, json_lines):
    fitted = fit_file(tmp_path / "loans.jsonl", "\n\n".join(json_lines))
    assert_same_fit(fitted, clean_fit)


def test_truncated_json_line_raises(tmp_path, json_lines):
    content = f"{json_lines[0]}\n{json_lines[1][:-9]}"
    with raises_user_error("invalid_json", match=r"loans\.ndjson, line 2,"):
        fit_file(tmp_path / "loans.ndjson", content)


AMBIGUOUS_NUMBERS = [f"{index % 9 + 1},250" for index in range(80)]
#: The file's content, the error code, and a part of the message.
INVALID_FILES = {
    "word among numbers": (
        format_loans_with_cell("income", "lots"),
        "invalid_cell",
        "row 7, column 'income': 'lots'",
    ),
    "invalid date": (
        format_loans_with_cell("opened", "2023-02-30"),
        "invalid_cell",
        "row 7, column 'opened'",
    ),
    "ambiguous dates": (format_loans_with_dates("01/%m/%Y"), "ambiguous_date", "data.day_first"),
    "ambiguous numbers": (
        format_loans(income=AMBIGUOUS_NUMBERS),
        "ambiguous_number",
        "data.decimal",
    ),
    "unclosed quote": (CLEAN_CSV.replace(",yes\n", ',"yes\n', 1), "unclosed_quote", "row"),
    "short row": (CLEAN_CSV + "1,2\n", "ragged_input", "row 82, has 2 cells"),
    "duplicate column": (CLEAN_CSV.replace("rooms", "City"), "duplicate_column", "'city'"),
    "header only": (CLEAN_CSV.partition("\n")[0], "empty_input", "no rows"),
    "empty file": ("", "empty_input", "empty"),
    "ARFF": (
        f"% Loans\n@RELATION loans\n@ATTRIBUTE repaid {{yes,no}}\n@DATA\n{CLEAN_CSV}",
        "unreadable_file",
        "ARFF",
    ),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_invalid_file_raises_with_cause(tmp_path, case):
    content, code, expected_text = INVALID_FILES[case]
    with raises_user_error(code, match=re.escape(expected_text)) as raised:
        fit_file(tmp_path / "loans.csv", content)
    assert "loans.csv" in str(raised.value)


def test_misspelled_target_raises_with_suggestion(tmp_path):
    with raises_user_error("missing_column", match=r"loans\.csv.*'repayed'.*'repaid'"):
        fit_file(tmp_path / "loans.csv", CLEAN_CSV, target="repayed")


@pytest.mark.parametrize(
    "cell",
    [
        "Hello,\nit is soft, warm, and cheap",
        "a, b\nc, d, e\nf, g, h\ni, j",
        'say "hi"\n\nbye',
        "word " * 40_000,
    ],
    ids=["two lines", "lines as wide as rows", "quotes", "200,000 characters"],
)
def test_read_table_preserves_quoted_cell(tmp_path, cell):
    columns = {"id": ["1", "2"], "text": [cell, "plain"], "label": ["a", "b"]}
    pd.DataFrame(columns).to_csv(tmp_path / "a.csv", index=False)
    default_limit = csv.field_size_limit()

    table = read_table(tmp_path / "a.csv", ["label"], ParseOptions())
    assert table.cells.to_dict("list") == columns
    assert csv.field_size_limit() == default_limit


@pytest.mark.parametrize(
    "body", ['1,"x,a\n2,y,b\n', '1,"x,a\n2,"y",b\n', '1,"5 inch,a\n2,y,b\n3,12",c\n']
)
def test_unbalanced_quote_raises(tmp_path, body):
    path = tmp_path / "a.csv"
    path.write_text(f"id,text,label\n{body}")
    with raises_user_error("unclosed_quote", match=r"a\.csv, row 2"):
        read_table(path, ["label"], ParseOptions())


@pytest.mark.parametrize("content", ["a,b\n1,2\n,\n\n3,4\n5,6\n\n", "a\n1\n\n3\n4\n\n"])
def test_skipped_empty_row_keeps_its_index(tmp_path, content):
    path = tmp_path / "new.csv"
    path.write_text(content)
    with pytest.warns(UserWarning, match="empty_rows: .* 1 empty row"):
        (chunk,) = read_chunks(path, ["a"], ParseOptions())
    assert chunk.data_row_indices.tolist() == [0, 2, 3]


FILE_SIGNATURES = [b"", b"PK\x03\x04", b"PAR1", b"\xff\xfe", b"a,repaid\n"]
INSERTIONS = [
    *',;\t"\n\r -.',
    "\0",
    "é",
    "1e999",
    "inf",
    "NA",
    "9" * 30,
    "31/31/2020",
    "0001-01-01",
    "repaid",
    "=1",
]


def mutate_clean_csv(start, length, replacement):
    return CLEAN_CSV[:start] + replacement + CLEAN_CSV[start + length :]


RANDOM_BYTES = st.tuples(st.sampled_from(FILE_SIGNATURES), st.binary()).map(b"".join)
MUTATED_CSVS = st.builds(
    mutate_clean_csv, st.integers(0, 900), st.integers(0, 12), st.sampled_from(INSERTIONS)
)


@settings(max_examples=120)
@given(
    content=st.one_of(RANDOM_BYTES, MUTATED_CSVS),
    suffix=st.sampled_from(
        ["csv", "csv", "csv", "xlsx", "parquet", "jsonl", "csv.gz", "csv.xz", "zip"]
    ),
)
def test_arbitrary_content_yields_finite_features_or_user_error(tmp_path_factory, content, suffix):
    path = tmp_path_factory.getbasetemp() / f"any.{suffix}"
    try:
        fitted = fit_file(path, content)
    except UserError as error:
        assert path.name in str(error)
    else:
        assert np.isfinite(fitted.features).all()
