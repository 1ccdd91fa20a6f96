"""Convert raw rows back to what a user would pass to `predict`, so that a prediction can be timed from end to end."""

import itertools

import numpy as np
import pandas as pd

from end2_lightning.data.input_kind import InputKind
from end2_lightning.pretrained.text_input import TextInputKind
from end2_lightning.tabular.input_kind import TableKind
from end2_lightning.tabular.schema import TableSchema
from end2_lightning.utils.named_inputs import Inputs

SECONDS_PER_DAY = 86_400


def decode_inputs(input_kind: InputKind, raw: Inputs) -> Inputs:
    """Return the batch `raw` as a DataFrame or a list of texts if `input_kind` has that form, or else unchanged."""
    match input_kind:
        case TableKind():
            return _decode_table(input_kind.columns, raw.numpy())
        case TextInputKind():
            return raw["text"].tolist()
        case _:
            return raw


def _decode_table(columns: TableSchema, features: np.ndarray) -> pd.DataFrame:
    """Convert `features` [N, F] to cells. A missing value comes back imputed, and a rare category as a common one."""
    cells = {}
    for column, start in zip(columns, columns.feature_offsets, strict=True):
        if column.column_type == "category":
            one_hot = features[:, start : start + len(column.categories)]
            cells[column.name] = np.array(column.categories, object)[one_hot.argmax(1)]
        elif column.vocabulary:  # only the text's word count is known
            words = itertools.cycle(column.vocabulary.words)
            word_counts = features[:, start]
            texts = [" ".join(itertools.islice(words, int(count))) for count in word_counts]
            cells[column.name] = np.array(texts)
        elif column.column_type == "date":
            epoch_seconds = SECONDS_PER_DAY * features[:, start]
            timestamps = epoch_seconds.astype(np.int64).astype("M8[s]")
            cells[column.name] = pd.to_datetime(timestamps, utc=bool(column.has_timezone))
        else:
            cells[column.name] = features[:, start]
    return pd.DataFrame(cells)
