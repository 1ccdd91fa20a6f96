"""Load DataFrames as a user's CSV files, and inspect the resulting splits."""

import numpy as np
import pandas as pd

from end2_lightning.config import TableDataConfig
from end2_lightning.ingestion.loaders import load_table


def load_frame(directory, frame, loader=load_table, config_class=TableDataConfig, **options):
    """Load `frame` as `data.path`, with the target `y` and cross-validation unless `options` override them.

    `frame`, and each DataFrame in `options`, is first written to a CSV file in `directory`.
    """
    config_values = {"target": "y", "validation_size": None}
    for key, value in {"path": frame, **options}.items():
        config_values[key] = value
        if isinstance(value, pd.DataFrame):
            config_values[key] = str(directory / f"{key}.csv")
            value.to_csv(config_values[key], index=False)
    return loader(config_class(**config_values), directory)


def get_tested_splits(dataset):
    """Return the cross-validation folds of `dataset`, or `dataset` itself if it has none."""
    if dataset.folds:
        return dataset.folds
    return [dataset]


def get_tested_indices(dataset):
    """Return the indices in the file of the test rows of all splits of `dataset`."""
    return np.concatenate([split.test.row_indices for split in get_tested_splits(dataset)])


def compute_leaked_fraction(dataset, ids):
    """Return the fraction of the test rows whose value in `ids` [N] also occurs in their split's training rows."""
    leak_masks = []
    for split in get_tested_splits(dataset):
        assert len(split.test) > 0
        train_ids = ids[split.train.row_indices.numpy()]
        test_ids = ids[split.test.row_indices.numpy()]
        leak_masks.append(np.isin(test_ids, train_ids))
    return np.concatenate(leak_masks).mean()


def assert_folds_are_chronological(dataset, timestamps):
    """Assert that in each fold of `dataset` all training rows precede all test rows by `timestamps` [N]."""
    for fold in dataset.folds:
        training_end = timestamps[fold.train.row_indices.numpy()].max()
        test_start = timestamps[fold.test.row_indices.numpy()].min()
        assert training_end < test_start
