"""The predictions, errors and schemas of `end2 serve` for each modality and task, without a server."""

import base64
import io
import json
from dataclasses import replace

import jsonschema
import numpy as np
import pandas as pd
import pytest
from helpers import raises_user_error
from http_helpers import FIXTURES, INPUTS, assert_entries_match, to_json_rows
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from end2_lightning import UserError, load
from end2_lightning.serving.http_api import array_encoder
from end2_lightning.serving.http_api.handler import PredictionHandler
from end2_lightning.serving.http_api.json_codec import build_records, encode_json
from end2_lightning.serving.http_api.openapi import build_component_schemas
from end2_lightning.serving.http_api.table_encoder import TableEncoder
from end2_lightning.tabular.schema import Column, TableSchema
from end2_lightning.tabular.table_reader import TableReader

SHOPS_MODEL = "v5/bundles/table_time/model.onnx"
IMAGE_MODEL = "v2/exports/images/model.onnx"
TEXT_MODEL = "v3/exports/text/model.onnx"
ARRAY_MODEL = "v2/bundles/module"
LOANS = to_json_rows(pd.read_csv(INPUTS / "new_loans.csv"))
SHOPS = to_json_rows(pd.read_csv(FIXTURES / "v5/bundles/new_shops.csv"))
NOTES = to_json_rows(pd.read_csv(FIXTURES / "v4/new.csv"))
PARCELS = to_json_rows(pd.read_csv(FIXTURES / "v5/new.csv", encoding="cp1250"))
TEXTS = pd.read_csv(INPUTS / "new_texts.csv")["message"].fillna("").tolist()
POINTS = np.load(INPUTS / "points.npy").tolist()
IMAGE_PATHS = sorted((INPUTS / "new").iterdir())
IMAGES = [base64.b64encode(path.read_bytes()).decode() for path in IMAGE_PATHS]

COLUMNS = [
    Column("size", "number", has_missing_values=True),
    Column("weight", "number", coerces_text=True),
    Column("kind", "category", categories=["a", "1", "true", "1.5"]),
    Column("sent", "date", has_timezone=False),
]
SCHEMA = TableSchema(COLUMNS, missing_values=["-999"], day_first=False)
READER = TableReader((8,), SCHEMA)
VALID_ROW = {"size": 1, "weight": 2, "kind": "a", "sent": "2024-01-02"}
CELLS = st.sampled_from(
    [
        *(None, True, False, 1, 1.0, 1.5, -999, 10**400, 1e308, float("nan"), float("inf")),
        *("", "NA", " A ", "1", "1.5", "-999", "yes", "\ud800", "2024-03-01", "01/02/2024"),
        "2024-03-01T10:00:00Z",
    ]
)


def create_handler(model_path, **reading_options):
    return PredictionHandler(load(FIXTURES / model_path), reading_options, max_row_count=1000)


def predict_json(handler, value):
    return json.loads(handler.predict_body(json.dumps(value).encode()).body)


def list_error_codes(entries):
    assert [entry["row"] for entry in entries] == list(range(len(entries)))
    return [entry.get("code") for entry in entries]


def encode_table_rows(rows, reader=READER):
    """Return the codes of each valid row and the error code of each other row, both by index."""
    encoder = TableEncoder(reader)
    errors = {}
    codes_by_row = {}
    for chunk in encoder.encode_rows(encoder.parse_rows(json.dumps(rows).encode()), errors):
        codes_by_row.update(zip(chunk.row_indices.tolist(), chunk.inputs, strict=True))
    return codes_by_row, {index: error.code for index, error in errors.items()}


