"""Predict with an exported ONNX file through onnxruntime. This module does not import torch."""

import hashlib
import json
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from end2_lightning import registry
from end2_lightning.artifacts.migrations.exports import migrate_export_metadata
from end2_lightning.data.reader import Reader, cast_float_input
from end2_lightning.serving.output_format import OutputArrays
from end2_lightning.serving.predictor import BasePredictor, OutputSignature, concatenate_outputs
from end2_lightning.serving.thread_options import DEFAULT_THREAD_OPTIONS, ThreadOptions
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.extras import require_extra, require_packages
from end2_lightning.utils.named_inputs import Inputs
from end2_lightning.utils.stored_names import (
    deserialize_record,
    get_stored_fields,
    serialize_record,
)

EXPORT_FORMAT = 4
METADATA_KEY = "end2_lightning"
#: The key of the text that `build_evaluation_metadata` returns.
EVALUATION_KEY = "end2_lightning_evaluation"
#: The key of the metadata whose value ends the file: the SHA-256, in hexadecimal digits, of every byte before it.
CHECKSUM_KEY = "end2_lightning_checksum"
CHECKSUM_DIGITS = 64

# A session call takes about `ELEMENTS_PER_CALL` input values, within these bounds on its row count.
MIN_ROWS_PER_CALL = 8
MAX_ROWS_PER_CALL = 1024
ELEMENTS_PER_CALL = 2**18
# The onnxruntime log level at which only fatal errors are printed.
FATAL_LOG_SEVERITY = 4
MAX_REASON_LENGTH = 200


def build_export_metadata(signature: OutputSignature, reader: Reader) -> dict[str, Any]:
    """Return the metadata of an exported model with that `signature` and `reader`. docs/serving.md lists its keys."""
    return {
        "format": EXPORT_FORMAT,
        **serialize_record(signature),
        **reader.build_export_metadata(),
    }


