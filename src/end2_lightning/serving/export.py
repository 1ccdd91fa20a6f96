"""Export a model to one ONNX or .pt2 file, with its input encoding, uncertainty formulas and OOD detector."""

import contextlib
import hashlib
import io
import json
import logging
import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from end2_lightning.artifacts.manifest import check_export_file
from end2_lightning.data.reader import Reader, cast_float_input
from end2_lightning.serving.decompositions import (
    DECOMPOSED_NAMES,
    DECOMPOSITIONS,
    InlineDecompositions,
    PreserveFloat64Scalars,
)
from end2_lightning.serving.evaluation_metadata import build_evaluation_metadata
from end2_lightning.serving.inference_model import InferenceModel
from end2_lightning.serving.input_export import create_input_exporter
from end2_lightning.serving.onnx_predictor import (
    CHECKSUM_DIGITS,
    CHECKSUM_KEY,
    EVALUATION_KEY,
    METADATA_KEY,
    OnnxPredictor,
    build_export_metadata,
)
from end2_lightning.serving.output_format import OutputArrays, OutputFormatter
from end2_lightning.serving.predictor import OutputSignature
from end2_lightning.tasks.base import Task
from end2_lightning.utils import console
from end2_lightning.utils.errors import UserError, create_invalid_choice_error
from end2_lightning.utils.extras import require_extra
from end2_lightning.utils.file_io import write_atomically
from end2_lightning.utils.named_inputs import Inputs, concatenate_batches

if TYPE_CHECKING:
    from end2_lightning.serving.quantization import QuantizationReport

INPUT_FORMS = ("single", "columns")
# The first opset with StringSplit and StringConcat, which `inputs=columns` needs.
OPSET = 20
# The size limit of a protocol buffer.
MAX_ONNX_BYTES = 2**31
TRACED_ROW_COUNT = 3
MAX_REASON_LENGTH = 200

# The probes are exact in float32. A user's inputs are rounded to it, so they get a wider tolerance.
TOLERANCE = 1e-4
USER_INPUT_TOLERANCE = 1e-2
# `novelty` depends on float32 distances, and on the logarithm of uncertainties that may be tiny.
NOVELTY_TOLERANCE_SCALE = 100
# A discrete output may differ for rows that lie on a threshold: for this many, or for this fraction.
MAX_MISMATCH_COUNT = 1
MAX_MISMATCH_FRACTION = 0.002
MAX_VERIFIED_ROWS = 2000

#: Runs an exported file on inputs from `Reader.encode_inputs`.
Runner = Callable[[Inputs], OutputArrays]
#: Converts inputs from `Reader.encode_inputs` to an exported program's tensors by name.
FeedBuilder = Callable[[Inputs], dict[str, Tensor]]


class ExportablePredictor(Protocol):
    """The interface of the predictor whose model is exported, and against which the exported file is verified."""

    model: InferenceModel
    reader: Reader
    signature: OutputSignature
    formatter: OutputFormatter

    def compute_outputs(self, inputs: Inputs) -> OutputArrays:
        """Return the output columns for `inputs`, which `reader` has encoded."""

    def configure_reader(self, reading_options: dict[str, Any]) -> Reader:
        """Return the reader for tables with those `reading_options`."""

    def read_training_sample(self) -> Inputs | None:
        """Return the first rows of the training data, or None if it is unavailable."""


class ExportModule(nn.Module):
    """Maps the tensors of `Reader.build_input_feed` to the output columns, with classes and OOD reasons as indices.

    Args:
        model: The model to export.
        for_onnx: Whether to replace the operators of `DECOMPOSITIONS` during tracing.
    """

    def __init__(self, model: InferenceModel, for_onnx: bool = False) -> None:
        super().__init__()
        self.for_onnx = for_onnx
        self.model = model
        self.unpack = create_input_exporter(model.input_kind).create_unpack()

    def forward(self, *input_tensors: Tensor) -> dict[str, Tensor]:
        with contextlib.ExitStack() as exit_stack:
            exit_stack.enter_context(PreserveFloat64Scalars())
            if self.for_onnx:
                exit_stack.enter_context(InlineDecompositions())
            raw_inputs, missing_mask = self.unpack(*input_tensors)
            return self.model.compute_chunk_outputs(raw_inputs, missing_mask)


