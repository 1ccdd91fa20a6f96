"""int8 quantization of exported models, and its verification."""

import json

import numpy as np
import onnx
import pytest
from helpers import TINY_TABLE, raises_user_error
from onnx_graphs import parse_model

from end2_lightning import load
from end2_lightning.artifacts.bundle import read_bundle
from end2_lightning.serving.onnx_predictor import METADATA_KEY, OnnxPredictor, build_export_metadata
from end2_lightning.serving.predictor import OutputSignature
from end2_lightning.serving.quantization import quantize_onnx
from end2_lightning.tabular.array_reader import ArrayReader

pytestmark = pytest.mark.usefixtures("without_figures")

WIDTH = 64
# Quantization treats a graph with a LayerNormalization as a transformer. Only `is_ood` depends on `axes`.
TRANSFORMER_GRAPH = """g (float[N, 64] input) => (int64[N] prediction, float[N, 64] probabilities, bool[N] is_ood) {
    hidden = MatMul(input, hidden_weight)
    normalized = LayerNormalization(hidden, gain)
    probabilities = Gemm(normalized, output_weight)
    prediction = ArgMax<axis=1, keepdims=0>(probabilities)
    projected = MatMul(normalized, axes)
    distance = ReduceMax<keepdims=0>(projected, reduced_axes)
    is_ood = Greater(distance, threshold)
}"""


def build_transformer():
    """Return the content of an exported file with `TRANSFORMER_GRAPH`, and 300 inputs for it."""
    generator = np.random.default_rng(0)
    weights = {}
    for name in ("hidden_weight", "output_weight", "axes"):
        weights[name] = generator.normal(size=(WIDTH, WIDTH)).astype(np.float32)
    model = parse_model(
        TRANSFORMER_GRAPH,
        **weights,
        gain=np.ones(WIDTH, np.float32),
        reduced_axes=np.array([1]),
        threshold=np.array(20, np.float32),
    )

    signature = OutputSignature("classification", list(range(WIDTH)), None, [])
    metadata = build_export_metadata(signature, ArrayReader((WIDTH,)))
    onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(metadata)})
    return model.SerializeToString(), generator.normal(size=(300, WIDTH))


def compute_scores(content, inputs):
    return OnnxPredictor(content, "").compute_outputs(inputs)["probabilities"]


def compute_margins(content, inputs):
    """Return the difference between the two highest scores of each of `inputs`."""
    sorted_scores = np.sort(compute_scores(content, inputs))
    return sorted_scores[:, -1] - sorted_scores[:, -2]


def list_weight_tensors(model, data_type):
    """Return the initializers of `model` with that `data_type` and at least two axes."""
    tensors = [tensor for tensor in model.graph.initializer if tensor.data_type == data_type]
    return [tensor for tensor in tensors if len(tensor.dims) > 1]


def test_static_int8_shrinks_convolutions_but_not_ood_detector(workspace):
    labels = np.arange(160) % 2
    noise = np.random.default_rng(0).integers(0, 100, (160, 6, 6))
    images = (noise + 100 * labels[:, None, None]).astype(np.uint8)
    np.savez(workspace.directory / "gray.npz", x=images, y=labels)
    overrides = [
        "data=arrays",
        "data.path=gray.npz",
        "net.widths=[96]",
        "model=ensemble",
        "ensemble.batch_size=16",
    ]
    training = workspace.run_command(*overrides, *TINY_TABLE, "ensemble.size=1")

    export_arguments = [
        f"run={training.directory}",
        "output=small.onnx",
        "quantize=int8",
        "input=gray.npz",
    ]
    export = workspace.run_command("export", *export_arguments)

    assert export.exit_code == 0, export.stderr
    path = workspace.directory / "small.onnx"
    actual = load(path).predict(images)
    expected = load(training.directory).predict(images)
    agreement = (actual["prediction"] == expected["prediction"]).mean()
    assert agreement > 0.98
    assert f"On 160 rows, agreement with the unquantized model is {agreement:.2%}" in export.stdout
    assert f"now {actual['is_ood'].mean():.2%}" in export.stdout

    int8_tensors = list_weight_tensors(onnx.load(path), onnx.TensorProto.INT8)
    int8_shapes = sorted(list(tensor.dims) for tensor in int8_tensors)
    assert int8_shapes == [[96, 8, 3, 3], [96, 96, 3, 3]]

    bundle = read_bundle(training.directory)
    detector_bytes = sum(tensor.nbytes for tensor in bundle.ood_detector_state.values())
    assert path.stat().st_size - detector_bytes < bundle.count_weight_bytes() / 2


def test_quantize_rejects_changed_predictions():
    content, inputs = build_transformer()
    borderline_indices = np.argsort(compute_margins(content, inputs))[:20]

    with raises_user_error("quantization_mismatch", match=r"model\.onnx was not written"):
        quantize_onnx(content, inputs[borderline_indices], "model.onnx")


def test_quantize_rejects_too_few_rows():
    content, inputs = build_transformer()

    with raises_user_error("too_few_rows", match="at least 20"):
        quantize_onnx(content, inputs[:19], "model.onnx")


def test_transformer_uses_dynamic_int8_and_is_batch_independent():
    content, inputs = build_transformer()
    inputs = inputs[compute_margins(content, inputs) > 1]

    int8_content, report = quantize_onnx(content, inputs, "model.onnx")

    assert report.method == "dynamic"
    assert report.agreement > 0.9
    int8_model = onnx.load_model_from_string(int8_content)
    float_tensors = list_weight_tensors(int8_model, onnx.TensorProto.FLOAT)
    assert [tensor.name for tensor in float_tensors] == ["axes"]

    single_scores = compute_scores(int8_content, inputs[:1])
    batch_scores = compute_scores(int8_content, np.vstack([inputs[:1], 1000 * inputs]))
    np.testing.assert_array_equal(single_scores, batch_scores[:1])
