"""The OOD detector on real tables, compared with knowledge uncertainty and scikit-learn's outlier detectors.

The tables are in `<data>/tables`: NAME/train.csv, NAME/test.csv, and tables.json with each table's target and task.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.compose import make_column_transformer
from sklearn.ensemble import IsolationForest
from sklearn.impute import SimpleImputer
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.context import BenchmarkContext, BenchmarkResult, TableDataset
from end2_lightning import load
from end2_lightning.serving.torch_predictor import Predictor

#: The distance of an outlier from its column's training range, in multiples of that range.
OUTLIER_DISTANCE = 10
OUTLIER_ROW_COUNT = 200
EXPORTED_OUTLIER_ROW_COUNT = 10
MAX_CLEAN_ROW_COUNT = 3000
#: The held-out class is the rarest with at least this fraction of the rows.
MIN_CLASS_FRACTION = 0.05
MIN_CLASS_COUNT = 3

#: Maps N rows to scores [N], which are higher for OOD rows.
Detector = Callable[[pd.DataFrame], ArrayLike]
#: The name of a numeric column, and rows with an outlier in that column.
OutlierSet = tuple[str, pd.DataFrame]


def benchmark_ood_detection(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Train one model on each table, and another without one class if the table has at least three classes."""
    for table in context.list_tables():
        yield from _measure_full_model(context, table)
        if table.task == "classification":
            yield from _measure_held_out_class(context, table)


def _measure_full_model(
    context: BenchmarkContext, table: TableDataset
) -> Iterator[BenchmarkResult]:
    """Train on all of `table`, and report the detection of clean rows, outliers and shuffled columns."""
    model = _train_model(context, table, table.train_path, run_name=table.name)
    train, _ = _read_rows(model, table.train_path, table.target)
    test, _ = _read_rows(model, table.test_path, table.target)
    false_positive_rate = model.predict(test)["is_ood"].mean()
    yield BenchmarkResult(
        workload=f"{table.name}: clean test rows flagged",
        baseline="5%",
        measurements=f"{false_positive_rate:.1%} of {len(test):,}",
    )

    clean_rows = _sample_clean_rows(test)
    outlier_sets = _create_outlier_sets(model, train, clean_rows[:OUTLIER_ROW_COUNT])
    if outlier_sets:
        yield BenchmarkResult(
            workload=f"{table.name}: a value {OUTLIER_DISTANCE} ranges out is flagged with its column's name",
            baseline="99%",
            measurements=f"{_compute_min_attribution_rate(model, outlier_sets):.1%} in the worst column",
        )

    outlier_samples = [rows[:EXPORTED_OUTLIER_ROW_COUNT] for _, rows in outlier_sets]
    export_rows = pd.concat([clean_rows, *outlier_samples], ignore_index=True)
    mismatch_count = _count_onnx_mismatches(
        model, export_rows, context.scratch_directory / f"{table.name}.onnx"
    )
    yield BenchmarkResult(
        workload=f"{table.name}: is_ood differs in the ONNX file",
        baseline="predict",
        measurements=f"{mismatch_count} of {len(export_rows):,} rows",
    )

    shuffled_rows = _shuffle_columns(clean_rows, model.reader.columns.names)
    detectors = _build_detectors(model, train)
    yield _compare_detectors(
        f"{table.name}: AUROC, shuffled columns", detectors, clean_rows, shuffled_rows
    )


def _measure_held_out_class(
    context: BenchmarkContext, table: TableDataset
) -> Iterator[BenchmarkResult]:
    """Train on `table` without one class and report its detection. Yield nothing if there are too few classes."""
    full_train = pd.read_csv(table.train_path)
    labels = full_train[table.target]
    class_fractions = labels.value_counts(normalize=True)
    if len(class_fractions) < MIN_CLASS_COUNT:
        return
    min_fraction = min(MIN_CLASS_FRACTION, class_fractions.max())
    held_out_class = class_fractions[class_fractions >= min_fraction].idxmin()
    subset_path = context.scratch_directory / "subset.csv"
    full_train[labels != held_out_class].to_csv(subset_path, index=False)

    model = _train_model(context, table, subset_path, run_name=f"{table.name}-subset")
    train, _ = _read_rows(model, table.train_path, table.target)
    test, ood_rows = _read_rows(model, table.test_path, table.target)
    detectors = _build_detectors(model, train)
    workload = f"{table.name}: AUROC, held-out class {held_out_class}"
    yield _compare_detectors(workload, detectors, _sample_clean_rows(test), ood_rows)


def _train_model(
    context: BenchmarkContext, table: TableDataset, path: Path, run_name: str
) -> Predictor:
    """Train on the file at `path` with the target and the task of `table`, and return the model of `run_name`."""
    run = context.run_experiment(
        run_name,
        "data=table",
        f"data.path='{path}'",
        "control=false",
        f"data.target='{table.target}'",
        f"data.task={table.task}",
    )
    return load(run.path)