def export_model(
    predictor: ExportablePredictor,
    path: Path,
    input_form: str,
    quantize: str | None,
    sample_inputs: object,
    reading_options: dict[str, Any],
) -> QuantizationReport | None:
    """Export a model, verify the result against it, and write the file with any sidecar files.

    Args:
        predictor: The model to export.
        path: The output file, whose suffix is .onnx or .pt2.
        input_form: One of `INPUT_FORMS`.
        quantize: `int8`, or None.
        sample_inputs: Representative inputs or their path, for verification and quantization. With None, the run's
            training rows are used for verification if they are available.
        reading_options: The parse options of `sample_inputs`.

    Returns:
        The effect of quantization, or None without `quantize`.

    Raises:
        UserError: If the options conflict, the conversion fails, or the outputs differ. Nothing is then written.
    """
    _check_format(path, input_form, quantize)
    has_sample = sample_inputs is not None
    _check_input_options(predictor.reader, input_form, quantize, has_sample, reading_options)
    if _is_onnx_path(path):
        _check_onnx_requirements(predictor.model)
    check_export_file(path)

    input_exporter = create_input_exporter(predictor.model.input_kind)
    sidecar_files = input_exporter.create_sidecar_files(path)
    sample = _read_sample(predictor, sample_inputs, reading_options)

    report = None
    with _wrap_exporter_errors(path):
        content, run_export = _convert_model(predictor, path, input_form)
        _verify_export(run_export, predictor, sample, path)
        if quantize:
            from end2_lightning.serving.quantization import quantize_onnx

            assert sample is not None
            is_pretrained = "backbone" in predictor.model.metadata.network
            content, report = quantize_onnx(content, sample, str(path), is_pretrained)
            console.print_message(str(report))

    float64_names = input_exporter.list_float64_inputs(input_form)
    if float64_names:
        formatted_names = console.format_list(float64_names)
        console.print_message(
            f"The file takes float64 for {formatted_names}, as the 7 digits of float32 are too few"
        )

    if _is_onnx_path(path):
        model = predictor.model
        evaluation_metadata = build_evaluation_metadata(model.metadata, model.input_kind)
        content += _serialize_metadata_entry(EVALUATION_KEY, evaluation_metadata)
        content = _append_checksum(content)
    write_atomically(path, content)
    for sidecar_path, sidecar_content in sidecar_files.items():
        write_atomically(sidecar_path, sidecar_content)
        console.print_message(f"Wrote {sidecar_path}, which the model needs beside it")
    return report


