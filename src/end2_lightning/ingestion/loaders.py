"""The loaders of a user's files: `data=table`, `data=text`, `data=arrays` and `data=images`.

Each opens the training file, fits the task to its labels, and calls `build_dataset`. Every loader receives
`paths.data` as `data_directory`, which only the loaders of benchmark datasets use.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from end2_lightning.cache.store import Cache
from end2_lightning.config import (
    ArrayDataConfig,
    DelimitedDataConfig,
    ImageDataConfig,
    TableDataConfig,
    TextDataConfig,
    UserDataConfig,
)
from end2_lightning.data.dataset import Dataset
from end2_lightning.data.input_kind import InputKind
from end2_lightning.data.numpy_files import read_array_shapes
from end2_lightning.ingestion.dataset_builder import SplitInputs, build_dataset
from end2_lightning.ingestion.image_ingestor import open_image_directory, set_default_test_directory
from end2_lightning.ingestion.label_reader import create_label_reader
from end2_lightning.ingestion.labeled_files import read_raw_dataset
from end2_lightning.ingestion.modality_inference import open_arrays
from end2_lightning.ingestion.raw_dataset import RawDataset
from end2_lightning.ingestion.table_ingestor import open_table
from end2_lightning.ingestion.text_ingestor import open_texts
from end2_lightning.pretrained.text_embeddings import create_embedding_function
from end2_lightning.tabular.preprocessing import EmbedFunction
from end2_lightning.tabular.table import to_name_list
from end2_lightning.tasks.base import Task, get_task_class
from end2_lightning.tasks.label_format import apply_label_format
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.text_normalization import normalize_name


def load_table(
    config: TableDataConfig, data_directory: Path, cache: Cache | None = None
) -> Dataset:
    """Load `data=table`: a file with a row for each example and a column of labels.

    Args:
        config: The keys under `data`.
        data_directory: Unused.
        cache: Stores the embeddings of the text columns.
    """
    config = config.drop_weight_column()
    embed = create_embedding_function(config.text_encoder, cache)
    return _load_table_file(open_table, config, embed)


def load_text(config: TextDataConfig, data_directory: Path) -> Dataset:
    """Load `data=text`: the file `config.path`, with a column of texts and a column of labels."""
    return _load_table_file(open_texts, config)


def load_arrays(config: ArrayDataConfig, data_directory: Path) -> Dataset:
    """Load `data=arrays`: the .npz file `config.path`, whose `x_test` and `y_test` are the default test rows."""
    path = _require_path(config, "an .npz file with x_train and y_train")
    task = _create_task(config)
    input_kind, raw_dataset = open_arrays(path, config, task)

    def read_holdout(holdout_path: Path, fitted_kind: InputKind, fitted_task: Task) -> RawDataset:
        label_reader = create_label_reader(fitted_task)
        return RawDataset.from_npz(holdout_path, label_reader, ("_test", ""), raw_dataset.classes)

    test_path = config.test
    if not test_path:
        array_names = read_array_shapes(path)
        if "x_test" in array_names or "y_test" in array_names:
            test_path = str(path)

    task = create_label_reader(task).fit_task(raw_dataset, merge_spellings=False)
    split_inputs = _create_split_inputs(read_holdout, test_path, config.validation)
    dataset, _ = build_dataset(input_kind, raw_dataset, task, config, split_inputs)
    return dataset


def load_images(config: ImageDataConfig, data_directory: Path) -> Dataset:
    """Load `data=images`: the directory `config.path`, with a subdirectory of images for each class."""
    path = _require_path(config, "a directory with a subdirectory of images for each class")
    task = _create_task(config)
    config = set_default_test_directory(config)
    input_kind, raw_dataset = open_image_directory(path, config, task)

    def read_holdout(holdout_path: Path, fitted_kind: InputKind, fitted_task: Task) -> RawDataset:
        return read_raw_dataset(fitted_kind.reader, holdout_path, fitted_task, None)

    task = create_label_reader(task).fit_task(raw_dataset, merge_spellings=False)
    split_inputs = _create_split_inputs(read_holdout, config.test, config.validation)
    dataset, _ = build_dataset(input_kind, raw_dataset, task, config, split_inputs)
    return dataset


def _load_table_file(
    open_file: Callable[..., tuple[InputKind, RawDataset]],
    config: DelimitedDataConfig,
    embed: EmbedFunction | None = None,
) -> Dataset:
    """Load the table file `config.path` with `open_file`, which is `open_table` or `open_texts`."""
    path = _require_path(config, "a CSV, TSV, JSON Lines, xlsx or Parquet file")
    task = _create_task(config)
    if not config.target:
        raise UserError(
            f"data={config.name} needs the column of {path} to predict. Add data.target=COLUMN.",
            code="missing_setting",
        )

    first_target = to_name_list(config.target)[0]
    is_categorical = normalize_name(first_target) in map(normalize_name, config.categorical)
    input_kind, raw_dataset = open_file(path, config, task, is_categorical)

    def read_holdout(holdout_path: Path, fitted_kind: InputKind, fitted_task: Task) -> RawDataset:
        return read_raw_dataset(
            fitted_kind.reader, holdout_path, fitted_task, config.target, is_categorical
        )

    merge_spellings = not config.exact_categories
    task = create_label_reader(task).fit_task(raw_dataset, merge_spellings=merge_spellings)
    split_inputs = _create_split_inputs(read_holdout, config.test, config.validation)
    dataset, _ = build_dataset(input_kind, raw_dataset, task, config, split_inputs, embed)
    return dataset


def _create_task(config: UserDataConfig) -> Task:
    """Return the task that `config` names, with its label format and without classes."""
    task_class = get_task_class(config.task)
    return apply_label_format(task_class(), config.label_separator, config.blank_label)


def _create_split_inputs(
    read_holdout: Callable[[Path, InputKind, Task], RawDataset],
    test_path: str | None,
    validation_path: str | None,
) -> SplitInputs:
    """Bind `read_holdout` to each of `test_path` and `validation_path` that is set."""
    read_test = None
    if test_path:
        read_test = partial(read_holdout, Path(test_path))
    read_validation = None
    if validation_path:
        read_validation = partial(read_holdout, Path(validation_path))
    return SplitInputs(read_test, read_validation)


def _require_path(config: UserDataConfig, expected: str) -> Path:
    """Return `config.path`, or raise a `UserError` that describes the `expected` file."""
    if not config.path:
        raise UserError(
            f"data={config.name} needs {expected}. Add data.path.", code="missing_setting"
        )
    return Path(config.path)
