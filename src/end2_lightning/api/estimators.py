"""scikit-learn estimators, which train a teacher and its student through the same pipeline as the commands."""

import copy
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy.special import logit
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from end2_lightning.api.distillation import check_output_directory, train_in_memory
from end2_lightning.api.inputs import build_estimator_dataset
from end2_lightning.api.modalities import ESTIMATOR_DATA_CHOICES
from end2_lightning.api.multi_output_targets import convert_multi_output_targets
from end2_lightning.config import ExperimentConfig
from end2_lightning.data.dataset import Dataset
from end2_lightning.deployment.verdict import SHIP
from end2_lightning.experiment.preparation import reserve_validation_rows
from end2_lightning.hydra_app.compose import compose_config
from end2_lightning.hydra_app.validation import parse_miss_costs
from end2_lightning.ingestion.label_reader import create_label_reader
from end2_lightning.ingestion.modality_inference import is_text_sequence, prepare_in_memory_inputs
from end2_lightning.tabular.table import convert_to_pandas
from end2_lightning.tasks.base import get_task_class
from end2_lightning.tasks.label_format import apply_label_format
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.process_state import configure_torch, preserve_environment
from end2_lightning.utils.text_normalization import normalize_name

MIN_TRAINING_ROW_COUNT = 4
#: The config key that each constructor parameter sets.
CONFIG_KEY_BY_PARAMETER = {
    "max_error": "decision.max_error",
    "confidence": "decision.confidence",
    "tolerance": "decision.tolerance",
    "coverage": "calibration.coverage",
}
#: The config keys that `random_state` sets.
SEED_KEYS = ("seed", "data.seed", "ensemble.seed")
#: The exclusive upper bound of a seed that is drawn from `random_state`.
SEED_UPPER_BOUND = 2**31

RandomState = int | np.random.RandomState | None


