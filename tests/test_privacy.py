"""Bundles, exports and W&B uploads contain no training row, no extreme value and no rare name."""

import re

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from helpers import TINY_FOLDS
from safetensors.numpy import load_file
from small_models import save_model

from end2_lightning import load
from end2_lightning.deployment.ood_cross_fitting import DetectorInputs
from end2_lightning.ingestion.modalities import read_inputs

pytestmark = pytest.mark.usefixtures("short_detector_training")

SECRET = "zyxwv"
DECIMAL_NUMBER_PATTERN = re.compile(rb"\d{2,12}\.\d{3,}")
# The files of a run that hold weights or individual rows.
PRIVATE_FILE_PATTERN = re.compile("weights|bundle|fidelity|suspect|predicted_ag")


def make_payslips():
    """Return three payslips for each of 200 named people. One person has a rare job, and is an outlier in pay."""
    rng = np.random.default_rng(0)
    people = pd.DataFrame(
        {
            "name": [f"{SECRET} {index}" for index in range(200)],
            "job": rng.choice(["clerk", "cook"], 200),
            "age": rng.uniform(20, 65, 200),
            "savings": rng.lognormal(10, 1, 200),
            "pay": rng.lognormal(8, 0.3, 200),
        }
    )
    people.loc[7, ["job", "savings", "pay"]] = [f"{SECRET}keeper", 987_654.321, 23_456.789]
    payslips = people.loc[people.index.repeat(3)].reset_index(drop=True)
    return payslips.assign(hours=rng.uniform(1000, 2000, 600))


def read_onnx_arrays(path):
    """Return the initializers and the constants of the ONNX file at `path`."""
    graph = onnx.load(path).graph
    tensors = list(graph.initializer)
    for node in graph.node:
        tensors += [attribute.t for attribute in node.attribute if attribute.HasField("t")]
    return [onnx.numpy_helper.to_array(tensor) for tensor in tensors]


def read_float_arrays(paths):
    """Return every floating-point array in the files at `paths`, and the decimal numbers in each file's text."""
    arrays = []
    for path in paths:
        arrays.append(np.array(DECIMAL_NUMBER_PATTERN.findall(path.read_bytes()), float))
        if path.suffix == ".safetensors":
            arrays += load_file(path).values()
        elif path.suffix == ".onnx":
            arrays += read_onnx_arrays(path)
    return [array for array in arrays if array.dtype.kind == "f"]


def list_wandb_uploads(run):
    (offline_directory,) = run.directory.glob("wandb/offline-run-*")
    attachments = [path for path in (offline_directory / "files").rglob("*") if path.is_file()]
    return [*offline_directory.glob("*.wandb"), *attachments]


def train_and_publish(workspace, monkeypatch, overrides, export_forms):
    """Train, log and export a model. Return it, and the paths of the files that a user would distribute or upload."""
    for name, value in workspace.get_environment().items():
        if name.startswith("WANDB_"):
            monkeypatch.setenv(name, value)
    run = workspace.run_command(*overrides, "logger=wandb")
    assert run.exit_code == 0, run.stderr

    model = load(run.directory)
    for form in export_forms:
        model.export(workspace.directory / f"{form}.onnx", inputs=form)
    export_paths = [
        *workspace.directory.glob("*.onnx"),
        *workspace.directory.glob("*.tokenizer.json"),
    ]

    upload_paths = list_wandb_uploads(run)
    for path in upload_paths:
        assert not PRIVATE_FILE_PATTERN.search(path.name), path
        assert str(workspace.directory).encode() not in path.read_bytes(), path

    bundle_paths = list((run.directory / "model").iterdir())
    return model, [*bundle_paths, *export_paths, *upload_paths]


def compute_row_representations(model, table):
    """Return the embedding of each row of `table`, and its projection into the space of the detector's prototypes."""
    inputs = read_inputs(model.model.input_kind, table)
    detector_inputs = DetectorInputs.from_model(model.model, inputs, torch.arange(len(inputs)))
    embeddings = detector_inputs.features.embeddings
    distance = model.model.ood_detector.distance
    normalized = ((embeddings - distance.center) * distance.gain).float()
    prototype_size = distance.prototypes.shape[1]
    projections = (normalized @ distance.axes)[:, :prototype_size]
    return embeddings, projections.double()