@pytest.mark.parametrize(
    ("model_path", "rows"),
    [
        ("v2/exports/table/model.onnx", LOANS),
        ("v3/exports/columns/model.onnx", LOANS),
        ("v2/exports/regression/model.onnx", LOANS),
        (SHOPS_MODEL, SHOPS),
        ("v5/notes/model.onnx", PARCELS),
        (TEXT_MODEL, TEXTS),
        ("v5/bundles/table_accept", SHOPS),
        ("v4/labels", NOTES),
        ("v4/targets", NOTES),
        ("v4/words", TEXTS),
        (ARRAY_MODEL, POINTS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_entries_equal_predict_and_match_schemas(model_path, rows):
    handler = create_handler(model_path)

    entries = predict_json(handler, rows)

    expected = handler.predictor.predict(rows)
    assert_entries_match(entries, expected)
    assert_entries_match(predict_json(handler, rows[0]), expected[:1])
    schemas = build_component_schemas(handler)
    jsonschema.validate(handler.encoder.create_example_row(), schemas["Row"])
    jsonschema.validate(entries, {"items": schemas["Prediction"]})
    assert list(schemas["Prediction"]["properties"]) == list(expected)


def test_result_counts_rows():
    handler = create_handler("v5/bundles/table_accept")
    rows = [*SHOPS, SHOPS[0] | {"rooms": 400}]

    result = handler.predict_body(json.dumps([*rows, None]).encode())

    expected = handler.predictor.predict(rows)
    assert (result.predicted_count, result.invalid_count) == (len(rows), 1)
    assert result.accepted_count == expected["accept"].sum() > 0
    assert result.ood_count == expected["is_ood"].sum() > 0


@pytest.mark.parametrize(
    ("invalid_row", "expected_code"),
    [
        (SHOPS[0] | {"rooms": "many"}, "invalid_cell"),
        (SHOPS[0] | {"rooms": True}, "invalid_cell"),
        (SHOPS[0] | {"rooms": float("inf")}, "invalid_cell"),
        (SHOPS[0] | {"city": ["Bern"]}, "invalid_cell"),
        (SHOPS[0] | {"opened": "2022-13-45"}, "invalid_cell"),
        (SHOPS[0] | {"opened": "01/02/2022"}, "ambiguous_date"),
        ({"rooms": 3}, "missing_column"),
        ("new_shops.csv", "invalid_input_type"),
    ],
)
def test_invalid_table_row_does_not_affect_other_rows(invalid_row, expected_code):
    handler = create_handler(SHOPS_MODEL)

    first, error, last = predict_json(handler, [SHOPS[0], invalid_row, SHOPS[1]])

    assert error["code"] == expected_code
    assert error["row"] == 1
    assert "row 1" in error["error"]
    assert_entries_match([first, last], handler.predictor.predict(SHOPS[:2]).assign(row=[0, 2]))


@settings(max_examples=100)
@given(
    st.lists(
        st.dictionaries(st.sampled_from([*VALID_ROW, "extra"]), CELLS, max_size=2), max_size=6
    ),
    st.sampled_from([None, "size", "kind"]),
)
def test_table_encoder_agrees_with_reader_on_each_row(changes, absent_key):
    rows = [VALID_ROW | change for change in changes]
    if rows and absent_key:
        del rows[0][absent_key]

    codes_by_row, error_codes = encode_table_rows(rows)

    for index, row in enumerate(rows):
        try:
            expected_codes = READER.encode_inputs([row], "x")[0]
        except UserError as error:
            assert error_codes[index] == error.code
            assert index not in codes_by_row
        else:
            np.testing.assert_array_equal(codes_by_row[index], expected_codes)


@pytest.mark.parametrize(
    ("ambiguous_cell", "contradicting_cell", "expected_code"),
    [
        ({"sent": "01/02/2024"}, {"sent": "13/02/2024"}, "ambiguous_date"),
        ({"size": "1.234"}, {"size": "1,5"}, "ambiguous_number"),
    ],
)
def test_contradicted_convention_fails_only_ambiguous_row(
    ambiguous_cell, contradicting_cell, expected_code
):
    rows = [VALID_ROW | ambiguous_cell, VALID_ROW, VALID_ROW | contradicting_cell]

    codes_by_row, error_codes = encode_table_rows(rows)

    assert error_codes == {0: expected_code}
    assert list(codes_by_row) == [1, 2]
    assert encode_table_rows(rows[:2])[1] == {}


def test_keys_match_in_any_case_and_misspelling_is_an_error():
    uppercase_row = {key.upper(): value for key, value in VALID_ROW.items()}
    misspelled_row = {key.replace("size", "sizes"): value for key, value in VALID_ROW.items()}

    codes_by_row, error_codes = encode_table_rows([VALID_ROW, uppercase_row, misspelled_row])

    np.testing.assert_array_equal(codes_by_row[0], codes_by_row[1])
    assert error_codes == {2: "missing_column"}


def test_names_may_contain_quotes():
    name = '12" \\ pizza'
    reader = replace(READER, columns=TableSchema([Column(name, "number")]))

    codes_by_row, _ = encode_table_rows([{name: 3}], reader)

    assert codes_by_row[0].tolist() == [3]
    assert json.loads(encode_json(build_records((name,), [[1.5]]))) == [{name: 1.5}]


def test_parse_options_apply_only_to_tables():
    handler = create_handler(SHOPS_MODEL, day_first=True, decimal="comma", missing=["unknown"])
    localized_row = SHOPS[0] | {"opened": "01/02/2022", "income": "4.200", "rooms": "unknown"}
    canonical_row = SHOPS[0] | {"opened": "2022-02-01", "income": 4200, "rooms": None}

    assert predict_json(handler, localized_row) == predict_json(handler, canonical_row)
    with raises_user_error("unsupported_setting", match="decimal"):
        create_handler(TEXT_MODEL, decimal="comma")
    with raises_user_error("invalid_value", match="timezone"):
        create_handler(SHOPS_MODEL, timezone="Mars")


def test_invalid_text_rows_get_errors():
    rows = [TEXTS[0], 3, {"message": TEXTS[0]}, {}, {"message": [1]}, ["a"], "\ud800"]

    entries = predict_json(create_handler(TEXT_MODEL), rows)

    type_code = "invalid_input_type"
    expected_codes = [None, type_code, None, "missing_column", type_code, type_code, None]
    assert list_error_codes(entries) == expected_codes
    assert entries[0]["confidence"] == pytest.approx(entries[2]["confidence"])
    assert "row 4" in entries[4]["error"]


def test_invalid_array_rows_get_errors():
    handler = create_handler(ARRAY_MODEL)
    point = POINTS[0]
    rows = [None, point, [*point, 1], [None, *point[1:]], ["x", *point[1:]], {"a": 1}]

    entries = predict_json(handler, rows)

    expected_codes = [None, "input_shape_mismatch", "missing_value", *["invalid_array"] * 2]
    assert list_error_codes(entries) == ["input_shape_mismatch", *expected_codes]
    assert_entries_match([entries[1]], handler.predictor.predict([point]).assign(row=1))
    assert list_error_codes(predict_json(handler, [*point, 1])) == ["input_shape_mismatch"]


@pytest.mark.parametrize("model_path", [IMAGE_MODEL, "v2/bundles/images"])
def test_image_files_and_pixels_equal_predict(model_path, monkeypatch):
    handler = create_handler(model_path)
    reader = handler.predictor.reader
    monkeypatch.setattr(array_encoder, "ELEMENTS_PER_CHUNK", 3 * reader.row_size)
    pixels = next(reader.iterate_chunks(INPUTS / "new")).inputs.tolist()
    mixed_rows = [f"data:image/png;base64,{IMAGES[0]}", pixels[1], *IMAGES[2:]]

    expected = handler.predictor.predict(INPUTS / "new").drop(columns="file")
    for rows in (IMAGES, pixels, mixed_rows):
        assert_entries_match(predict_json(handler, rows), expected)
        assert_entries_match(predict_json(handler, rows[0]), expected[:1])
    jsonschema.validate(mixed_rows, {"items": build_component_schemas(handler)["Row"]})


def test_invalid_images_get_errors():
    truncated_content = IMAGE_PATHS[0].read_bytes()[:60]
    unsupported_file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(unsupported_file, "PCX")
    contents = [truncated_content, unsupported_file.getvalue(), b""]
    invalid_images = [base64.b64encode(content).decode() for content in contents]
    rows = [str(IMAGE_PATHS[0]), IMAGES[0], *invalid_images]

    entries = predict_json(create_handler(IMAGE_MODEL), rows)

    assert list_error_codes(entries) == ["invalid_input_type", None, *["unreadable_file"] * 3]
    assert entries[2]["error"].startswith("The request, row 2,")
