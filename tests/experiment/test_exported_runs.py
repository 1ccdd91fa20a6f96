"""A run's exported files give the outputs of `predict`, for a client that knows only their metadata."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import TINY_HOLDOUT
from PIL import Image
from run_helpers import LOANS, LOANS_OVERRIDES, REGRESSION_OVERRIDES, run_predict

from end2_lightning import load
from end2_lightning.pretrained.image_files import decode_images

IMAGE_OVERRIDES = [
    "data=images",
    "data.path=photos",
    "data.image_size=8",
    "net.widths=[16]",
    *TINY_HOLDOUT,
]
CLASS_COLORS = {"a": (220, 20, 20), "b": (20, 220, 20), "c": (20, 20, 220)}


def read_metadata(session):
    return json.loads(session.get_modelmeta().custom_metadata_map["end2_lightning"])


def run_onnx(session, inputs):
    """Return the outputs of `session` for the array `inputs`, by name."""
    output_names = [output.name for output in session.get_outputs()]
    values = session.run(None, {"input": inputs.astype(np.float32)})
    return dict(zip(output_names, values, strict=True))


def encode_cell(metadata, column, cell):
    """Encode `cell` as the manual describes, from the exported `metadata` of its `column`."""
    text = "" if pd.isna(cell) else str(cell)
    text = " ".join(text.split())
    if column["kind"] == "category":
        category = text if column["exact"] else text.lower()
        return column["codes"].get(category, -1)
    if text.lower() in metadata["gap_words"]:
        return np.nan
    if column["kind"] == "date":
        return (pd.Timestamp(text) - pd.Timestamp(0)).days
    if float(text) in metadata["gap_numbers"]:
        return np.nan
    return float(text)


def encode_table(metadata, table):
    """Return the exported model's input [N, C] for `table`."""
    encoded_columns = []
    for column in metadata["columns"]:
        cells = table[column["name"]]
        encoded_columns.append([encode_cell(metadata, column, cell) for cell in cells])
    return np.array(encoded_columns).T


def assert_outputs_match(outputs, expected):
    """Assert that an exported model's `outputs` match the DataFrame `expected`, from `predict`."""
    if "probabilities" in outputs:
        np.testing.assert_allclose(
            outputs["probabilities"], expected.filter(regex="^p_"), atol=1e-4
        )
    expected_numbers = expected.select_dtypes(float).filter(regex="^(?!p_)")
    actual_numbers = np.stack([outputs[name] for name in expected_numbers], 1)
    np.testing.assert_allclose(actual_numbers, expected_numbers, atol=1e-4, rtol=1e-4)
    is_flag_different = np.asarray(outputs["is_ood"]) != expected["is_ood"]
    assert is_flag_different.sum() <= 1


