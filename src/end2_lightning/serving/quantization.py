"""Quantize an exported ONNX model to int8. The OOD detector and the uncertainty formulas stay in floating point."""

import json
import math
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

from end2_lightning.serving.onnx_predictor import METADATA_KEY, OnnxPredictor
from end2_lightning.serving.output_format import OutputArrays
from end2_lightning.utils import console
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs

QUANTIZABLE_OPERATORS = ("Conv", "Gemm", "MatMul")
#: After an int8 layer, these run in int8 too.
PASS_THROUGH_OPERATORS = ("Relu", "MaxPool")
TRANSFORMER_OPERATORS = ("LayerNormalization", "Softmax", "Attention")
MAX_INT8 = 127
# Keeps the scale of an all-zero channel positive.
MIN_CHANNEL_MAGNITUDE = 1e-30

# A smaller layer, such as a first convolution or most heads, is cheap and is the most sensitive to rounding.
MIN_QUANTIZED_WEIGHTS = 2048
# In weight-only quantization a small layer saves few bytes, and in a mobile network it changes many predictions.
MIN_WEIGHT_ONLY_WEIGHTS = 2**15
MAX_CALIBRATION_ROWS = 512
ROWS_PER_CALIBRATION_CALL = 16
# With fewer rows, all predictions could stay the same by chance.
MIN_ROW_COUNT = 20
# The OOD threshold and the decision rule were fitted to the float model, and hold within these changes.
MAX_OOD_RATE_CHANGE = 0.02
MAX_NEWLY_ACCEPTED_FRACTION = 0.005


@dataclass(frozen=True)
class QuantizationReport:
    """The difference between the outputs of the int8 model and the float model.

    Attributes:
        method: `static`, `dynamic` or `weights`.
        row_count: The number of rows that were compared.
        summary: A phrase that describes the change of the predictions.
        ood_change_rate: The fraction of rows whose `is_ood` changed.
        ood_rates: The fraction of rows with `is_ood`, before and after.
        byte_counts: The file size, before and after.
        agreement: The fraction of rows with the same predicted class. None for regression.
        shift: For regression, the mean absolute change of the prediction, in predicted standard deviations.
    """

    method: str
    row_count: int
    summary: str
    ood_change_rate: float
    ood_rates: tuple[float, float]
    byte_counts: tuple[int, int]
    agreement: float | None = None
    shift: float | None = None

    def __str__(self) -> str:
        size_before, size_after = map(console.format_byte_count, self.byte_counts)
        ood_rate_before, ood_rate_after = self.ood_rates
        formatted_count = console.format_count(self.row_count, "row")
        return (
            f"int8 ({self.method}) changes the file size from {size_before} to {size_after}. "
            f"On {formatted_count}, {self.summary}, and is_ood changes for {self.ood_change_rate:.2%} "
            f"({ood_rate_before:.2%} were flagged, and now {ood_rate_after:.2%}). "
            "Rows that the model was trained on change less than new ones."
        )


