"""Exported files and the predictors that load them. Exports are slow, so the tests use module-scoped ones."""

import json
import logging
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import onnx
import pandas as pd
import pytest
from helpers import ROOT, TINY_TABLE, make_loans_table, raises_user_error
from onnx_graphs import parse_model, run_model

from end2_lightning import UserError, load
from end2_lightning.artifacts.bundle import Bundle
from end2_lightning.config import TableDataConfig
from end2_lightning.serving.http_api.handler import PredictionHandler
from end2_lightning.serving.input_export import ScaledInputExporter, create_input_exporter
from end2_lightning.serving.onnx_predictor import METADATA_KEY
from end2_lightning.serving.predictor import _build_frame
from end2_lightning.tabular.input_kind import TableKind
from end2_lightning.tabular.onnx_preprocessing import add_column_inputs
from end2_lightning.tabular.parse_options import ParseOptions
from end2_lightning.tabular.preprocessing import fit_columns
from end2_lightning.tabular.schema import Column, TableSchema
from end2_lightning.tabular.table import Table

pytestmark = pytest.mark.usefixtures("without_figures")

V1_FIXTURES = ROOT / "tests" / "fixtures" / "v1"
TRAINING_TABLE = make_loans_table(400)
NEW_TABLE = make_loans_table(200, seed=1).drop(columns="repaid")
NEW_TABLE.loc[:5, "city"] = ["ZÜRICH", " bern  ", "Oslo", "?", "", "Bern am See"]
NEW_TABLE.loc[6:8, "rooms"] = [400, -999, -300]
# This graph returns its input, the table's codes, as `confidence`.
IDENTITY_GRAPH = (
    "g (double[N, C] input) => (double[N, C] confidence) { confidence = Identity(input) }"
)
NO_OUTPUT_LABELS = {"prediction": [], "ood_reason": []}


@pytest.fixture(scope="module")
def loans_directory(shared_workspace):
    """The working directory of the examples in docs/serving.md, with outputs/loans and loans.onnx."""
    TRAINING_TABLE.to_csv(shared_workspace.directory / "loans.csv", index=False)
    training = shared_workspace.run_command(
        "data=table",
        "data.path=loans.csv",
        "data.target=repaid",
        "data.missing=[-999]",
        *TINY_TABLE,
        "calibration.coverage=0.9",
        "hydra.run.dir=outputs/loans",
        "teacher=mixed",
        "teacher.max_trees=20",
    )
    assert training.exit_code == 0, training.stderr

    export = shared_workspace.run_command(
        "export", "run=outputs/loans", "output=loans.onnx", "inputs=columns"
    )
    assert export.exit_code == 0, export.stderr
    return shared_workspace.directory


@pytest.fixture(scope="module")
def loans_predictor(loans_directory):
    return load(loans_directory / "outputs/loans")


@pytest.fixture(scope="module")
def timestamp_model(shared_workspace):
    """A regression predictor and its inputs. `sent` is a Unix time within ten minutes, so float32 cannot hold it."""
    generator = np.random.default_rng(0)
    seconds = generator.uniform(0, 600, 200).round(2)
    sizes = generator.normal(size=200).round(2)
    costs = generator.lognormal(seconds / 200)
    inputs = pd.DataFrame({"sent": 1.7e9 + seconds, "size": sizes})
    inputs.assign(cost=costs).to_csv(shared_workspace.directory / "costs.csv", index=False)

    run = shared_workspace.run_command(
        "data=table",
        "data.path=costs.csv",
        "data.target=cost",
        "data.task=regression",
        "data.split=random",
        "data.test_size=0.2",
        "data.validation_size=0.2",
        "teacher=networks",
        "calibration.coverage=0.9",
        *TINY_TABLE,
    )
    assert run.exit_code == 0, run.stderr
    return load(run.directory), inputs


def build_column_encoder(schema):
    """Return a model that takes the columns of `schema` by name and returns their codes, and its metadata."""
    model = parse_model(IDENTITY_GRAPH)
    metadata = add_column_inputs(model, schema, NO_OUTPUT_LABELS)
    return model, metadata


def build_loans_feed():
    return {
        "income": NEW_TABLE["income"].to_numpy(np.float32),
        "rooms": NEW_TABLE["rooms"].to_numpy(np.float32),
        "city": NEW_TABLE["city"].astype(str).to_numpy(object),
        "owner": NEW_TABLE["owner"].astype(str).to_numpy(object),
        "opened": NEW_TABLE["opened"].to_numpy("datetime64[D]").astype(float),
    }


