"""The steps of ingestion that depend on the modality, with their defaults for numeric arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from torch import Tensor

from end2_lightning.config import UserDataConfig
from end2_lightning.data.dataset import Labelled
from end2_lightning.data.input_kind import InputKind
from end2_lightning.data.reader import DEFAULT_ARRAY_SUFFIXES
from end2_lightning.data.sources import Source
from end2_lightning.data.torch_datasets import DatasetSource, MapDatasetAdapter
from end2_lightning.ingestion.duplicates import DuplicateIndex
from end2_lightning.ingestion.input_hashes import compute_row_digests
from end2_lightning.ingestion.raw_dataset import RawDataset
from end2_lightning.tabular.preprocessing import EmbedFunction
from end2_lightning.tasks.base import Task
from end2_lightning.utils.named_inputs import concatenate_batches


@dataclass(frozen=True, eq=False)
class FittedInputs:
    """The result of fitting a reader to the training rows of a file.

    Attributes:
        input_kind: The input kind, with the fitted reader.
        inputs: All raw rows [N, ...] of the file.
    """

    input_kind: InputKind
    inputs: Tensor | Source

    def compute_fold_inputs(self, dataset: Labelled, train_count: int) -> Tensor | Source:
        """Return the raw inputs of a cross-validation fold, which must not depend on its held-out labels.

        Args:
            dataset: The fold's training rows, followed by its held-out rows.
            train_count: The number of training rows.
        """
        return dataset.inputs


@dataclass(frozen=True, eq=False)
class Ingestor:
    """Reads a user's inputs, searches them for duplicates, and fits their reader.

    This base class handles any numeric array, including the inputs of a custom `InputKind`. `create_ingestor` selects
    a subclass for each built-in modality.

    Attributes:
        input_kind: The input kind, whose reader parses files and objects.
    """

    input_kind: InputKind

    def read_inputs(
        self,
        x: Any,
        source_name: str = "x",
        suffixes: Sequence[str] = DEFAULT_ARRAY_SUFFIXES,
    ) -> Tensor | Source:
        """Return the raw rows [N, ...] of `x`.

        Args:
            x: A path, or an object that the reader accepts.
            source_name: The name of an object in messages.
            suffixes: The suffixes of the array `x<suffix>` to look for in an .npz file, in order.
        """
        reader = self.input_kind.reader
        if isinstance(x, MapDatasetAdapter):
            sample_inputs = x.read_sample(2)[0]
            # This raises an error for an unexpected shape.
            reader.encode_inputs(sample_inputs, source_name)
            return DatasetSource(x)

        batches = []
        for chunk in reader.iterate_chunks(x, source_name, suffixes):
            raw_inputs, _ = self.input_kind.unpack_arrays(chunk.inputs)
            batches.append(raw_inputs)
        if len(batches) == 1:
            return batches[0]
        return concatenate_batches(batches)

    def find_duplicates(self, raw_dataset: RawDataset, config: UserDataConfig) -> DuplicateIndex:
        """Index the related rows of `raw_dataset`. By default those are the equal rows, regardless of `config`."""
        inputs = self.read_inputs(raw_dataset.inputs, raw_dataset.inputs_source_name)
        digests = compute_row_digests(self.input_kind, inputs)
        return DuplicateIndex.from_contents(digests)

    def fit(
        self,
        raw_dataset: RawDataset,
        train: Labelled,
        task: Task,
        config: UserDataConfig,
        embed: EmbedFunction | None = None,
    ) -> FittedInputs:
        """Fit the reader to the training rows, and read all rows with it.

        Args:
            raw_dataset: All rows of the file.
            train: The training rows. `train.row_indices` contains their indices in `raw_dataset`.
            task: The task that the labels are for.
            config: The keys under `data`.
            embed: A pretrained encoder for a table's text columns.
        """
        inputs = self.read_inputs(raw_dataset.inputs, raw_dataset.inputs_source_name)
        return FittedInputs(self.input_kind, inputs)


class RowIngestor(Ingestor):
    """The `Ingestor` of numeric feature vectors [N, F]."""

    def find_duplicates(self, raw_dataset: RawDataset, config: UserDataConfig) -> DuplicateIndex:
        """Index the rows of `raw_dataset` cell by cell, or only by equality if they are not in memory."""
        inputs = self.read_inputs(raw_dataset.inputs, raw_dataset.inputs_source_name)
        if not isinstance(inputs, Tensor):
            return super().find_duplicates(raw_dataset, config)
        values = inputs.flatten(1).double().numpy()
        return DuplicateIndex.from_cells(pd.DataFrame(values))