class _CalibrationReader:
    """Implements onnxruntime's `CalibrationDataReader` over `feeds`."""

    def __init__(self, feeds: Iterable[dict[str, np.ndarray]]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def quantize_onnx(
    content: bytes,
    inputs: Inputs,
    source_name: str,
    is_pretrained: bool = False,
) -> tuple[bytes, QuantizationReport]:
    """Quantize an exported model to int8, and verify that its outputs stay within tolerance.

    Args:
        content: The float model's .onnx file.
        inputs: Representative inputs from `Reader.encode_inputs`, for calibration and verification.
        source_name: The name of the output file in messages.
        is_pretrained: Whether the network has a pretrained backbone.

    Returns:
        The content of the int8 file, and the report of the verification.

    Raises:
        UserError: If there are too few `inputs`, no layer is large enough, or the outputs change too much.
    """
    row_count = len(inputs)
    if row_count < MIN_ROW_COUNT:
        raise UserError(
            f"input has too few rows to verify the int8 model: {row_count}; expected at least {MIN_ROW_COUNT}.",
            code="too_few_rows",
        )

    float_predictor = OnnxPredictor(content, source_name)
    calibration_reader = _CalibrationReader(_iterate_calibration_feeds(float_predictor, inputs))
    int8_content, method = _quantize_network(content, calibration_reader, is_pretrained)
    int8_predictor = OnnxPredictor(int8_content, source_name)

    before = float_predictor.compute_outputs(inputs)
    after = int8_predictor.compute_outputs(inputs)
    formatter = float_predictor.formatter
    metrics, summary = formatter.measure_change(before, after)
    ood_rate_before = _compute_rate(before["is_ood"])
    ood_rate_after = _compute_rate(after["is_ood"])
    report = QuantizationReport(
        method=method,
        row_count=row_count,
        summary=summary,
        ood_change_rate=_compute_rate(before["is_ood"] != after["is_ood"]),
        ood_rates=(ood_rate_before, ood_rate_after),
        byte_counts=(len(content), len(int8_content)),
        **metrics,
    )

    has_changed_decisions = _has_changed_decisions(before, after, row_count)
    if has_changed_decisions or not formatter.is_within_tolerance(before, after):
        raise UserError(
            f"int8 changes the predictions too much, so {source_name} was not written. Remove quantize. {report}",
            code="quantization_mismatch",
        )
    return int8_content, report


def _compute_rate(mask: np.ndarray) -> float:
    return float(mask.mean())


def _has_changed_decisions(before: OutputArrays, after: OutputArrays, row_count: int) -> bool:
    """Return whether the OOD rate or the set of accepted rows changes beyond its tolerance."""
    # A change in one row is always tolerated. The extra half row guards against rounding.
    min_tolerance = 1.5 / row_count
    ood_rate_change = abs(_compute_rate(after["is_ood"]) - _compute_rate(before["is_ood"]))
    if ood_rate_change > max(MAX_OOD_RATE_CHANGE, min_tolerance):
        return True
    if "accept" not in before:
        return False

    # The error bound holds only for the rows that the float model accepts.
    newly_accepted_fraction = _compute_rate(after["accept"] & ~before["accept"])
    return newly_accepted_fraction > max(MAX_NEWLY_ACCEPTED_FRACTION, min_tolerance)


def _iterate_calibration_feeds(
    predictor: OnnxPredictor, inputs: Inputs
) -> Iterator[dict[str, np.ndarray]]:
    """Yield feeds of evenly spaced rows of `inputs`, which may be sorted by class."""
    stride = math.ceil(len(inputs) / MAX_CALIBRATION_ROWS)
    sample = inputs[::stride]
    for start in range(0, len(sample), ROWS_PER_CALIBRATION_CALL):
        yield predictor.build_feed(sample[start : start + ROWS_PER_CALIBRATION_CALL])


def _quantize_network(
    content: bytes, calibration_reader: _CalibrationReader, is_pretrained: bool
) -> tuple[bytes, str]:
    """Return the .onnx file `content` with its network quantized, and the name of the method."""
    model = onnx.load_model_from_string(content)
    (metadata_text,) = [entry.value for entry in model.metadata_props if entry.key == METADATA_KEY]
    metadata = json.loads(metadata_text)
    renamed_outputs = metadata.get("renamed_outputs", {})
    prediction_name = renamed_outputs.get("prediction", "prediction")

    # The prediction does not depend on the OOD detector, so that is not among these nodes.
    network_nodes = _list_ancestors(model.graph, prediction_name)
    layers = _list_large_layers(model.graph, network_nodes, MIN_QUANTIZED_WEIGHTS)
    method = _choose_method(network_nodes, layers, is_pretrained)
    if method == "weights":
        layers = _list_large_layers(model.graph, network_nodes, MIN_WEIGHT_ONLY_WEIGHTS)
    if not layers:
        raise UserError(
            "The network has no layer large enough to gain from int8. Remove quantize.",
            code="nothing_to_quantize",
        )

    if method == "weights":
        _quantize_weights(model.graph, layers)
    elif method == "dynamic":
        model = _run_quantizer(model, layers, calibration_reader=None)
    else:
        quantized_nodes = _add_pass_through_nodes(layers, network_nodes)
        model = _run_quantizer(model, quantized_nodes, calibration_reader)

    metadata["quantized"] = method
    onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(metadata)})
    return model.SerializeToString(), method


def _choose_method(
    network_nodes: list[onnx.NodeProto], layers: list[onnx.NodeProto], is_pretrained: bool
) -> str:
    """Return `dynamic` for a transformer, `weights` for any other pretrained network, and otherwise `static`.

    The activations of a pretrained network have too wide a range for fixed scales.
    """
    has_transformer_operator = any(node.op_type in TRANSFORMER_OPERATORS for node in network_nodes)
    has_linear_layer = any(node.op_type != "Conv" for node in layers)
    if has_transformer_operator and has_linear_layer:
        return "dynamic"
    if is_pretrained:
        return "weights"
    return "static"


