"""Students on real tables, compared with CatBoost and LightGBM, and students of a user's tree ensembles.

The tables are in `<data>/tables`: NAME/train.csv, NAME/test.csv, and tables.json with each table's target and task.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn.base import BaseEstimator
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

from benchmarks.context import BenchmarkContext, BenchmarkResult, TableDataset
from benchmarks.end_to_end import REPOSITORY_ROOT, clone_revision, measure_run
from end2_lightning import distill, load

ADULT_TARGET = "income"
ADULT_ROW_COUNT = 12_000
PIPELINE_COUNT = 5


def benchmark_tables(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Compare the test NLL or RMSE on each table. Every library uses its defaults and only the training file."""
    ratios_by_model: dict[str, list[float]] = {"LightGBM": [], "student": []}
    for table in context.list_tables():
        scores = _score_boosting_baselines(table)
        scores["student"] = _score_student(context, table)
        comparisons = []
        for name, ratios in ratios_by_model.items():
            ratio = scores[name] / scores["CatBoost"]
            ratios.append(ratio)
            comparisons.append(f"{name} {ratio:.3f}")
        metric_name = "nll" if table.task == "classification" else "rmse"
        yield BenchmarkResult(
            workload=f"{table.name}: {metric_name}",
            baseline="CatBoost",
            comparison=", ".join(comparisons),
            measurements=", ".join(f"{name} {score:.5g}" for name, score in scores.items()),
        )

    mean_ratios = [f"{name} {gmean(ratios):.3f}" for name, ratios in ratios_by_model.items()]
    yield BenchmarkResult("Geometric mean", baseline="CatBoost", comparison=", ".join(mean_ratios))