def _is_onnx_path(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _check_format(path: Path, input_form: str, quantize: str | None) -> None:
    """Raise `UserError` unless the format of `path` supports `input_form` and `quantize`."""
    if path.suffix.lower() not in (".onnx", ".pt2"):
        raise UserError(
            f"{path} has no known format; expected the suffix .onnx or .pt2.",
            code="invalid_output_path",
        )
    if input_form not in INPUT_FORMS:
        raise create_invalid_choice_error("inputs", input_form, INPUT_FORMS)
    if quantize not in (None, "int8"):
        raise create_invalid_choice_error("quantize", quantize, ["int8"])

    needs_onnx = input_form != "single" or quantize is not None
    if needs_onnx and not _is_onnx_path(path):
        raise UserError(
            f"{path} cannot have inputs=columns or quantize=int8. Use the suffix .onnx.",
            code="invalid_output_path",
        )


def _check_input_options(
    reader: Reader,
    input_form: str,
    quantize: str | None,
    has_sample: bool,
    reading_options: dict[str, Any],
) -> None:
    """Raise `UserError` if `reader` does not support `input_form`, or an option lacks the sample that it needs."""
    if input_form not in reader.export_forms:
        raise UserError(
            "inputs=columns is for a model of a table with named columns. Remove it for this model.",
            code="unsupported_setting",
        )
    if has_sample:
        return

    if quantize:
        raise UserError(
            "quantize=int8 needs typical rows, to measure what it changes. Add input=FILE.",
            code="missing_setting",
        )
    if reading_options:
        option_name = next(iter(reading_options))
        raise UserError(
            f"{option_name} has no effect without input. Remove it.", code="unsupported_setting"
        )


def _check_onnx_requirements(model: InferenceModel) -> None:
    byte_count = model.bundle.count_weight_bytes()
    if byte_count >= MAX_ONNX_BYTES:
        raise UserError(
            f"The model has {console.format_byte_count(byte_count)}, and an ONNX file holds 2 GB. Use the suffix .pt2.",
            code="limit_exceeded",
        )
    require_extra("onnx", "Export to ONNX", "onnx", "onnxruntime", "onnxscript")


def _read_sample(
    predictor: ExportablePredictor,
    sample_inputs: object,
    reading_options: dict[str, Any],
) -> Inputs | None:
    """Return `sample_inputs` as the reader encodes them, or else a sample of the training rows, or else None."""
    if sample_inputs is None:
        return predictor.read_training_sample()
    if isinstance(sample_inputs, str):
        sample_inputs = Path(sample_inputs)

    reader = predictor.configure_reader(reading_options)
    chunks = reader.iterate_chunks(sample_inputs, "input")
    return concatenate_batches([chunk.inputs for chunk in chunks])


def _convert_model(
    predictor: ExportablePredictor, path: Path, input_form: str
) -> tuple[bytes, Runner]:
    """Trace the model, and return the content of the file `path` with a function that runs that content."""
    reader = predictor.reader
    input_exporter = create_input_exporter(predictor.model.input_kind)
    probes = input_exporter.create_probes()
    # With `columns`, the graph's first nodes convert the columns to float64 codes.
    takes_float64 = input_form == "columns" or bool(input_exporter.list_float64_inputs(input_form))
    build_feed = partial(_build_tensor_feed, reader, takes_float64)

    example_feed = build_feed(probes[:TRACED_ROW_COUNT])
    axis_indices = range(len(reader.dynamic_axes))
    dynamic_shapes = tuple(
        dict.fromkeys(axis_indices, torch.export.Dim.DYNAMIC) for _ in example_feed
    )
    for_onnx = _is_onnx_path(path)
    module = ExportModule(predictor.model, for_onnx).eval()
    program = torch.export.export(
        module, tuple(example_feed.values()), dynamic_shapes=(dynamic_shapes,)
    )
    if not for_onnx:
        return _serialize_pt2(program, predictor, build_feed)

    input_names = list(example_feed)
    output_names = list(predictor.compute_outputs(probes[:1]))
    content = _serialize_onnx(program, predictor, input_names, output_names, input_form)
    return content, OnnxPredictor(content, str(path)).compute_outputs


def _build_tensor_feed(reader: Reader, takes_float64: bool, inputs: Inputs) -> dict[str, Tensor]:
    feed = {}
    for name, array in reader.build_input_feed(inputs).items():
        feed[name] = torch.from_numpy(cast_float_input(array, takes_float64))
    return feed


def _serialize_onnx(
    program: ExportedProgram,
    predictor: ExportablePredictor,
    input_names: list[str],
    output_names: list[str],
    input_form: str,
) -> bytes:
    """Convert `program` to the content of an .onnx file, without its checksum."""
    # `run_decompositions` traces the graph again, so it is only for aliases that `InlineDecompositions` missed.
    if _needs_decomposition(program):
        program = program.run_decompositions(DECOMPOSITIONS)
    _remove_stack_traces(program)

    axis_names = predictor.reader.dynamic_axes
    dynamic_shapes = tuple(dict(enumerate(axis_names)) for _ in input_names)
    onnx_program = torch.onnx.export(
        program,
        dynamo=True,
        verbose=False,
        opset_version=OPSET,
        input_names=input_names,
        output_names=output_names,
        dynamic_shapes=(dynamic_shapes,),
    )
    assert onnx_program is not None
    model_proto = onnx_program.model_proto
    for node in model_proto.graph.node:
        del node.metadata_props[:]  # debugging information

    output_labels = {
        "prediction": predictor.formatter.prediction_labels,
        "ood_reason": predictor.signature.ood_reasons,
    }
    input_exporter = create_input_exporter(predictor.model.input_kind)
    metadata = build_export_metadata(predictor.signature, predictor.reader)
    metadata |= input_exporter.finalize_onnx(model_proto, input_form, output_labels)
    model_proto.metadata_props.add(key=METADATA_KEY, value=json.dumps(metadata))
    return model_proto.SerializeToString()


def _serialize_pt2(
    program: ExportedProgram,
    predictor: ExportablePredictor,
    build_feed: FeedBuilder,
) -> tuple[bytes, Runner]:
    """Return `program` as the content of a .pt2 file, and a function that runs that content."""
    _remove_stack_traces(program)
    metadata = build_export_metadata(predictor.signature, predictor.reader)
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={METADATA_KEY: json.dumps(metadata)})
    content = buffer.getvalue()
    module = torch.export.load(io.BytesIO(content)).module()

    def run_export(inputs: Inputs) -> OutputArrays:
        feed = build_feed(inputs)
        outputs = module(*feed.values())
        return {name: tensor.numpy() for name, tensor in outputs.items()}

    return content, run_export