class EnD2Estimator(BaseEstimator):
    """The base class of `EnD2Classifier` and `EnD2Regressor`.

    Args:
        max_error: Adds the column `accept` to `answer`. At most this fraction of the accepted rows is wrong.
        confidence: The confidence level of that guarantee.
        coverage: Adds prediction sets or intervals to `answer`. They contain this fraction of the labels.
        overrides: Further config overrides, as `KEY=VALUE` strings.
        random_state: The seed of the splits, the members and the student. The command line's default is 0.
        output: A directory for the run and its report. Without one, no file is left on disk.
        verbose: Whether to print how the data was read, and the verdict. Findings are always `EnD2Warning`s.

    Attributes:
        verdict_: Whether to ship the model. Print it, or read its `decision` and its `findings`.
        results_: The run's results.csv, as a DataFrame.
        model_: The student, as `load` would return it.
    """

    task: ClassVar[str]
    multi_output_task: ClassVar[str]
    overrides: Sequence[str]
    random_state: RandomState
    output: str | os.PathLike[str] | None
    verbose: bool

    # With metadata routing on, the groups that a cross-validation gets also constrain the folds inside `fit`.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Train an ensemble and distill it. If this raises, the estimator keeps its previous fitted state.

        Args:
            X: A DataFrame, an array [N, F] or a list of N texts.
            y: The labels or targets, [N] or [N, L]. Multilabel data may also have a list or a set for each row.
            groups: The group [N] of each row, such as its customer. A group is never split across folds.
            sample_weight: The weight [N] of each row.

        Returns:
            This estimator.
        """
        candidate = copy.copy(self)
        # `validate_data` does not reset these attributes for texts.
        for name in ("n_features_in_", "feature_names_in_"):
            candidate.__dict__.pop(name, None)
        candidate._fit_in_place(X, y, groups, sample_weight)
        self.__dict__ = candidate.__dict__
        return self

    def _fit_in_place(self, X: Any, y: Any, groups: Any, sample_weight: Any) -> None:
        """Fit `self`, which an error may leave partly fitted. The arguments are those of `fit`."""
        x = self._validate_inputs(X, reset=True)
        target_name = self._choose_target_name(y)
        column_names = []
        if isinstance(y, pd.DataFrame):
            column_names = [str(name) for name in y.columns]

        targets = convert_multi_output_targets(y)
        is_multi_output = targets is not None
        if targets is None:
            targets = column_or_1d(y, warn=True)
        weights = None if sample_weight is None else column_or_1d(sample_weight)
        check_consistent_length(x, targets, groups, weights)
        if weights is not None and not weights.any():
            raise ValueError(
                "sample_weight has only weights of zero; expected at least one above 0."
            )
        self._task = self.multi_output_task if is_multi_output else self.task
        check_output_directory(self.output)

        message_context = nullcontext() if self.verbose else console.suppress_messages()
        with preserve_environment(), configure_torch(), message_context:
            input_kind, inputs = prepare_in_memory_inputs({"x": x})
            config = self._compose_config(ESTIMATOR_DATA_CHOICES[input_kind.modality], column_names)
            classes: list[Any] = []
            if is_multi_output:
                labels = self._read_multi_output_labels(targets, column_names, config)
                labels.name = target_name
                if column_names and set(column_names).isdisjoint(getattr(x, "columns", [])):
                    labels.name = tuple(column_names)
            else:
                targets, classes = self._validate_targets(targets)
                labels = pd.Series(targets.tolist(), name=target_name)

            def load_data() -> list[Dataset]:
                dataset = build_estimator_dataset(
                    input_kind, inputs["x"], labels, classes, groups, weights, config.data
                )
                return [dataset]

            self.model_, self.verdict_ = train_in_memory(config, load_data, self.output)

        self.results_ = self.model_.results
        if is_multi_output:
            self._set_output_names(self.model_.signature.classes)
        if self.verdict_.decision != SHIP and not self.verbose:
            diagnostics.emit_warning(
                "verdict", self.verdict_.headline, "Print verdict_ for the details."
            )

    def _validate_inputs(self, X: Any, reset: bool) -> Any:
        """Return `X` as a float array, unless it has texts or named columns, which the pipeline's readers validate.

        With `reset`, as in `fit`, the form and the feature names of `X` are recorded.
        """
        x = convert_to_pandas(X)
        if reset:
            has_named_columns = isinstance(x, pd.DataFrame) and all(
                isinstance(name, str) for name in x.columns
            )
            self._reads_arrays = not (has_named_columns or is_text_sequence(x))
        if self._reads_arrays:
            min_row_count = MIN_TRAINING_ROW_COUNT if reset else 1
            return validate_data(
                self,
                x,
                reset=reset,
                dtype=[np.float64, np.float32],
                ensure_min_samples=min_row_count,
            )
        if reset:
            validate_data(self, x, skip_check_array=True)
        return x

    def _choose_target_name(self, y: Any) -> str:
        """Return the name of the Series `y`, or else "target", with a suffix if a feature has the same name."""
        name = "target"
        if not isinstance(y, pd.DataFrame) and isinstance(getattr(y, "name", None), str):
            name = y.name
        feature_names = {
            normalize_name(feature) for feature in getattr(self, "feature_names_in_", [])
        }
        while normalize_name(name) in feature_names:
            name += " (y)"
        return name

    def _validate_targets(self, y: np.ndarray) -> tuple[np.ndarray, list[Any]]:
        """Validate the single-output targets `y` [N], and return them with their classes."""
        raise NotImplementedError

    def _read_multi_output_labels(
        self, y: np.ndarray, column_names: list[str], config: ExperimentConfig
    ) -> pd.Series:
        """Convert `y`, a result of `convert_multi_output_targets`, to the task's label format."""
        task = get_task_class(self._task)()
        task = apply_label_format(task, config.data.label_separator, config.data.blank_label)
        return create_label_reader(task).read_array(y, len(y), "y", column_names)

    def _set_output_names(self, names: list[Any]) -> None:
        """Store the `names` of the L labels or targets of a multi-output model."""
        self._output_names = names

    def _compose_config(self, data_choice: str, target_names: list[str]) -> ExperimentConfig:
        """Return the config for this estimator's parameters, with `data=<data_choice>`."""
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(SEED_UPPER_BOUND)
        overrides = [f"data={data_choice}", f"data.task={self._task}", "data.plain_classes=false"]
        overrides += [f"{key}={seed}" for key in SEED_KEYS]
        for parameter_name, key in CONFIG_KEY_BY_PARAMETER.items():
            value = getattr(self, parameter_name, None)
            if value is not None:
                builtin_value = _convert_to_builtin(value, parameter_name, target_names)
                overrides.append(f"{key}={builtin_value}")

        if isinstance(self.overrides, str):
            overrides.append(self.overrides)
        else:
            overrides.extend(self.overrides)
        return reserve_validation_rows(compose_config(overrides))

    def _is_multi_output(self) -> bool:
        return getattr(self, "_task", None) == self.multi_output_task

    def answer(self, X: Any) -> pd.DataFrame:
        """Return the columns of `end2 predict` for `X`: the prediction, its uncertainties, `is_ood` and `accept`."""
        check_is_fitted(self, "model_")
        predictions = self.model_.predict(self._validate_inputs(X, reset=False))
        if isinstance(X, pd.DataFrame):
            return predictions.set_axis(X.index)
        return predictions

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the student's bundle, which `load` and the commands open, into the directory `folder`."""
        check_is_fitted(self, "model_")
        self.model_.save(folder)

    def export(self, path: str | os.PathLike[str], **options: Any) -> Any:
        """Write the student to the .onnx or .pt2 file `path`. The `options` are those of `Predictor.export`."""
        check_is_fitted(self, "model_")
        return self.model_.export(path, **options)