class OnnxPredictor(BasePredictor):
    """Predicts through onnxruntime. `load` returns one for an .onnx file.

    Args:
        content: The bytes of a file that `export` wrote.
        source_name: The name of the file in messages.
        trust: Whether its metadata may name a reader class from outside this package.
        thread_options: The threads of the session.

    Raises:
        UserError: If the file is corrupt, has a newer format, or was not written by `export`.
    """

    def __init__(
        self,
        content: bytes,
        source_name: str,
        trust: bool = True,
        thread_options: ThreadOptions = DEFAULT_THREAD_OPTIONS,
    ) -> None:
        self._source_name = source_name
        self._session = _start_session(content, source_name, thread_options)
        metadata_entries = self._session.get_modelmeta().custom_metadata_map
        if METADATA_KEY not in metadata_entries:
            raise UserError(
                f"{source_name} was not written by `end2 export`. Name an exported file, or a run directory.",
                code="unsupported_run_format",
            )

        try:
            metadata = _parse_metadata(metadata_entries[METADATA_KEY], source_name, trust)
            signature = _read_signature(metadata)
            super().__init__(signature, _create_reader(metadata["reader"], source_name))
            self._input_form = metadata["inputs"]
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(
                f"{source_name} has damaged metadata. Write it again with `end2 export`.",
                code="corrupt_export",
            ) from error

        # The files of earlier releases have no checksum.
        if CHECKSUM_KEY in metadata_entries:
            _verify_checksum(content, metadata_entries[CHECKSUM_KEY], source_name)

        input_nodes = self._session.get_inputs()
        self._float64_input_names = {
            node.name for node in input_nodes if node.type == "tensor(double)"
        }
        self._output_names = self._list_output_names(metadata.get("renamed_outputs", {}))
        self._reason_indices = {reason: index for index, reason in enumerate(signature.ood_reasons)}

        row_count = max(MIN_ROWS_PER_CALL, ELEMENTS_PER_CALL // self.reader.row_size)
        self._rows_per_call = min(MAX_ROWS_PER_CALL, row_count)
        if metadata.get("quantized") == "dynamic":
            # Dynamic quantization computes its scales per batch, so a row's outputs would depend on the other rows.
            self._rows_per_call = 1

    @property
    def evaluation_metadata(self) -> str | None:
        """The text under `EVALUATION_KEY`, or None for a file of an earlier release."""
        return self._session.get_modelmeta().custom_metadata_map.get(EVALUATION_KEY)

    def _list_output_names(self, renamed_outputs: dict[str, str]) -> list[str]:
        """Return the names of the session's outputs before `renamed_outputs` was applied."""
        original_names = {new_name: name for name, new_name in renamed_outputs.items()}
        return [original_names.get(node.name, node.name) for node in self._session.get_outputs()]

    @classmethod
    def from_path(
        cls, path: Path, trust: bool, thread_options: ThreadOptions = DEFAULT_THREAD_OPTIONS
    ) -> OnnxPredictor:
        """Open the .onnx file at `path`. `trust` and `thread_options` are passed to the constructor."""
        if not path.exists():
            raise UserError(f"{path} does not exist. Check the path.", code="file_not_found")
        return cls(path.read_bytes(), str(path), trust, thread_options)

    def compute_outputs(self, inputs: Inputs) -> OutputArrays:
        # Empty inputs are run as one empty chunk.
        stop = max(len(inputs), 1)
        chunks = []
        for start in range(0, stop, self._rows_per_call):
            batch = inputs[start : start + self._rows_per_call]
            chunks.append(self._run_session(batch))
        return concatenate_outputs(chunks)

    def _run_session(self, inputs: Inputs) -> OutputArrays:
        arrays = self._session.run(None, self.build_feed(inputs))
        outputs = dict(zip(self._output_names, arrays, strict=True))
        if self._input_form != "columns":
            return outputs

        # A file with `inputs=columns` returns labels, and `compute_outputs` returns indices.
        if "ood_reason" in outputs:
            reason_indices = [self._reason_indices[reason] for reason in outputs["ood_reason"]]
            outputs["ood_reason"] = np.array(reason_indices, int)
        return self.formatter.encode_labels(outputs)

    def build_feed(self, inputs: Inputs) -> dict[str, np.ndarray]:
        """Convert `inputs` from `Reader.encode_inputs` to the session's inputs by name."""
        feed = {}
        for name, array in self.reader.build_input_feed(inputs, self._input_form).items():
            takes_float64 = name in self._float64_input_names
            feed[name] = cast_float_input(array, takes_float64)
        return feed

    def save(self, *_arguments: object, **_options: object) -> NoReturn:
        """Raise `UserError`, as an exported file cannot be saved or exported again."""
        raise UserError(
            f"{self._source_name} is already exported. To save or export the model, name its run directory.",
            code="unsupported_run_format",
        )

    export = save


def _create_reader(spec: dict[str, Any], source_name: str) -> Reader:
    if spec[registry.TARGET] == "reader/images":
        require_packages(source_name, "PIL")
    return Reader.from_spec(spec)


def _start_session(content: bytes, source_name: str, thread_options: ThreadOptions) -> Any:
    require_extra("onnx", source_name, "onnxruntime")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = FATAL_LOG_SEVERITY
    if thread_options.thread_count is not None:
        options.intra_op_num_threads = thread_options.thread_count
    if not thread_options.allows_spinning:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # the runtime's exceptions have no common base class
        reason = " ".join(str(error).split())
        raise UserError(
            f"{source_name} cannot be opened by onnxruntime ({reason[:MAX_REASON_LENGTH]}). Copy or export it again.",
            code="corrupt_export",
        ) from error


def _parse_metadata(text: str, source_name: str, trust: bool) -> dict[str, Any]:
    """Parse the JSON `text`, and migrate it to `EXPORT_FORMAT`."""
    stored_metadata = json.loads(text)
    version = stored_metadata["format"]
    if version > EXPORT_FORMAT:
        raise UserError(
            f"{source_name} has export format {version}, which is newer than {EXPORT_FORMAT}. Upgrade end2-lightning.",
            code="newer_format",
        )

    metadata = migrate_export_metadata(stored_metadata, source_name)
    if not trust:
        reader_target = metadata["reader"][registry.TARGET]
        registry.check_trusted([reader_target], source_name)
    return metadata


def _read_signature(metadata: dict[str, Any]) -> OutputSignature:
    keys = [field.stored_name for field in get_stored_fields(OutputSignature)]
    return deserialize_record(OutputSignature, {key: metadata[key] for key in keys})


def _verify_checksum(content: bytes, expected_checksum: str, source_name: str) -> None:
    hashed_bytes = memoryview(content)[:-CHECKSUM_DIGITS]
    if hashlib.sha256(hashed_bytes).hexdigest() != expected_checksum:
        raise UserError(
            f"{source_name} is damaged, or was changed after its export. Copy or export it again.",
            code="corrupt_export",
        )