def _needs_decomposition(program: ExportedProgram) -> bool:
    call_nodes = [node for node in program.graph.nodes if node.op == "call_function"]
    return any(DECOMPOSED_NAMES.search(str(node.target)) for node in call_nodes)


def _remove_stack_traces(program: ExportedProgram) -> None:
    """Remove each node's stack trace, in subgraphs too. They hold the exporting machine's paths and source lines."""
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)


def _serialize_metadata_entry(key: str, value: str) -> bytes:
    """Return the bytes that add a metadata entry if they are appended to an ONNX file."""
    import onnx

    # Concatenating two protocol buffers merges their repeated fields.
    trailer = onnx.ModelProto()
    trailer.metadata_props.add(key=key, value=value)
    return trailer.SerializeToString()


def _append_checksum(content: bytes) -> bytes:
    """Append a metadata entry to the ONNX `content` whose value is the SHA-256 of all bytes before that value."""
    content += _serialize_metadata_entry(CHECKSUM_KEY, "0" * CHECKSUM_DIGITS)[:-CHECKSUM_DIGITS]
    checksum = hashlib.sha256(content).hexdigest()
    return content + checksum.encode()


def _verify_export(
    run_export: Runner, predictor: ExportablePredictor, sample: Inputs | None, path: Path
) -> None:
    """Compare `run_export` with `predictor` on all probes, on one probe, and on evenly spaced rows of `sample`."""
    input_kind = predictor.model.input_kind
    probes = create_input_exporter(input_kind).create_probes()
    cases = [(probes, TOLERANCE), (probes[:1], TOLERANCE)]
    if sample is not None:
        max_row_count = min(MAX_VERIFIED_ROWS, input_kind.get_chunk_size())
        stride = math.ceil(len(sample) / max_row_count)
        cases.append((sample[::stride], USER_INPUT_TOLERANCE))

    target_scale = _get_max_scale(predictor.model.task)
    for inputs, tolerance in cases:
        actual_outputs = run_export(inputs)
        for name, expected in predictor.compute_outputs(inputs).items():
            absolute_tolerance = tolerance * _get_output_scale(name, target_scale)
            if not _is_close(actual_outputs[name], expected, absolute_tolerance):
                raise UserError(
                    f"The export's {name} differs from the model's, so {path} was not written. Use `end2 predict`.",
                    code="export_mismatch",
                )


def _get_max_scale(task: Task) -> float:
    """Return the largest scale among the targets of `task`, which is 1 for classes."""
    scales = [scale for _, scale, _ in task.target_scalings]
    return max(scales, default=task.scale)


def _get_output_scale(output_name: str, target_scale: float) -> float:
    """Return the factor on the absolute tolerance of `output_name`, for targets of that `target_scale`."""
    if output_name == "novelty":
        return NOVELTY_TOLERANCE_SCALE
    if output_name.endswith("variance"):
        return target_scale**2
    return target_scale


def _is_close(actual: np.ndarray, expected: np.ndarray, absolute_tolerance: float) -> bool:
    if expected.dtype.kind == "f":
        return np.allclose(
            actual, expected, rtol=TOLERANCE, atol=absolute_tolerance, equal_nan=True
        )

    mismatch_count = (actual != expected).sum()
    max_mismatch_count = max(MAX_MISMATCH_COUNT, MAX_MISMATCH_FRACTION * len(expected))
    return bool(mismatch_count <= max_mismatch_count)


@contextlib.contextmanager
def _wrap_exporter_errors(path: Path) -> Iterator[None]:
    """Silence the exporters inside the block, and convert their exceptions to a `UserError` about `path`."""
    disabled_level = logging.root.manager.disable
    logging.disable(max(disabled_level, logging.ERROR))
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stderr(io.StringIO()),
            torch.no_grad(),
        ):
            yield
    except UserError:
        raise
    except Exception as error:
        # The exceptions of the exporters and the runtime have no common base class.
        message = str(error).strip()
        if not message:
            message = type(error).__name__
        reason = message.splitlines()[0][:MAX_REASON_LENGTH]
        raise UserError(
            f"The model cannot be exported to {path} ({reason}). Serve it with `end2 predict`.",
            code="export_failed",
        ) from error
    finally:
        logging.disable(disabled_level)
