"""The parts of an export that depend on the modality of the inputs."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from end2_lightning.data.arrays import ScaledArrayKind
from end2_lightning.data.input_kind import InputKind
from end2_lightning.pretrained.text_input import TextInputKind
from end2_lightning.pretrained.text_reader import create_text_batch
from end2_lightning.tabular.input_kind import TableKind
from end2_lightning.tabular.parse_options import ParseOptions
from end2_lightning.tabular.row_parser import RowEncoder
from end2_lightning.tabular.schema import UNSEEN_CODE
from end2_lightning.tabular.traced_preprocessing import TracedFeatures
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs, Named

if TYPE_CHECKING:
    import onnx

PROBE_ROW_COUNT = 32
# The standard deviation of the probes increases linearly between these bounds, from the first row to the last.
MIN_PROBE_SCALE = 0.1
MAX_PROBE_SCALE = 3
PROBE_TEXTS = (
    "Where is my order?",
    "The quick brown fox jumps over the lazy dog. " * 60,
    "thanks",
    "",
    "Grüße aus Köln",
    "I was charged twice for the same flight, and would like my money back.",
    "今日はいい天気ですね",
    "👍",
)
OUT_OF_VOCABULARY_WORD = "\uffff"
# An input needs float64 if float32 rounds it by more than this fraction of its scale.
MAX_ROUNDING_ERROR = 5e-4
# The period, in days, of the features that encode the time of day.
DAILY_PERIOD = 1.0
# An exported model receives an attention mask, so any token serves as padding.
TOKENIZER_PADDING = {
    "strategy": "BatchLongest",
    "direction": "Right",
    "pad_to_multiple_of": None,
    "pad_id": 0,
    "pad_type_id": 0,
    "pad_token": "[PAD]",
}

#: Maps the tensors of `Reader.build_input_feed` to raw inputs and their missing-value mask [N, C], if they have one.
TraceableUnpack = Callable[..., tuple[Inputs, Tensor | None]]


@dataclass(frozen=True)
class InputExporter:
    """Exports the input side of a model. This base class handles numeric arrays, as in a custom `InputKind`."""

    input_kind: InputKind

    def create_probes(self) -> Inputs:
        """Return seeded inputs, like those of `Reader.encode_inputs`, on which an exported file is verified."""
        shape = self.input_kind.reader.shape
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(PROBE_ROW_COUNT, *shape, generator=generator)
        broadcast_axes = [1] * len(shape)
        scales = torch.linspace(MIN_PROBE_SCALE, MAX_PROBE_SCALE, PROBE_ROW_COUNT)
        scales = scales.view(-1, *broadcast_axes)
        return (noise * scales).numpy()

    def create_unpack(self) -> TraceableUnpack:
        """Return the equivalent of `InputKind.unpack_arrays` that `torch.export` can trace."""

        def unpack_tensors(inputs: Tensor) -> tuple[Tensor, None]:
            return inputs.reshape(-1, *self.input_kind.reader.shape), None

        return unpack_tensors

    def finalize_onnx(
        self, model: onnx.ModelProto, input_form: str, output_labels: Mapping[str, Sequence[Any]]
    ) -> dict[str, Any]:
        """Change `model` in place to take inputs in that `input_form`, and return the changes to its metadata.

        Args:
            model: The converted model, which takes the tensors of `Reader.build_input_feed`.
            input_form: The value of `inputs` in `export`.
            output_labels: For each output that is an index, the labels that it indexes.
        """
        return {}

    def list_float64_inputs(self, input_form: str) -> list[str]:
        """Return the names of the inputs for which float32 has too few digits, with inputs in that `input_form`."""
        return []

    def create_sidecar_files(self, path: Path) -> dict[Path, bytes]:
        """Return the content of each sidecar file that a model exported to `path` needs."""
        return {}


class ScaledInputExporter(InputExporter):
    """Exports rows and images, whose `state` has a shift and a scale for each feature or channel."""

    def create_probes(self) -> np.ndarray:
        """Return rows from near the training mean to far from it, rounded to float32 where that is precise enough."""
        noise = torch.from_numpy(super().create_probes())
        state = self.input_kind.state
        probes = (state["shift"] + state["scale"] * noise).numpy()
        rounded_probes = probes.astype(np.float32)
        return np.where(self._mark_float64_features(), probes, rounded_probes)

    def list_float64_inputs(self, input_form: str) -> list[str]:
        feature_indices = np.flatnonzero(self._mark_float64_features())
        return [f"feature {index}" for index in feature_indices]

    def _mark_float64_features(self) -> np.ndarray:
        """Return a mask [F] of the features that vary too little, for their magnitude, to be held in float32."""
        shift = self.input_kind.state["shift"].numpy()
        scale = self.input_kind.state["scale"].numpy()
        rounding_error = np.spacing(np.abs(shift).astype(np.float32))
        is_imprecise = rounding_error > MAX_ROUNDING_ERROR * scale
        return (shift.dtype == np.float64) & is_imprecise


@dataclass(frozen=True)
class TableInputExporter(ScaledInputExporter):
    """Exports a table, as one input of codes [N, C] or as one input for each column."""

    input_kind: TableKind

    def create_probes(self) -> np.ndarray:
        """Return codes [N, C] that include unseen categories. In the last row, every value is missing."""
        columns = self.input_kind.columns
        features = super().create_probes()
        codes = features[:, columns.feature_offsets].astype(float)
        generator = np.random.default_rng(0)
        for index, column in enumerate(columns):
            if column.column_type == "category":
                codes[:, index] = generator.integers(
                    UNSEEN_CODE, len(column.category_codes), PROBE_ROW_COUNT
                )
                codes[-1, index] = column.category_codes.get("", UNSEEN_CODE)
                continue
            has_time_of_day = DAILY_PERIOD in column.periods
            if column.column_type == "date" and not has_time_of_day:
                codes[:, index] = codes[:, index].round()
            codes[-1, index] = np.nan
        if not columns.vocabulary:
            return codes

        words = [*columns.vocabulary.words, OUT_OF_VOCABULARY_WORD]
        texts = []
        for word_count in range(PROBE_ROW_COUNT):
            texts.append(" ".join(generator.choice(words, word_count)))
        texts.reverse()
        encoder = RowEncoder(columns.columns, ParseOptions(), "")
        return encoder.append_tokens(codes, lambda _: texts)

    def create_unpack(self) -> TraceableUnpack:
        compute_features = TracedFeatures(self.input_kind.columns.columns)
        column_count = len(self.input_kind.columns.names)

        def unpack_tensors(codes: Tensor) -> tuple[Tensor, Tensor]:
            return compute_features(codes), codes[:, :column_count].isnan()

        return unpack_tensors

    def finalize_onnx(
        self, model: onnx.ModelProto, input_form: str, output_labels: Mapping[str, Sequence[Any]]
    ) -> dict[str, Any]:
        if input_form != "columns":
            return {}
        # This module needs the onnx extra.
        from end2_lightning.tabular.onnx_preprocessing import add_column_inputs

        float64_names = self.list_float64_inputs(input_form)
        return add_column_inputs(model, self.input_kind.columns, output_labels, float64_names)

    def list_float64_inputs(self, input_form: str) -> list[str]:
        columns = self.input_kind.columns
        needs_float64 = self._mark_float64_features()
        names = []
        for column, first_feature in zip(columns, columns.feature_offsets, strict=True):
            is_precise_number = column.column_type == "number" and needs_float64[first_feature]
            has_time_of_day = DAILY_PERIOD in column.periods
            if is_precise_number or (has_time_of_day and input_form != "columns"):
                names.append(column.name)
        return names

    def create_sidecar_files(self, path: Path) -> dict[Path, bytes]:
        vocabulary = self.input_kind.columns.vocabulary
        if not vocabulary:
            return {}
        return _create_tokenizer_sidecar(path, vocabulary.to_tokenizer_json())


@dataclass(frozen=True)
class TextInputExporter(InputExporter):
    """Exports texts as `input_ids` and `attention_mask`, with the tokenizer in a sidecar file."""

    input_kind: TextInputKind

    def create_probes(self) -> Named:
        return create_text_batch(PROBE_TEXTS)

    def create_unpack(self) -> TraceableUnpack:
        def unpack_tensors(input_ids: Tensor, attention_mask: Tensor) -> tuple[Named, Tensor]:
            tokens = Named(input_ids=input_ids, attention_mask=attention_mask)
            return tokens, self.input_kind.mark_unreadable(input_ids, attention_mask)

        return unpack_tensors

    def create_sidecar_files(self, path: Path) -> dict[Path, bytes]:
        tokenizer = json.loads(str(self.input_kind.reader.tokenizer))
        tokenizer["padding"] = TOKENIZER_PADDING
        if not self.input_kind.reader.truncates:
            tokenizer["truncation"] = None
        content = json.dumps(tokenizer, ensure_ascii=False).encode()
        return _create_tokenizer_sidecar(path, content)


def create_input_exporter(input_kind: InputKind) -> InputExporter:
    """Return the exporter for the modality of `input_kind`."""
    match input_kind:
        case TableKind():
            return TableInputExporter(input_kind)
        case ScaledArrayKind():
            return ScaledInputExporter(input_kind)
        case TextInputKind():
            return TextInputExporter(input_kind)
        case _:
            return InputExporter(input_kind)


def _create_tokenizer_sidecar(path: Path, content: bytes) -> dict[Path, bytes]:
    """Return `content` by its path. A file that is already there must be identical, or belong to the export `path`."""
    tokenizer_path = path.with_suffix(".tokenizer.json")
    is_replaceable = False
    if tokenizer_path.is_file():
        is_replaceable = path.exists() or tokenizer_path.read_bytes() == content
    if tokenizer_path.exists() and not is_replaceable:
        raise UserError(
            f"{tokenizer_path} exists, and the model's tokenizer would replace it. Move it, or name another file.",
            code="output_exists",
        )
    return {tokenizer_path: content}