def test_column_inputs_match_predictor(loans_directory, loans_predictor):
    outputs = run_model(str(loans_directory / "loans.onnx"), build_loans_feed())

    expected = loans_predictor.predict(NEW_TABLE)
    np.testing.assert_allclose(outputs["probabilities"], expected[["p_no", "p_yes"]], atol=1e-4)
    np.testing.assert_allclose(
        outputs["knowledge_uncertainty"], expected["knowledge_uncertainty"], atol=1e-4
    )
    for name in ("prediction", "is_ood", "ood_reason"):
        assert outputs[name].tolist() == expected[name].tolist()
    assert "rooms is empty" in outputs["ood_reason"][7]
    assert "city has a category" in outputs["ood_reason"][2]


def test_export_uses_only_standard_operators(loans_directory):
    model = onnx.load(loans_directory / "loans.onnx")

    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {"", "ai.onnx.ml"}


def test_column_inputs_of_unequal_length_raise(loans_directory):
    # The total number of cells is unchanged, so only their alignment is wrong.
    feed = build_loans_feed()
    feed["city"] = feed["city"][1:]
    feed["owner"] = np.append(feed["owner"], "no")

    with pytest.raises(Exception, match="Concat"):
        run_model(str(loans_directory / "loans.onnx"), feed)


def test_onnx_category_matching_agrees_with_reader():
    # The column names collide with the graph's input and output on purpose.
    categories = ["Straße", "Évian", "New  York", "1.50", "7", "yes", "NA", "McÉwan"]
    training_frame = pd.DataFrame(
        {"input": categories, "confidence": ["A", "a", "none", ""] * 2}, dtype=object
    )
    table = Table(training_frame, "x", ParseOptions("point", key_prefix=""))
    config = TableDataConfig(
        exact_categories=True, keep_rare_categories=True, categorical=list(training_frame)
    )
    row_indices = np.arange(len(training_frame))
    schema, *_ = fit_columns(
        table, None, config, row_indices, np.zeros((8, 1)), np.zeros(8), folds=row_indices % 2
    )
    reader = TableKind.from_columns(schema).reader

    variants = [
        "STRASSE",
        "ÉVIAN",
        "évian",
        "E\u0301vian",
        " new york ",
        "NEW YORK",
        "7.0",
        "True",
        "?",
        "",
        " ",
    ]
    seen_cells = categories + variants
    cells = [*seen_cells, "new", "new york city", "new york a b c", "newyork", "8", "A"]
    case_sensitive_cells = np.resize(["A", " a", "none", "", "None", "7"], len(cells))
    frame = pd.DataFrame({"input": cells, "confidence": case_sensitive_cells})
    model, metadata = build_column_encoder(reader.columns)
    feed = {name: frame[name].to_numpy(object) for name in frame}

    codes = run_model(model.SerializeToString(), feed)["confidence_output"]

    assert metadata["renamed_outputs"] == {"confidence": "confidence_output"}
    np.testing.assert_array_equal(codes, reader.encode_inputs(frame, "x"))
    is_seen = codes[:, 0] >= 0
    assert is_seen.tolist() == [cell in seen_cells for cell in cells]
    assert len(set(codes[:6, 1])) == 5


def test_node_count_is_independent_of_column_count():
    def count_nodes(pair_count):
        columns = []
        for index in range(pair_count):
            columns.append(Column(f"number{index}", "number", categories=[]))
            columns.append(Column(f"category{index}", "category", categories=["a", "b"]))
        model, _ = build_column_encoder(TableSchema(columns))
        return len(model.graph.node)

    assert count_nodes(2) == count_nodes(200)


@pytest.mark.parametrize(
    "inputs",
    [NEW_TABLE, NEW_TABLE.iloc[2].to_dict(), NEW_TABLE[:5].to_dict("records")],
    ids=["frame", "dict", "list"],
)
def test_onnx_predictor_matches_torch_predictor(loans_directory, loans_predictor, inputs):
    actual = load(loans_directory / "loans.onnx").predict(inputs)
    expected = loans_predictor.predict(inputs)
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4, rtol=1e-3)


def test_predict_command_on_onnx_file_does_not_import_torch(loans_directory, loans_predictor):
    arguments = ["predict", "run=loans.onnx", "input=loans.csv", "output=predictions.csv"]
    command = [sys.executable, "-X", "importtime", "-m", "end2_lightning", *arguments]

    process = subprocess.run(
        command, cwd=loans_directory, capture_output=True, text=True, check=True
    )

    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "onnxruntime" in imported_modules
    assert imported_modules.isdisjoint({"onnx", "torch", "scipy", "hydra", "matplotlib"})
    actual = pd.read_csv(loans_directory / "predictions.csv")
    expected = loans_predictor.predict(TRAINING_TABLE)
    assert list(actual) == list(expected)
    np.testing.assert_allclose(actual["p_yes"], expected["p_yes"], atol=1e-4)