@pytest.mark.usefixtures("tables_only")
@pytest.mark.parametrize(
    "overrides", [["calibration.temperature=true"], [*REGRESSION_OVERRIDES, "model=end2"]]
)
def test_exported_table_model_matches_predict(workspace, overrides):
    cities = np.resize(["?", "N/A", " BERN", "unknown", *LOANS["city"][:20]], 600)
    noisy_table = LOANS.assign(city=cities)
    noisy_table.to_csv(workspace.directory / "noisy.csv", index=False)
    run = workspace.run_command(
        *LOANS_OVERRIDES, *overrides, "data.path=noisy.csv", "data.missing=[unknown,-999]"
    )
    for name in ("model.onnx", "model.pt2"):
        result = workspace.run_command("export", f"run={run.directory}", f"output={name}")
        assert result.exit_code == 0
    model = load(run.directory)
    onnx_path = workspace.directory / "model.onnx"
    session = onnxruntime.InferenceSession(onnx_path.read_bytes())
    metadata = read_metadata(session)
    expected_classes = {"classification": ["no", "yes"], "regression": []}
    assert metadata["classes"] == expected_classes[metadata["task"]]
    assert b"site-packages" not in onnx_path.read_bytes()

    # Clean rows, in both formats.
    inputs = encode_table(metadata, LOANS)
    expected = model.predict(LOANS)
    program = torch.export.load(workspace.directory / "model.pt2").module()
    assert_outputs_match(run_onnx(session, inputs), expected)
    assert_outputs_match(program(torch.tensor(inputs, dtype=torch.float32)), expected)

    # Missing values and unseen categories.
    noisy_table["rooms"] = [-999, "n/a", *LOANS["rooms"][2:]]
    noisy_table["owner"] = ["maybe", "yes", *LOANS["owner"][2:]]
    expected = model.predict(noisy_table)
    assert_outputs_match(run_onnx(session, encode_table(metadata, noisy_table)), expected)
    pd.testing.assert_frame_equal(
        load(onnx_path).predict(noisy_table), expected, atol=1e-4, rtol=1e-3
    )

    # OOD rows, of which one overflows float32.
    ood_table = LOANS[:20].assign(rooms=[500, 1e39, np.nan, *LOANS["rooms"][3:20]])
    with np.errstate(over="ignore"):
        outputs = run_onnx(session, encode_table(metadata, ood_table))
    reasons = [metadata["ood_reasons"][code] for code in outputs["ood_reason"]]
    assert reasons == model.predict(ood_table)["ood_reason"].tolist()
    assert all(reason.startswith("column rooms") for reason in reasons[:3])


def write_class_directories(directory, class_names, image_count, generator):
    """Write `image_count` images of different sizes for each class, and a hidden directory that must be skipped."""
    for class_name in class_names:
        hidden_directory = directory / class_name / ".ipynb_checkpoints"
        hidden_directory.mkdir(parents=True)
        (hidden_directory / "0.png").write_text("not an image")
        for index in range(image_count):
            pixels = CLASS_COLORS[class_name] + generator.integers(-20, 20, (9 + index, 12, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(directory / class_name / f"{index}.PNG")


def test_image_directory_run_evaluates_predicts_and_exports(workspace):
    generator = np.random.default_rng(0)
    test_directory = workspace.directory / "test"
    write_class_directories(workspace.directory / "photos", "abc", 12, generator)
    write_class_directories(test_directory, "ac", 3, generator)

    run = workspace.run_command(*IMAGE_OVERRIDES, "data.test=test", "evaluation.shift=true")
    assert run.get_method_rows("end2_matched")["error"].item() == 0
    shift_results = pd.read_csv(run.directory / "shift.csv").query("method == 'ensemble'")
    uncorrupted_nlls = shift_results.query("strength == 0")["nll"]
    assert len(shift_results) == 24
    assert len(uncorrupted_nlls) == 4
    np.testing.assert_allclose(uncorrupted_nlls, run.get_method_rows("ensemble")["nll"].item())

    predictions, _ = run_predict(workspace, run, "test")
    directory_names = [file_name[0] for file_name in predictions["file"]]
    assert predictions["prediction"].tolist() == directory_names == list("aaaccc")

    model = load(run.directory)
    onnx_path = workspace.directory / "model.onnx"
    model.export(onnx_path)
    image_paths = [test_directory / file_name for file_name in predictions["file"]]
    pixels = np.concatenate(list(decode_images(image_paths, (8, 8, 3))))
    session = onnxruntime.InferenceSession(onnx_path.read_bytes())
    assert_outputs_match(run_onnx(session, pixels), predictions)
    exported_predictions = load(onnx_path).predict(test_directory)
    pd.testing.assert_frame_equal(
        exported_predictions, model.predict(test_directory), atol=1e-4, rtol=1e-3
    )

    (test_directory / "a" / "truncated.jpg").write_bytes(b"\xff\xd8")
    result = workspace.run_command(*IMAGE_OVERRIDES, "data.test=test")
    assert "truncated.jpg" in result.assert_user_error()