def _read_rows(model: Predictor, path: Path, target: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the labeled rows in `path` whose `target` the `model` can predict, and those of other classes."""
    rows = pd.read_csv(path).dropna(subset=target)
    classes = model.signature.classes
    if not classes:
        return rows, rows[:0]
    is_known_class = rows[target].isin(classes)
    return rows[is_known_class], rows[~is_known_class]


def _sample_clean_rows(test: pd.DataFrame) -> pd.DataFrame:
    row_count = min(len(test), MAX_CLEAN_ROW_COUNT)
    return test.sample(row_count, random_state=0)


def _shuffle_columns(rows: pd.DataFrame, column_names: list[str]) -> pd.DataFrame:
    """Return the columns `column_names` of `rows`, each permuted independently."""
    generator = np.random.default_rng(0)
    shuffled_columns = {name: generator.permutation(rows[name]) for name in column_names}
    return pd.DataFrame(shuffled_columns)


def _get_column_names(model: Predictor, column_type: str) -> list[str]:
    return [column.name for column in model.reader.columns if column.column_type == column_type]


def _build_detectors(model: Predictor, train: pd.DataFrame) -> dict[str, Detector]:
    """Return two detectors from `model`, and two of scikit-learn's that are fitted on `train`.

    The latter use standardized numbers and one-hot categories. They ignore dates.
    """
    numeric_columns = _get_column_names(model, "number")
    categorical_columns = _get_column_names(model, "category")
    numeric_encoder = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    categorical_encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    encoder = make_column_transformer(
        (numeric_encoder, numeric_columns), (categorical_encoder, categorical_columns)
    )

    def select_columns(rows: pd.DataFrame) -> pd.DataFrame:
        dtypes = dict.fromkeys(categorical_columns, str)
        return rows[numeric_columns + categorical_columns].astype(dtypes)

    train_features = encoder.fit_transform(select_columns(train))
    neighbors = NearestNeighbors(n_neighbors=1).fit(train_features)
    forest = IsolationForest(random_state=0).fit(train_features)

    def compute_novelty(rows: pd.DataFrame) -> ArrayLike:
        return model.predict(rows)["novelty"]

    def compute_knowledge_uncertainty(rows: pd.DataFrame) -> ArrayLike:
        knowledge_columns = model.predict(rows).filter(regex="^knowledge_")
        return knowledge_columns.iloc[:, 0]

    def compute_neighbor_distance(rows: pd.DataFrame) -> ArrayLike:
        features = encoder.transform(select_columns(rows))
        distances, _ = neighbors.kneighbors(features)
        return distances[:, 0]

    def compute_isolation_score(rows: pd.DataFrame) -> ArrayLike:
        features = encoder.transform(select_columns(rows))
        return -forest.score_samples(features)

    return {
        "novelty": compute_novelty,
        "knowledge": compute_knowledge_uncertainty,
        "nearest neighbor": compute_neighbor_distance,
        "isolation forest": compute_isolation_score,
    }


def _compare_detectors(
    workload: str, detectors: dict[str, Detector], clean_rows: pd.DataFrame, ood_rows: pd.DataFrame
) -> BenchmarkResult:
    """Compare the novelty with the other `detectors` on `workload`, by the AUROC of `ood_rows` against `clean_rows`."""
    is_ood = np.repeat([False, True], [len(clean_rows), len(ood_rows)])
    aurocs = {}
    for name, detector in detectors.items():
        scores = np.append(detector(clean_rows), detector(ood_rows))
        aurocs[name] = float(roc_auc_score(is_ood, scores))

    novelty_auroc = aurocs.pop("novelty")
    improvement = novelty_auroc - max(aurocs.values())
    return BenchmarkResult(
        workload=workload,
        baseline=", ".join(f"{name} {auroc:.3f}" for name, auroc in aurocs.items()),
        comparison=f"{improvement:+.3f} over the best baseline",
        measurements=f"{novelty_auroc:.3f}",
    )


def _create_outlier_sets(
    model: Predictor, train: pd.DataFrame, rows: pd.DataFrame
) -> list[OutlierSet]:
    """For each numeric column of `model`, return copies of `rows` with it far below and above its range in `train`."""
    outlier_sets = []
    for name in _get_column_names(model, "number"):
        minimum = float(train[name].min())
        maximum = float(train[name].max())
        offset = OUTLIER_DISTANCE * (maximum - minimum)
        for value in (minimum - offset, maximum + offset):
            outlier_rows = rows.copy()
            outlier_rows[name] = value
            outlier_sets.append((name, outlier_rows))
    return outlier_sets


def _compute_min_attribution_rate(model: Predictor, outlier_sets: list[OutlierSet]) -> float:
    """Return the lowest fraction, over `outlier_sets`, of rows for which `model` names the modified column."""
    rates = []
    for name, rows in outlier_sets:
        reasons = model.predict(rows)["ood_reason"]
        names_column = reasons.str.startswith(f"column {name} ")
        rates.append(names_column.mean())
    return float(min(rates))


def _count_onnx_mismatches(model: Predictor, rows: pd.DataFrame, onnx_path: Path) -> int:
    """Export `model` to `onnx_path`, and return the number of `rows` for which the two differ in `is_ood`."""
    model.export(onnx_path)
    onnx_predictions = load(onnx_path).predict(rows)
    predictions = model.predict(rows)
    is_mismatch = onnx_predictions["is_ood"] != predictions["is_ood"]
    return int(is_mismatch.sum())
