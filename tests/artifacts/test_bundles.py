"""A damaged bundle is never loaded, and saving a bundle replaces no other file."""

import json
import shutil

import pandas as pd
import pytest
from helpers import ROOT, raises_user_error

from end2_lightning import load
from end2_lightning.artifacts.bundle import read_bundle, write_bundle

V1_FIXTURES = ROOT / "tests" / "fixtures" / "v1"
V2_FIXTURES = ROOT / "tests" / "fixtures" / "v2"


@pytest.fixture(params=["first format", "current format"])
def bundle_directory(request, tmp_path):
    directory = tmp_path / "saved"
    if request.param == "first format":
        shutil.copytree(V1_FIXTURES / "table", directory)
    else:
        load(V1_FIXTURES / "table").save(directory)
    return directory


def read_metadata(directory):
    return json.loads((directory / "bundle.json").read_text())


def assert_corrupt_with_metadata(directory, metadata):
    """Write `metadata` as the bundle.json in `directory`, and assert that loading it fails."""
    (directory / "bundle.json").write_text(json.dumps(metadata))
    with raises_user_error("corrupt_bundle", match="damaged"):
        load(directory)


@pytest.mark.parametrize("name", ["table", "regression", "dropout"])
def test_resaved_format_1_bundle_has_registered_names_and_same_predictions(name, tmp_path):
    model = load(V1_FIXTURES / name)

    model.save(tmp_path)

    metadata = read_metadata(tmp_path)
    assert metadata["format"] == 5
    assert metadata["net"]["_target_"] == "mlp"
    assert "end2_lightning" not in (tmp_path / "bundle.json").read_text()
    input_path = V1_FIXTURES / "rows.csv"
    pd.testing.assert_frame_equal(load(tmp_path).predict(input_path), model.predict(input_path))


def test_load_raises_on_any_missing_key(bundle_directory):
    metadata = read_metadata(bundle_directory)
    for key in metadata:
        incomplete_metadata = dict(metadata)
        del incomplete_metadata[key]
        assert_corrupt_with_metadata(bundle_directory, incomplete_metadata)


def test_load_raises_on_any_value_of_wrong_type(bundle_directory):
    metadata = read_metadata(bundle_directory)
    for key, value in metadata.items():
        invalid_value = 7 if isinstance(value, str) else "seven"
        assert_corrupt_with_metadata(bundle_directory, metadata | {key: invalid_value})


def test_load_raises_on_weights_of_other_model(bundle_directory):
    shutil.copy(V1_FIXTURES / "dropout" / "weights.safetensors", bundle_directory)
    assert_corrupt_with_metadata(bundle_directory, read_metadata(bundle_directory))


def test_checksum_detects_changed_weights_of_same_shape(tmp_path):
    bundle = read_bundle(V1_FIXTURES / "table")
    write_bundle(tmp_path / "original", bundle)
    first_tensor = next(iter(bundle.network_weights[0].values()))
    first_tensor.add_(1)
    write_bundle(tmp_path / "changed", bundle)
    assert_corrupt_with_metadata(tmp_path / "changed", read_metadata(tmp_path / "original"))


def test_checksum_ignores_key_order_and_integer_floats(tmp_path):
    write_bundle(tmp_path, read_bundle(V1_FIXTURES / "table"))
    metadata = read_metadata(tmp_path) | {"target_scale": 1}
    (tmp_path / "bundle.json").write_text(json.dumps(metadata, sort_keys=True))
    load(tmp_path)


def test_checksum_detects_missing_nested_key(tmp_path):
    write_bundle(tmp_path, read_bundle(V1_FIXTURES / "table"))
    metadata = read_metadata(tmp_path)
    del metadata["reader"]["columns"]["columns"][0]["fill"]
    assert_corrupt_with_metadata(tmp_path, metadata)


def test_load_raises_on_bare_bundle_inside_run(bundle_directory):
    shutil.copytree(V1_FIXTURES / "sweep" / "0", bundle_directory, dirs_exist_ok=True)
    with raises_user_error("ambiguous_run", match="both a saved model and a run"):
        load(bundle_directory)
    assert len(load(bundle_directory / "model").predict([[0, 0]])) == 1


def test_save_replaces_bare_bundle(bundle_directory):
    load(V1_FIXTURES / "regression").save(bundle_directory)
    assert read_metadata(bundle_directory)["task"] == "regression"


def test_save_does_not_replace_model_of_run(tmp_path):
    model = load(V1_FIXTURES / "regression")
    run_directory = shutil.copytree(V1_FIXTURES / "sweep" / "0", tmp_path / "run")
    for directory in (run_directory, run_directory / "model"):
        with raises_user_error("output_exists", match="directory"):
            model.save(directory)
    assert read_metadata(run_directory / "model")["format"] == 1


@pytest.mark.parametrize(
    ("file_name", "save_path"),
    [("bundle.json", "."), ("weights.safetensors", "."), ("model.onnx", "model.onnx")],
)
def test_save_does_not_replace_user_file(tmp_path, file_name, save_path):
    (tmp_path / file_name).write_text("user content")
    with raises_user_error("output_exists", match="directory"):
        load(V1_FIXTURES / "regression").save(tmp_path / save_path)
    assert (tmp_path / file_name).read_text() == "user content"


@pytest.mark.parametrize("file_name", ["model.onnx", "model.pt2"])
def test_export_does_not_replace_user_file(tmp_path, file_name):
    path = tmp_path / file_name
    path.write_text("user content")
    with raises_user_error("output_exists", match="name another file"):
        load(V1_FIXTURES / "regression").export(path)
    assert path.read_text() == "user content"


@pytest.mark.parametrize("name", ["table", "regression"])
def test_format_2_table_bundle_predictions_are_unchanged(name):
    """Never rewrite these fixtures; add new ones."""
    expected = pd.read_csv(V2_FIXTURES / name / "expected.csv", keep_default_na=False)
    actual = load(V2_FIXTURES / name).predict(V2_FIXTURES / "rows.csv")
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-3, atol=1e-4)