def test_predict_applies_parse_options(loans_predictor):
    record = NEW_TABLE.iloc[20].to_dict()
    localized_record = record | {"opened": "01/02/2022", "income": "4.200,5", "rooms": "unknown"}
    canonical_record = record | {"opened": "2022-02-01", "income": 4200.5, "rooms": None}

    actual = loans_predictor.predict(
        localized_record, day_first=True, decimal="comma", missing="unknown"
    )

    pd.testing.assert_frame_equal(actual, loans_predictor.predict(canonical_record))


@pytest.mark.parametrize(
    ("options", "expected_pattern"),
    [
        ({}, "day_first=true"),
        ({"dayfirst": True}, "mean day_first"),
        ({"day_first": "no"}, "True"),
    ],
)
def test_predict_rejects_missing_or_invalid_parse_option(
    loans_predictor, options, expected_pattern
):
    record = NEW_TABLE.iloc[20].to_dict() | {"opened": "01/02/2022"}
    with pytest.raises(UserError, match=expected_pattern):
        loans_predictor.predict(record, **options)


def test_documented_examples_run(loans_directory, loans_predictor, monkeypatch):
    monkeypatch.chdir(loans_directory)
    page = (ROOT / "docs" / "serving.md").read_text("utf-8")
    namespace = {"__name__": "manual"}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, namespace)
    assert namespace["reasons"][1] == "column rooms is outside its training range"

    request_body = re.search(r"curl .* -d '(.*)'", page)[1]
    handler = PredictionHandler(load("loans.onnx"), {}, max_row_count=1)
    (entry,) = json.loads(handler.predict_body(request_body.encode()).body)
    expected = loans_predictor.predict(json.loads(request_body))
    assert entry["p_yes"] == pytest.approx(expected["p_yes"].item(), abs=1e-4)


@pytest.mark.parametrize(
    ("metadata", "expected_code", "expected_pattern"),
    [
        ('{"format": 1}', "unsupported_run_format", "again"),
        ('{"format": 99}', "newer_format", "format 99"),
        ('{"format": 2}', "corrupt_export", "metadata"),
        (None, "unsupported_run_format", "not written by"),
    ],
)
def test_load_rejects_unsupported_metadata(tmp_path, metadata, expected_code, expected_pattern):
    model = parse_model("g (float[N] input) => (float[N] output) { output = Identity(input) }")
    if metadata is not None:
        onnx.helper.set_model_props(model, {METADATA_KEY: metadata})
    onnx.save(model, tmp_path / "model.onnx")

    with raises_user_error(expected_code, match=expected_pattern):
        load(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("arguments", "expected_code", "expected_text"),
    [
        (["inputs=column"], "invalid_choice", "inputs=columns?"),
        (["inputs=columns", "output=new.pt2"], "invalid_output_path", ".onnx"),
        (
            ["inputs=columns", f"run={V1_FIXTURES / 'sweep' / '0'}"],
            "unsupported_setting",
            "named columns",
        ),
        (["quantize=int8"], "missing_setting", "input=FILE"),
        (["quantize=int8", "input=absent.csv"], "file_not_found", "absent.csv"),
        (["decimal=comma"], "unsupported_setting", "decimal"),
        (["run=loans.onnx"], "unsupported_run_format", "already exported"),
        (["run=truncated.onnx"], "corrupt_export", "truncated.onnx"),
    ],
)
def test_invalid_export_writes_no_file(
    shared_workspace, loans_directory, arguments, expected_code, expected_text
):
    content = (loans_directory / "loans.onnx").read_bytes()
    (loans_directory / "truncated.onnx").write_bytes(content[:999])

    result = shared_workspace.run_command(
        "export", "run=outputs/loans", "output=new.onnx", *arguments
    )

    assert expected_text in result.assert_user_error(expected_code)
    assert not list(loans_directory.glob("new.*"))


def test_load_detects_corrupt_weights(loans_directory, tmp_path):
    content = (loans_directory / "loans.onnx").read_bytes()
    initializers = onnx.load_model_from_string(content).graph.initializer
    largest_weights = max((tensor.raw_data for tensor in initializers), key=len)
    path = tmp_path / "model.onnx"
    path.write_bytes(content.replace(largest_weights[:4096], bytes(4096)))

    with raises_user_error("corrupt_export", match=r"model\.onnx is damaged"):
        load(path)


