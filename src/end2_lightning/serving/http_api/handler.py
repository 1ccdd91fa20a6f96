"""Convert the body of a request to the body of its response. This module does not depend on HTTP."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from end2_lightning import registry
from end2_lightning.data.reader import InputChunk
from end2_lightning.pretrained.text_reader import TextReader
from end2_lightning.serving.http_api.array_encoder import ArrayEncoder, ImageEncoder
from end2_lightning.serving.http_api.encoder import RequestEncoder, RowErrors
from end2_lightning.serving.http_api.json_codec import build_records, encode_json
from end2_lightning.serving.http_api.table_encoder import TableEncoder
from end2_lightning.serving.http_api.text_encoder import TextEncoder
from end2_lightning.serving.output_format import FORMATTER_BY_TASK, Columns
from end2_lightning.serving.predictor import BasePredictor, build_columns
from end2_lightning.tabular.table_reader import TableReader
from end2_lightning.utils import diagnostics
from end2_lightning.utils.errors import UserError


@dataclass(frozen=True)
class BatchResult:
    """The result of one request.

    Attributes:
        body: A JSON list with one entry for each row, in order: its prediction, or its error.
        predicted_count: The number of rows with a prediction.
        invalid_count: The number of rows with an error.
        accepted_count: The number of predictions with `accept`.
        ood_count: The number of predictions with `is_ood`.
    """

    body: bytes
    predicted_count: int
    invalid_count: int
    accepted_count: int
    ood_count: int


class PredictionHandler:
    """Predicts for JSON rows. It has no mutable state, so threads may share it.

    Args:
        predictor: The model.
        reading_options: The parse options of a table's cells, as in `predict`.
        max_row_count: The maximum number of rows in one request.
    """

    def __init__(
        self, predictor: BasePredictor, reading_options: dict[str, Any], max_row_count: int
    ) -> None:
        self.predictor = predictor
        self.max_row_count = max_row_count
        self.encoder = _create_encoder(predictor, reading_options)

        # The predictor's own formatter returns pandas arrays, which cost more than a small model does.
        signature = predictor.signature
        formatter_class = FORMATTER_BY_TASK[signature.task]
        self._formatter = formatter_class(signature.classes, _create_object_array)
        self._ood_reasons = _create_object_array(signature.ood_reasons)

    def predict_body(self, body: bytes) -> BatchResult:
        """Predict for the JSON `body`, which is one row or a list of rows.

        Raises:
            UserError: If `body` is not JSON, or has too many rows. An invalid row does not raise.
        """
        rows = self.encoder.parse_rows(body)
        if len(rows) > self.max_row_count:
            raise UserError(
                f"The request has {len(rows):,} rows, and the limit is {self.max_row_count:,}. "
                "Send smaller batches, or raise max_rows.",
                code="limit_exceeded",
            )

        errors: RowErrors = {}
        predictions: list[object] = []
        accepted_count = 0
        ood_count = 0
        # A finding may quote a row, and must not reach the log.
        with diagnostics.suppress_findings():
            for chunk in self.encoder.encode_rows(rows, errors):
                columns = self._compute_columns(chunk)
                value_lists = [values.tolist() for values in columns.values()]
                predictions += build_records(tuple(columns), value_lists)
                accepted_count += int(np.count_nonzero(columns.get("accept", False)))
                ood_count += int(np.count_nonzero(columns["is_ood"]))

        entries = _merge_entries(predictions, errors)
        return BatchResult(
            encode_json(entries), len(predictions), len(errors), accepted_count, ood_count
        )

    def predict_example(self) -> Columns:
        """Return the output columns for the encoder's example row."""
        rows = [self.encoder.create_example_row()]
        with diagnostics.suppress_findings():
            (chunk,) = self.encoder.encode_rows(rows, errors={})
            return self._compute_columns(chunk)

    def _compute_columns(self, chunk: InputChunk) -> Columns:
        outputs = self.predictor.compute_outputs(chunk.inputs)
        return build_columns(outputs, chunk, self._formatter, self._ood_reasons)


def _create_encoder(predictor: BasePredictor, reading_options: dict[str, Any]) -> RequestEncoder:
    """Return the encoder for the modality of `predictor`. Only a table model takes `reading_options`."""
    reader: Any = predictor.configure_reader(reading_options)
    if isinstance(reader, TableReader):
        return TableEncoder(reader)
    if reading_options:
        option_name = next(iter(reading_options))
        raise UserError(
            f"{option_name} is for a model of a table with named columns. Remove it.",
            code="unsupported_setting",
        )

    if isinstance(reader, TextReader):
        return TextEncoder(reader)
    # `ImageReader` is identified by name, because importing it requires Pillow.
    if registry.get_registered_name(type(reader)) == "reader/images":
        return ImageEncoder(reader)
    return ArrayEncoder(reader)


def _create_object_array(labels: list[Any]) -> np.ndarray:
    return np.array(labels, object)


def _merge_entries(predictions: list[object], errors: RowErrors) -> list[object]:
    """Return `errors` at their row indices, and `predictions` in order at the other indices."""
    if not errors:
        return predictions

    remaining_predictions = iter(predictions)
    entries: list[object] = []
    for row_index in range(len(predictions) + len(errors)):
        if row_index in errors:
            entries.append(errors[row_index])
        else:
            entries.append(next(remaining_predictions))
    return entries