def count_stored_rows(arrays, representations):
    """Count the rows of `representations` [N, D] that equal a row or a column of one of the `arrays`."""
    tolerance = 1e-3 * representations.std(0).norm()
    matrices = [array for array in arrays if array.ndim == 2]
    matrices += [matrix.T for matrix in matrices]
    row_count = 0
    for matrix in matrices:
        if matrix.shape[1] == representations.shape[1]:
            distances = torch.cdist(representations, torch.tensor(matrix).double()).amin(1)
            row_count += int((distances < tolerance).sum())
    return row_count


def assert_no_row_is_stored(arrays, model, table):
    embeddings, projections = compute_row_representations(model, table)
    assert count_stored_rows(arrays, embeddings) == 0
    assert count_stored_rows(arrays, projections) == 0

    # Positive controls: the arrays include the detector's, and a leaked row would be counted.
    prototypes = model.model.ood_detector.distance.prototypes
    assert any(np.array_equal(array, prototypes) for array in arrays)
    assert count_stored_rows([projections[:5].numpy()], projections) >= 5


def assert_no_extreme_value_is_stored(arrays, model, people):
    stored_values = np.concatenate([array.ravel() for array in arrays]).astype(float)
    # Positive control: the target's mean is stored.
    assert np.isclose(stored_values, model.model.task.shift, rtol=1e-6, atol=0).any()
    for column_name in ("age", "savings", "pay"):
        extreme_values = np.sort(people[column_name])[[0, 1, 2, -3, -2, -1]]
        for value in extreme_values:
            assert not np.isclose(stored_values, value, rtol=2e-7, atol=0).any(), value


def assert_no_extreme_value_is_bin_edge(model, people):
    """The network stores its bin edges in scaled units, so they are compared with the scaled features."""
    input_kind = model.model.input_kind
    scaled_features = input_kind(read_inputs(input_kind, people)).numpy()
    weights = model.model.bundle.network_weights[0]
    stored_values = np.concatenate([tensor.numpy().ravel() for tensor in weights.values()])
    feature_indices = model.reader.columns.get_feature_indices("value")
    for column_name in ("age", "savings"):
        values = scaled_features[:, feature_indices[column_name][0]]
        assert not np.isin([values.min(), values.max()], stored_values).any()


def test_table_model_stores_no_rows_extremes_or_names(workspace, monkeypatch):
    table = make_payslips()
    table.to_csv(workspace.directory / "pay.csv", index=False)
    overrides = [
        "data=table",
        "data.path=pay.csv",
        "data.target=pay",
        "data.task=regression",
        "data.folds=2",
    ]

    model, paths = train_and_publish(
        workspace, monkeypatch, [*overrides, *TINY_FOLDS], ["single", "columns"]
    )

    for path in paths:
        assert SECRET.encode() not in path.read_bytes().lower(), path
    arrays = read_float_arrays(paths)
    people = table.drop_duplicates("name")
    assert_no_extreme_value_is_stored(arrays, model, people)
    assert_no_extreme_value_is_bin_edge(model, people)
    assert_no_row_is_stored(arrays, model, table)


def test_text_model_stores_no_texts_or_rare_words(workspace, monkeypatch):
    rng = np.random.default_rng(0)
    names = ["".join(rng.choice(list("bcdefghijklmnop"), 6)) for _ in range(120)]
    texts = []
    for index, name in enumerate(names):
        rare_word = SECRET if index < 3 else ""
        texts.append(f"{name} {rare_word} {name[::-1]}")
    table = pd.DataFrame({"text": texts})
    table.assign(label=np.arange(120) % 2).to_csv(workspace.directory / "texts.csv", index=False)
    overrides = [
        "data=text",
        "data.path=texts.csv",
        "data.target=label",
        f"net.name={save_model(workspace.directory / 'bert')}",
        "ensemble.size=2",
        "teacher.head_steps=20",
        "model.epochs=1",
        "auxiliary.synthetic_rows=16",
        "control=false",
    ]

    model, paths = train_and_publish(workspace, monkeypatch, overrides, ["single"])

    for path in paths:
        content = path.read_bytes()
        leaked_words = [word for word in (SECRET, *names) if word.encode() in content]
        assert leaked_words == [], path
    assert_no_row_is_stored(read_float_arrays(paths), model, table)
