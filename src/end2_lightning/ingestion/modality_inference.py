"""Infer the input kind of data whose modality is not specified: .npz files, and in-memory objects."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor
from torch.utils import data as torch_data

from end2_lightning.config import ArrayDataConfig
from end2_lightning.data.input_kind import InputKind
from end2_lightning.data.kind_inference import infer_kind_from_shape
from end2_lightning.data.numpy_files import MAX_COLOR_CHANNELS, validate_inputs
from end2_lightning.data.torch_datasets import MapDatasetAdapter
from end2_lightning.ingestion.label_reader import create_label_reader
from end2_lightning.ingestion.raw_dataset import RawDataset
from end2_lightning.pretrained.text_input import TextInputKind
from end2_lightning.pretrained.text_reader import TextReader
from end2_lightning.tabular.input_kind import TableKind
from end2_lightning.tabular.schema import TableSchema
from end2_lightning.tabular.table import convert_to_pandas
from end2_lightning.tasks.base import Task
from end2_lightning.utils import diagnostics, limits
from end2_lightning.utils.errors import UserError

#: The modality is inferred from this many rows.
SAMPLE_ROW_COUNT = 100


def infer_array_input_kind(inputs: np.ndarray) -> InputKind:
    """Return the input kind of `inputs` [N, ...], a result of `validate_inputs`."""
    sample = inputs[:SAMPLE_ROW_COUNT]
    has_byte_values = False
    if sample.max() > 1:
        byte_values = sample.round().clip(0, 255)
        has_byte_values = bool((sample == byte_values).all())
    return infer_kind_from_shape(inputs.shape[1:], has_byte_values)


def open_arrays(path: Path, config: ArrayDataConfig, task: Task) -> tuple[InputKind, RawDataset]:
    """Read the training rows of an .npz file.

    Args:
        path: A file with `x_train` and `y_train`, or `x` and `y`.
        config: The keys under `data`.
        task: The task that the labels are for.

    Returns:
        The inferred input kind, and the rows. Images have their channels last.
    """
    raw_dataset = RawDataset.from_npz(path, create_label_reader(task), ("_train", ""))
    source_name = raw_dataset.inputs_source_name
    stored_shape = raw_dataset.inputs.shape
    inputs = validate_inputs(raw_dataset.inputs, source_name, channels=config.channels)

    is_image_batch = len(stored_shape) == 4  # [N, C, H, W] or [N, H, W, C]
    is_channel_axis_ambiguous = (
        is_image_batch and min(stored_shape[1], stored_shape[3]) > MAX_COLOR_CHANNELS
    )
    if is_channel_axis_ambiguous and not config.channels:
        _, height, width, channel_count = inputs.shape
        diagnostics.emit_note(
            "channels",
            f"{source_name} is read as images of {height} × {width} with {channel_count} channels.",
            "If that is wrong, add data.channels=first or data.channels=last.",
        )
    return infer_array_input_kind(inputs), replace(raw_dataset, inputs=inputs)


def is_text_sequence(x: object) -> bool:
    """Return whether `x` is a sequence with a string among its first `SAMPLE_ROW_COUNT` rows."""
    if not isinstance(x, list | tuple | np.ndarray | pd.Series):
        return False
    return any(isinstance(row, str) for row in x[:SAMPLE_ROW_COUNT])


def prepare_in_memory_inputs(inputs_by_name: dict[str, Any]) -> tuple[InputKind, dict[str, Any]]:
    """Infer the input kind of a program's objects, and convert them to the form that its members receive.

    Args:
        inputs_by_name: The objects by argument name, such as `x_test`. The one named `x` determines the input kind.

    Returns:
        The input kind, and the converted objects by the same names.
    """
    converted = {name: convert_to_pandas(inputs) for name, inputs in inputs_by_name.items()}
    if is_text_sequence(converted["x"]):
        reader = TextReader()
        texts_by_name = {
            name: reader.extract_texts(inputs, name) for name, inputs in converted.items()
        }
        return TextInputKind(reader), texts_by_name

    converted = {name: _adapt_torch_object(inputs, name) for name, inputs in converted.items()}
    x = converted["x"]
    if isinstance(x, pd.DataFrame):
        converted = {
            name: _align_columns(inputs, x.columns, name) for name, inputs in converted.items()
        }
        has_column_names = all(isinstance(column, str) for column in x.columns)
        if len(x) and has_column_names:
            limits.check_limit("columns", len(x.columns), "x")
            limits.check_limit("cells", x.size, "x")
            return TableKind.from_columns(TableSchema([])), converted

    if isinstance(x, MapDatasetAdapter):
        sample_inputs = x.read_sample(SAMPLE_ROW_COUNT)[0]
        x = sample_inputs.detach().cpu()
    return infer_array_input_kind(validate_inputs(x, "x")), converted


def _adapt_torch_object(inputs: Any, name: str) -> Any:
    """Return a tensor as an array, a map-style dataset in an adapter, and any other `inputs` unchanged."""
    if isinstance(inputs, torch_data.DataLoader):
        raise UserError(
            f"{name} is a DataLoader. Pass its dataset instead.", code="unsupported_dataset"
        )

    if _is_dataset(inputs):
        adapter = MapDatasetAdapter(inputs, name)
        adapter.require_deterministic(
            "Pass it without random augmentation, or use TransferDataModule with cache=None."
        )
        return adapter
    if isinstance(inputs, Tensor):
        return inputs.detach().cpu().numpy()
    return inputs


def _is_dataset(inputs: object) -> bool:
    """Return whether `inputs` is a torch Dataset, or another indexable object that is not array-like."""
    if isinstance(inputs, torch_data.Dataset):
        return True
    if isinstance(inputs, list | tuple) or hasattr(inputs, "__array__"):
        return False
    return hasattr(inputs, "__getitem__") and not hasattr(inputs, "shape")


def _align_columns(inputs: Any, columns: pd.Index, name: str) -> Any:
    """Return the `columns` of the DataFrame `inputs`, in that order. Any other object is returned unchanged."""
    if not isinstance(inputs, pd.DataFrame):
        return inputs
    for column in columns:
        if column not in inputs.columns:
            raise UserError(
                f"{name} has no column {column!r}. It must have all columns of x.",
                code="missing_column",
            )
    return inputs[columns]