def _quantize_weights(graph: onnx.GraphProto, layers: list[onnx.NodeProto]) -> None:
    """Store the weights of `layers` in `graph` as int8 with per-channel scales. A runtime dequantizes them on load."""
    initializers = {initializer.name: initializer for initializer in graph.initializer}
    layers_by_weight_name = {node.input[1]: node for node in layers}
    for name, node in layers_by_weight_name.items():
        weights = onnx.numpy_helper.to_array(initializers[name])
        input_axes = _get_input_axes(node, weights.ndim)
        max_magnitudes = np.abs(weights).max(input_axes, keepdims=True)
        scales = max_magnitudes.clip(min=MIN_CHANNEL_MAGNITUDE) / np.float32(MAX_INT8)
        quantized = (weights / scales).round().astype(np.int8)

        int8_name = f"{name}.int8"
        scale_name = f"{name}.scale"
        graph.initializer.remove(initializers[name])
        graph.initializer.append(onnx.numpy_helper.from_array(quantized, int8_name))
        graph.initializer.append(onnx.numpy_helper.from_array(scales, scale_name))

        unscaled_name = f"{name}.steps"
        cast_node = onnx.helper.make_node(
            "Cast", [int8_name], [unscaled_name], to=onnx.TensorProto.FLOAT
        )
        scale_node = onnx.helper.make_node("Mul", [unscaled_name, scale_name], [name])
        graph.node.insert(0, scale_node)
        graph.node.insert(0, cast_node)


def _get_input_axes(layer: onnx.NodeProto, axis_count: int) -> tuple[int, ...]:
    """Return the axes of the weight of `layer`, which has `axis_count` axes, other than its output channel axis."""
    is_transposed = any(attribute.name == "transB" and attribute.i for attribute in layer.attribute)
    if layer.op_type == "Conv" or is_transposed:
        return tuple(range(1, axis_count))
    return (0,)


def _run_quantizer(
    model: onnx.ModelProto,
    nodes: list[onnx.NodeProto],
    calibration_reader: _CalibrationReader | None,
) -> onnx.ModelProto:
    """Return `model` with `nodes` in int8, with static scales from `calibration_reader`, or else with dynamic ones."""
    options = {
        "per_channel": True,
        # 7-bit weights, as 8-bit products overflow on processors without VNNI.
        "reduce_range": True,
        "weight_type": quantization.QuantType.QInt8,
    }
    with tempfile.TemporaryDirectory() as directory:
        float_path = Path(directory, "float.onnx")
        int8_path = Path(directory, "int8.onnx")
        # The quantizer transposes weights, and must infer the shapes again.
        del model.graph.value_info[:]
        onnx.save(model, float_path)

        if calibration_reader is None:
            # The quantizer first rewrites each Gemm as a MatMul of this name.
            node_names = [f"{node.name}_MatMul" for node in nodes if node.op_type == "Gemm"]
            node_names += [node.name for node in nodes if node.op_type == "MatMul"]
            quantization.quantize_dynamic(
                float_path, int8_path, ["MatMul"], nodes_to_quantize=node_names, **options
            )
        else:
            quantization.quantize_static(
                float_path,
                int8_path,
                calibration_reader,
                op_types_to_quantize=[*QUANTIZABLE_OPERATORS, *PASS_THROUGH_OPERATORS],
                nodes_to_quantize=[node.name for node in nodes],
                activation_type=quantization.QuantType.QUInt8,
                **options,
            )
        return onnx.load(int8_path)


def _list_ancestors(graph: onnx.GraphProto, output_name: str) -> list[onnx.NodeProto]:
    """Return the nodes of `graph` on which `output_name` depends, in topological order."""
    required_names = {output_name}
    ancestors = []
    for node in reversed(graph.node):
        if required_names.intersection(node.output):
            required_names.update(node.input)
            ancestors.append(node)
    ancestors.reverse()
    return ancestors


def _list_large_layers(
    graph: onnx.GraphProto,
    nodes: list[onnx.NodeProto],
    min_weight_count: int,
) -> list[onnx.NodeProto]:
    """Return the convolutions and linear layers in `nodes` with at least `min_weight_count` float32 weights."""
    weight_shapes = {}
    for initializer in graph.initializer:
        if initializer.data_type == onnx.TensorProto.FLOAT:
            weight_shapes[initializer.name] = list(initializer.dims)

    layers = []
    for node in nodes:
        if node.op_type not in QUANTIZABLE_OPERATORS:
            continue
        shape = weight_shapes.get(node.input[1], [])
        has_supported_shape = node.op_type == "Conv" or len(shape) == 2
        if has_supported_shape and math.prod(shape) >= min_weight_count:
            layers.append(node)
    return layers


def _add_pass_through_nodes(
    layers: list[onnx.NodeProto], network_nodes: list[onnx.NodeProto]
) -> list[onnx.NodeProto]:
    """Return `layers` with the activations and poolings among `network_nodes` that directly follow them."""
    selected_nodes = list(layers)
    quantized_names = {node.output[0] for node in layers}
    for node in network_nodes:
        if node.op_type in PASS_THROUGH_OPERATORS and node.input[0] in quantized_names:
            selected_nodes.append(node)
            quantized_names.add(node.output[0])
    return selected_nodes