def test_onnx_size_limit_is_checked_before_tracing(loans_predictor, tmp_path, monkeypatch):
    monkeypatch.setattr(Bundle, "count_weight_bytes", lambda _: 2**31)
    monkeypatch.setattr("torch.export.export", None)

    with raises_user_error("limit_exceeded", match=r"2 GB.*\.pt2"):
        loans_predictor.export(tmp_path / "model.onnx")


def test_export_preserves_large_inputs_and_nonnegative_intervals(timestamp_model, tmp_path):
    predictor, inputs = timestamp_model
    predictor.export(tmp_path / "model.onnx")

    actual = load(tmp_path / "model.onnx").predict(inputs)

    pd.testing.assert_frame_equal(actual, predictor.predict(inputs), atol=1e-3, rtol=1e-3)
    assert (actual[["prediction", "lower"]] >= 0).all(axis=None)


def test_only_high_precision_column_takes_float64(timestamp_model):
    predictor, inputs = timestamp_model
    model = parse_model(IDENTITY_GRAPH)
    input_exporter = create_input_exporter(predictor.model.input_kind)
    input_exporter.finalize_onnx(model, "columns", NO_OUTPUT_LABELS)
    feed = {
        "sent": inputs["sent"].to_numpy(),
        "size": inputs["size"].to_numpy(np.float32),
    }

    outputs = run_model(model.SerializeToString(), feed)

    np.testing.assert_allclose(outputs["confidence"], inputs, rtol=0, atol=1e-6)


def test_export_is_verified_on_training_rows(timestamp_model, tmp_path, monkeypatch):
    # With float32 inputs the probes still agree, and only the training rows differ.
    def mark_no_features(exporter):
        return np.zeros(exporter.input_kind.row_size, bool)

    predictor, _ = timestamp_model
    monkeypatch.setattr(ScaledInputExporter, "_mark_float64_features", mark_no_features)

    with raises_user_error("export_mismatch", match=r"model\.pt2"):
        predictor.export(tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())


def test_v1_dropout_bundle_exports_to_onnx(tmp_path):
    load(V1_FIXTURES / "dropout").export(tmp_path / "model.onnx")

    actual = load(tmp_path / "model.onnx").predict(V1_FIXTURES / "rows.csv")

    expected = pd.read_csv(V1_FIXTURES / "dropout" / "expected.csv")
    expected["row"] = range(4)
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4)


@pytest.mark.parametrize("level", [logging.INFO, logging.CRITICAL])
def test_export_restores_logging_level(tmp_path, monkeypatch, level):
    predictor = load(V1_FIXTURES / "sweep" / "0")
    logging.disable(level)
    try:
        predictor.export(tmp_path / "model.pt2")
        assert logging.root.manager.disable == level

        monkeypatch.setattr(
            "torch.export.export", mock.Mock(side_effect=RuntimeError("untraceable"))
        )
        with raises_user_error("export_failed", match="untraceable"):
            predictor.export(tmp_path / "other.pt2")
        assert logging.root.manager.disable == level
    finally:
        logging.disable(logging.NOTSET)


def test_run_records_serving_costs_of_student_and_mixed_teacher(loans_directory):
    run_record = json.loads((loans_directory / "outputs/loans/run.json").read_text())
    costs = run_record["deployment"]["serving"]

    assert list(costs) == ["ensemble", "end2_matched"]
    for cost in costs.values():
        assert cost["bytes"] > 0
        assert list(cost["seconds"]) == ["1", "256"]


@pytest.mark.parametrize("index", [None, pd.Index(["a", "a"])])
@pytest.mark.parametrize("labels", [[3, 4], ["x", "y"], [True, False], [1, "y"]])
def test_build_frame_matches_pandas_and_returns_independent_frames(labels, index):
    columns = {"prediction": pd.Index(labels).values, "is_ood": np.array([True, False])}
    for class_index in range(40):
        columns[f"p_{class_index}"] = np.array([class_index, -class_index], float)
    columns["row"] = np.arange(2)

    first_frame = _build_frame(columns, index)
    pd.testing.assert_frame_equal(first_frame, pd.DataFrame(columns, index))

    first_frame.columns.name = "changed"
    first_frame.index.name = "changed"
    first_frame["p_0"] = 7.0
    second_frame = _build_frame(columns, index)
    assert second_frame.columns.name is None
    assert second_frame.index.name is None
    assert second_frame["p_0"].tolist() == [0, 0]