class EnD2Classifier(ClassifierMixin, EnD2Estimator):
    """Trains an ensemble of classifiers, and keeps its distilled student.

    `EnD2Estimator` describes the other arguments.

    Args:
        miss_cost: The cost of missing each class, as in `{"fraud": 10}`. `predict` then minimizes the expected cost.
    """

    task = "classification"
    multi_output_task = "multilabel"

    def __init__(
        self,
        *,
        max_error: float | None = None,
        confidence: float = 0.95,
        miss_cost: Mapping[Any, float] | None = None,
        coverage: float | None = None,
        overrides: Sequence[str] = (),
        random_state: RandomState = 0,
        output: str | os.PathLike[str] | None = None,
        verbose: bool = False,
    ) -> None:
        self.max_error = max_error
        self.confidence = confidence
        self.miss_cost = miss_cost
        self.coverage = coverage
        self.overrides = overrides
        self.random_state = random_state
        self.output = output
        self.verbose = verbose

    def _validate_targets(self, y: np.ndarray) -> tuple[np.ndarray, list[Any]]:
        is_missing = pd.isna(y)
        if is_missing.any():
            raise ValueError(f"y has NaN or None in row {is_missing.argmax()}. Remove that row.")
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(self.classes_) < 2:
            raise ValueError("y has only one class; expected at least two.")
        return y, self.classes_.tolist()

    def _compose_config(self, data_choice: str, target_names: list[str]) -> ExperimentConfig:
        config = super()._compose_config(data_choice, target_names)
        user_costs = dict(self.miss_cost) if self.miss_cost else {}
        miss_costs = config.decision.miss_cost | parse_miss_costs(user_costs)
        return replace(config, decision=replace(config.decision, miss_cost=miss_costs))

    def _set_output_names(self, names: list[Any]) -> None:
        self.classes_ = np.array(names)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities [N, K] for `X`, in the order of `classes_`."""
        predictions = self.answer(X)
        column_names = [f"p_{label}" for label in self.classes_.tolist()]
        return predictions[column_names].to_numpy()

    # scikit-learn treats any two `classes_` as a binary problem, and keeps one column of `predict_proba`. Its ranking
    # scorers prefer this method, whose columns it keeps.
    @available_if(EnD2Estimator._is_multi_output)
    def decision_function(self, X: Any) -> np.ndarray:
        """Return the log-odds [N, L] for `X`, in the order of `classes_`. Only a multilabel model has this method."""
        limits = np.finfo(np.float64)
        probabilities = self.predict_proba(X).astype(np.float64)
        return logit(probabilities.clip(limits.tiny, 1 - limits.epsneg))

    def predict(self, X: Any) -> np.ndarray:
        """Return the classes [N] for `X` or, for multilabel data, indicators [N, L] in the order of `classes_`."""
        check_is_fitted(self, "model_")
        if not self._is_multi_output():
            labels = self.answer(X)["prediction"].to_numpy()
            return labels.astype(self.classes_.dtype)

        x = self._validate_inputs(X, reset=False)
        indicator_chunks = []
        for chunk in self.model_.reader.iterate_chunks(x):
            outputs = self.model_.compute_outputs(chunk.inputs)
            indicator_chunks.append(outputs["prediction"])
        return np.concatenate(indicator_chunks)


class EnD2Regressor(RegressorMixin, EnD2Estimator):
    """Trains an ensemble of regressors, and keeps its distilled student.

    `EnD2Estimator` describes the other arguments.

    Args:
        tolerance: The largest absolute error of a correct prediction, for all targets or for each.
            `max_error` needs it.
    """

    task = "regression"
    multi_output_task = "multi_regression"

    def __init__(
        self,
        *,
        max_error: float | None = None,
        confidence: float = 0.95,
        tolerance: float | Sequence[float] | Mapping[str, float] | None = None,
        coverage: float | None = None,
        overrides: Sequence[str] = (),
        random_state: RandomState = 0,
        output: str | os.PathLike[str] | None = None,
        verbose: bool = False,
    ) -> None:
        self.max_error = max_error
        self.confidence = confidence
        self.tolerance = tolerance
        self.coverage = coverage
        self.overrides = overrides
        self.random_state = random_state
        self.output = output
        self.verbose = verbose

    def _validate_targets(self, y: np.ndarray) -> tuple[np.ndarray, list[Any]]:
        targets = y.astype(float)
        is_finite = np.isfinite(targets)
        if not is_finite.all():
            raise ValueError(f"y has NaN or infinity in row {is_finite.argmin()}. Remove that row.")
        return targets, []

    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted means for `X`: [N], or [N, L] for L targets."""
        predictions = self.answer(X)
        if not self._is_multi_output():
            return predictions["prediction"].to_numpy()
        column_names = [f"prediction_{name}" for name in self._output_names]
        return predictions[column_names].to_numpy()


def _convert_to_builtin(value: object, parameter_name: str, target_names: list[str]) -> object:
    """Convert a parameter's `value` to a Python number or list. Named values follow the order of `target_names`."""
    if isinstance(value, Mapping | pd.Series):
        values_by_name = {str(name): item for name, item in value.items()}
        if sorted(values_by_name) != sorted(target_names):
            raise UserError(
                f"{parameter_name} has the keys {list(values_by_name)}, and y has the columns {target_names}. "
                "Use the same names, or pass a list in the order of the targets.",
                code="invalid_value",
            )
        value = [values_by_name[name] for name in target_names]
    return np.asarray(value).tolist()