def benchmark_table_runs(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Time a default command on each table with one thread, alternating with `context.baseline_commit` if it is set."""
    baseline_checkout = context.scratch_directory / "baseline"
    if context.baseline_commit is not None:
        clone_revision(context.baseline_commit, baseline_checkout)

    time_ratios = []
    loss_ratios = []
    for table in context.list_tables():
        seconds, loss = _measure_table_run(context, REPOSITORY_ROOT, "current", table)
        measurements = f"{seconds:.0f} CPU-s, loss {loss:.5g}"
        if context.baseline_commit is None:
            yield BenchmarkResult(table.name, measurements=measurements)
            continue

        baseline_seconds, baseline_loss = _measure_table_run(
            context, baseline_checkout, "baseline", table
        )
        time_ratios.append(seconds / baseline_seconds)
        loss_ratios.append(loss / baseline_loss)
        comparison = _format_ratios(time_ratios[-1], loss_ratios[-1])
        yield BenchmarkResult(table.name, context.baseline_commit, comparison, measurements)

    if context.baseline_commit is not None:
        comparison = _format_ratios(gmean(time_ratios), gmean(loss_ratios))
        yield BenchmarkResult("Geometric mean", context.baseline_commit, comparison)


def _format_ratios(time_ratio: float, loss_ratio: float) -> str:
    return f"{time_ratio:.3f} of the CPU time, {loss_ratio:.4f} of the loss"


def _measure_table_run(
    context: BenchmarkContext, checkout: Path, checkout_name: str, table: TableDataset
) -> tuple[float, float]:
    """Return the CPU seconds of the command of `checkout` on `table`, and its student's test NLL or RMSE."""
    run_name = f"{table.name}-{checkout_name}"
    overrides = [*_build_table_overrides(table), "threads=1", *context.user_overrides]
    run = measure_run(context, checkout, run_name, overrides)
    return run.cpu_seconds, _score_saved_model(context.scratch_directory / run_name, table)


def benchmark_user_trees(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Run `distill` on scikit-learn tree ensembles that are fitted on a subset of the adult dataset."""
    directory = context.data_directory / "tables/adult"
    train = pd.read_csv(directory / "train.csv").head(ADULT_ROW_COUNT)
    test = pd.read_csv(directory / "test.csv")
    x_train = train.drop(columns=ADULT_TARGET)
    y_train = train[ADULT_TARGET]
    x_test = test.drop(columns=ADULT_TARGET)
    y_test = test[ADULT_TARGET]

    for name, ensemble in _fit_tree_ensembles(x_train, y_train).items():
        run_distillation = partial(
            distill, ensemble, x_train, y_train, x_test=x_test, y_test=y_test
        )
        seconds, student = context.time_call(run_distillation)
        results = student.results.groupby("method").first()
        methods = ("end2_matched", "ensemble", "control")
        errors = ", ".join(f"{method} {results.at[method, 'error']:.2%}" for method in methods)
        agreement = results.at["end2_matched", "agreement"]
        yield BenchmarkResult(
            workload=f"The student of {name}",
            baseline="its teacher and its control",
            comparison=f"{agreement:.2%} agreement",
            measurements=f"{errors}; {seconds:.0f} s",
        )


def _score_student(context: BenchmarkContext, table: TableDataset) -> float:
    """Return the test NLL or RMSE on `table` of the student that a default run saves."""
    run = context.run_experiment(
        table.name,
        *_build_table_overrides(table),
        "data.validation_size=0",  # The student's weights do not depend on the folds, so they are skipped.
        "control=false",
    )
    return _score_saved_model(run.path, table)


def _build_table_overrides(table: TableDataset) -> list[str]:
    return [
        "data=table",
        f"data.path='{table.train_path}'",
        f"data.test='{table.test_path}'",
        f"data.target='{table.target}'",
        f"data.task={table.task}",
    ]


def _score_saved_model(run_directory: Path, table: TableDataset) -> float:
    """Return the NLL or RMSE of the model in `run_directory` on all test rows of `table`."""
    predictions = load(run_directory).predict(table.test_path)
    labels = pd.read_csv(table.test_path)[table.target]
    if table.task != "classification":
        return root_mean_squared_error(labels, predictions["prediction"])
    label_probabilities = [predictions.at[index, f"p_{label}"] for index, label in labels.items()]
    return -np.log(label_probabilities).mean()


def _score_boosting_baselines(table: TableDataset) -> dict[str, float]:
    """Return the test NLL or RMSE of CatBoost and LightGBM, which are given the categorical columns of `table`."""
    train = pd.read_csv(table.train_path)
    test = pd.read_csv(table.test_path)
    inputs = pd.concat([train, test]).drop(columns=table.target)
    categorical_columns = list(inputs.select_dtypes(exclude="number"))
    categorical_values = inputs[categorical_columns].astype(object).fillna("")
    inputs[categorical_columns] = categorical_values.astype(str).astype("category")
    x_train = inputs[: len(train)]
    x_test = inputs[len(train) :]
    y_test = test[table.target]

    scores = {}
    for name, model in _build_boosting_baselines(table.task, categorical_columns).items():
        model.fit(x_train, train[table.target])
        if table.task == "regression":
            scores[name] = root_mean_squared_error(y_test, model.predict(x_test))
        else:
            scores[name] = log_loss(y_test, model.predict_proba(x_test), labels=model.classes_)
    return scores


def _build_boosting_baselines(
    task: str, categorical_columns: list[str]
) -> dict[str, BaseEstimator]:
    """Return unfitted CatBoost and LightGBM models for `task`. Only CatBoost needs `categorical_columns`."""
    import catboost  # The other benchmarks do not require this package.

    if task == "regression":
        catboost_class = catboost.CatBoostRegressor
        lightgbm_class = lightgbm.LGBMRegressor
    else:
        catboost_class = catboost.CatBoostClassifier
        lightgbm_class = lightgbm.LGBMClassifier
    return {
        "CatBoost": catboost_class(
            cat_features=categorical_columns, verbose=0, allow_writing_files=False
        ),
        "LightGBM": lightgbm_class(verbose=-1),
    }


def _fit_tree_ensembles(
    x_train: pd.DataFrame, y_train: pd.Series
) -> dict[str, Pipeline | list[Pipeline]]:
    """Return a list of boosting pipelines and a random forest pipeline, fitted on `x_train` and `y_train`."""
    categorical_columns = list(x_train.select_dtypes(exclude="number"))

    def fit_pipeline(encoder: BaseEstimator, classifier: BaseEstimator) -> Pipeline:
        transformer = make_column_transformer(
            (encoder, categorical_columns), remainder="passthrough"
        )
        return make_pipeline(transformer, classifier).fit(x_train, y_train)

    boosting_pipelines = []
    for seed in range(PIPELINE_COUNT):
        ordinal_encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
        booster = HistGradientBoostingClassifier(random_state=seed)
        boosting_pipelines.append(fit_pipeline(ordinal_encoder, booster))
    forest_pipeline = fit_pipeline(
        OneHotEncoder(handle_unknown="ignore"), RandomForestClassifier(random_state=0)
    )
    return {"five boosting pipelines": boosting_pipelines, "a random forest": forest_pipeline}
