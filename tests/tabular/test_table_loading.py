"""The keys under `data` resolve irregular tables, both in training and in the saved reader."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_loans_table, raises_user_error
from table_helpers import convert_to_serial_dates

from end2_lightning.config import TableDataConfig, TextDataConfig
from end2_lightning.data.reader import Reader
from end2_lightning.ingestion.loaders import load_table, load_text
from end2_lightning.ingestion.modality_inference import prepare_in_memory_inputs
from end2_lightning.tabular.array_reader import apply_reading_options
from end2_lightning.utils import diagnostics

LOANS = make_loans_table(120).drop(columns="loan_id")
SERIAL_DATES = convert_to_serial_dates(LOANS["opened"])


def load_dataset(directory, frame, file_encoding="utf-8", **options):
    """Save `frame` as rows.csv in `directory`, and load it with the keys `options` under `data`."""
    path = directory / "rows.csv"
    frame.to_csv(path, index=False, encoding=file_encoding)
    config = TableDataConfig(
        path=str(path),
        target="repaid",
        split="random",
        validation_size=0.1,
        text_encoder=None,
        **options,
    )
    return load_table(config, directory)


def get_column(dataset, name):
    schema = dataset.kind.columns
    return schema.columns[schema.names.index(name)]


def reload_reader(dataset):
    """Return the reader of `dataset` as it would be loaded from a bundle."""
    return Reader.from_spec(dataset.kind.reader.to_spec())


@pytest.mark.parametrize("text_count", [20, 70])
def test_data_numeric_coerces_text_to_missing_values(tmp_path, text_count):
    frame = LOANS.astype({"income": object})
    frame.loc[: text_count - 1, "income"] = [f"See order {index}" for index in range(text_count)]
    with raises_user_error("invalid_cell", match=r"row 2, column 'income'.*data\.numeric"):
        load_dataset(tmp_path, frame)

    with diagnostics.collect_findings() as findings:
        reader = reload_reader(load_dataset(tmp_path, frame, numeric=["income"]))
        chunks = reader.iterate_chunks(tmp_path / "rows.csv")
        file_codes = np.concatenate([chunk.inputs for chunk in chunks])
        dict_codes = reader.encode_inputs(frame.iloc[0].to_dict(), "x")

    messages = [finding.sentence for finding in findings if finding.code == "coerced_cells"]
    training_message, file_message, dict_message = messages
    assert f"{text_count} " in training_message
    assert f"{text_count} " in file_message
    assert f"{text_count} " not in dict_message

    expected_incomes = LOANS["income"].mask(LOANS.index < text_count)
    np.testing.assert_array_equal(file_codes[:, 0], expected_incomes)
    np.testing.assert_array_equal(dict_codes, file_codes[:1])


def test_data_numeric_raises_on_column_without_numbers(tmp_path):
    with raises_user_error("invalid_cell", match=r"'city'.*data\.numeric"):
        load_dataset(tmp_path, LOANS, numeric=["city"])


@pytest.mark.parametrize("word_count", [20, 60, 90])
def test_words_among_dates_raise_with_working_hints(tmp_path, word_count):
    words = ["pending", "not yet"]
    frame = LOANS.copy()
    frame.loc[: word_count - 1, "opened"] = np.resize(words, word_count)
    expected_message = r"'opened'.*data\.missing.*data\.categorical or data\.drop.*'not yet'"
    with raises_user_error("invalid_cell", match=expected_message):
        load_dataset(tmp_path, frame)

    dataset = load_dataset(tmp_path, frame, missing=words)
    assert get_column(dataset, "opened").column_type == "date"

    dataset = load_dataset(tmp_path, frame, drop=["opened"])
    assert "opened" not in dataset.kind.columns.names

    dataset = load_dataset(tmp_path, frame, categorical=["opened"], keep_rare_categories=True)
    assert get_column(dataset, "opened").column_type == "category"


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("opened", SERIAL_DATES),
        ("field_7", SERIAL_DATES.astype(object).mask(LOANS.index < 50, LOANS["opened"])),
    ],
    ids=["event name", "mixed with formatted dates"],
)
def test_serial_dates_match_formatted_dates(tmp_path, name, cells):
    expected = load_dataset(tmp_path, LOANS).train.inputs
    frame = LOANS.assign(opened=cells).rename(columns={"opened": name})
    assert load_dataset(tmp_path, frame).train.inputs.equal(expected)


def test_data_numeric_overrides_serial_dates(tmp_path):
    dataset = load_dataset(tmp_path, LOANS.assign(opened=SERIAL_DATES), numeric=["opened"])
    assert get_column(dataset, "opened").column_type == "number"


@pytest.mark.parametrize(
    ("extra_name", "default_cell"), [("note", ""), ("", ""), ("source", "web")]
)
def test_load_text_finds_text_column_among_others(tmp_path, extra_name, default_cell):
    lines = [f"text,label,{extra_name}"]
    for index in range(30):
        extra_cell = "check" if index == 3 else default_cell
        lines.append(f"message number {index},{index % 2},{extra_cell}")
    path = tmp_path / "a.csv"
    path.write_text("\n".join(lines))

    config = TextDataConfig(path=str(path), target="label", split="random", validation_size=0.1)
    assert load_text(config, tmp_path).kind.reader.column == "text"


@pytest.fixture(scope="module")
def loans_reader(tmp_path_factory):
    """The reader of `LOANS`, which has missing values in `income` and none in `rooms`."""
    return reload_reader(load_dataset(tmp_path_factory.mktemp("loans"), LOANS))


COMPLETE_RECORD = LOANS.iloc[0].to_dict()
RECORD_WITHOUT_INCOME = LOANS.iloc[0].drop("income").to_dict()


def test_absent_optional_key_is_missing_value(loans_reader):
    single_codes = loans_reader.encode_inputs(RECORD_WITHOUT_INCOME, "x")
    batch_codes = loans_reader.encode_inputs([COMPLETE_RECORD, RECORD_WITHOUT_INCOME], "x")
    assert np.isnan(single_codes[0, 0])
    np.testing.assert_array_equal(batch_codes[1:], single_codes)


@pytest.mark.parametrize(
    ("name", "record"),
    [
        ("rooms", LOANS.iloc[0].drop("rooms").to_dict()),
        ("income", RECORD_WITHOUT_INCOME | {"incme": 1}),
    ],
    ids=["required", "misspelled"],
)
def test_absent_required_or_misspelled_key_raises(loans_reader, name, record):
    for x in (record, [COMPLETE_RECORD, record]):
        with raises_user_error("missing_column", match=repr(name)):
            loans_reader.encode_inputs(x, "x")


def test_frame_above_column_limit_raises():
    frame = pd.DataFrame(np.zeros((2, 20_001))).add_prefix("f")
    with raises_user_error("limit_exceeded", match="20,000 columns"):
        prepare_in_memory_inputs({"x": frame})


@pytest.mark.parametrize(
    ("encoding", "city"), [("cp1250", "Łódź"), ("cp1251", "Москва"), ("gbk", "北京市")]
)
def test_data_encoding_applies_to_training_and_new_files(tmp_path, capsys, encoding, city):
    frame = LOANS.assign(city=np.where(LOANS["city"] == "Bern", "Bern", city))
    dataset = load_dataset(tmp_path, frame, file_encoding=encoding, encoding=encoding)
    assert f"Encoding: {encoding}" in capsys.readouterr().out
    assert get_column(dataset, "city").categories == ["bern", city.casefold()]

    reader = reload_reader(dataset)
    expected = reader.encode_inputs(frame, "x")
    new_path = tmp_path / "new.csv"
    options_by_encoding = {encoding: {}, "utf-8": {}, "utf-32": {"encoding": "utf-32"}}
    for new_encoding, options in options_by_encoding.items():
        frame.to_csv(new_path, index=False, encoding=new_encoding)
        chunk = next(apply_reading_options(reader, options).iterate_chunks(new_path))
        np.testing.assert_array_equal(chunk.inputs, expected)


@pytest.mark.parametrize(
    ("encoding", "code"), [("klingon", "invalid_value"), ("utf-8", "unreadable_file")]
)
def test_wrong_data_encoding_raises(tmp_path, encoding, code):
    with raises_user_error(code, match=r"data\.encoding"):
        load_dataset(tmp_path, LOANS, file_encoding="cp1252", encoding=encoding)
