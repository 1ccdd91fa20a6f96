"""The input kind of tables: rows of features that are computed from named columns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from end2_lightning.data.arrays import RowKind
from end2_lightning.tabular.schema import TableSchema
from end2_lightning.tabular.table_reader import TableReader


@dataclass(frozen=True, eq=False)
class TableKind(RowKind):
    """Inputs whose reader returns codes [N, C], and whose raw rows are the features [N, F] of those codes.

    Attributes:
        reader: Converts files and objects to codes.
        code_hashes: A hash [N] of the codes of each row of the training file. It is set only in training.
    """

    reader: TableReader
    code_hashes: np.ndarray | None = None
    modality = "table"

    @classmethod
    def from_columns(cls, columns: TableSchema, **reader_options: Any) -> TableKind:
        """Create the input kind of the fitted `columns`. `reader_options` are the other fields of `TableReader`."""
        feature_count = sum(column.feature_count for column in columns)
        reader = TableReader((feature_count,), columns, **reader_options)
        return cls(reader)

    @property
    def columns(self) -> TableSchema:
        return self.reader.columns

    def unpack_arrays(self, arrays: np.ndarray) -> tuple[Tensor, Tensor | None]:
        """Return the features [N, F] of the codes `arrays`, and their missing mask [N, C] if any code is missing."""
        column_count = len(self.columns.names)
        missing_mask = np.isnan(arrays[:, :column_count])
        features = torch.from_numpy(self.columns.feature_map(arrays))
        if not missing_mask.any():
            return features, None
        return features, torch.from_numpy(missing_mask)

    @property
    def feature_to_column(self) -> Tensor:
        return torch.from_numpy(self.columns.get_feature_to_column())
