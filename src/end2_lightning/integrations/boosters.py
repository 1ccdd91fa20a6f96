"""Adapt the `Booster` of LightGBM or XGBoost to the interface of a scikit-learn estimator.

Both libraries are optional, so their classes are recognized by name.
"""

import json
from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from end2_lightning.utils.errors import UserError


class BoosterAdapter(ABC):
    """Wraps a booster, whose `predict` returns probabilities, class indices or targets, depending on its objective.

    Attributes:
        booster: The user's booster.
        classification_objectives: The objectives for which `_compute_outputs` returns class probabilities.
    """

    classification_objectives: tuple[str, ...]

    def __init__(self, booster: Any) -> None:
        self.booster = booster

    @property
    @abstractmethod
    def objective(self) -> str:
        """The canonical name of the training objective."""

    def predict_proba(self, x: object) -> np.ndarray:
        """Return the class probabilities [N, K] of the rows `x`, or for two classes those of the second [N]."""
        objective = self.objective
        if objective not in self.classification_objectives:
            raise UserError(
                f"A Booster with the objective {objective} predicts no probabilities. For numbers, pass "
                "task='regression'; otherwise pass an object whose predict_proba calls the Booster.",
                code="task_mismatch",
            )

        probabilities = self._compute_outputs(x)
        if objective == "multiclassova":  # one-vs-all probabilities do not sum to 1
            return probabilities / probabilities.sum(1, keepdims=True)
        return probabilities

    def predict(self, x: object) -> np.ndarray:
        """Return the regression predictions [N] for the rows `x`."""
        objective = self.objective
        if objective.startswith(("binary", "multi")):
            raise UserError(
                f"A Booster with the objective {objective} predicts classes. Remove the argument task.",
                code="task_mismatch",
            )
        return self._compute_outputs(x)

    @abstractmethod
    def _compute_outputs(self, x: object) -> np.ndarray:
        """Return probabilities [N, K], those of the second class [N], or regression predictions [N] for `x`."""


class LightGBMAdapter(BoosterAdapter):
    """The adapter of `lightgbm.Booster`."""

    classification_objectives = ("binary", "cross_entropy", "multiclass", "multiclassova")

    @property
    def objective(self) -> str:
        """The objective in the model's header, which has the canonical name even if training used an alias."""
        header = self.booster.dump_model(num_iteration=1)
        objective_with_options = header.get("objective", "custom")
        return objective_with_options.split()[0]

    def _compute_outputs(self, x: object) -> np.ndarray:
        # LightGBM reads columns by position.
        features = _align_columns(x, self.booster.feature_name())
        return self.booster.predict(features)


class XGBoostAdapter(BoosterAdapter):
    """The adapter of `xgboost.Booster`."""

    classification_objectives = (
        "binary:logistic",
        "binary:logitraw",
        "reg:logistic",
        "multi:softprob",
        "multi:softmax",
    )

    @property
    def objective(self) -> str:
        """The objective in the booster's configuration."""
        return self._get_component_name("objective")

    def _compute_outputs(self, x: object) -> np.ndarray:
        from xgboost import DMatrix

        feature_names = self.booster.feature_names
        if feature_names:
            x = _align_columns(x, feature_names)
        matrix = DMatrix(x, enable_categorical=True)
        predict = partial(
            self.booster.predict,
            matrix,
            validate_features=bool(matrix.feature_names and feature_names),
            iteration_range=self._get_iteration_range(),
        )

        objective = self.objective
        if objective not in self.classification_objectives:
            return predict()

        # Some objectives predict class indices or logits, but all have the logits as their margin.
        logits = predict(output_margin=True).astype(float)
        if objective.startswith("multi"):
            return special.softmax(logits, 1)
        return special.expit(logits)

    def _get_iteration_range(self) -> tuple[int, int]:
        """Return the `iteration_range` that XGBoost's estimators use: up to the best iteration, or (0, 0) for all."""
        best_iteration = self.booster.attr("best_iteration")
        booster_type = self._get_component_name("gradient_booster")
        # A linear booster stores no earlier iterations.
        if best_iteration is None or booster_type == "gblinear":
            return (0, 0)
        return (0, int(best_iteration) + 1)

    def _get_component_name(self, component: str) -> str:
        config = json.loads(self.booster.save_config())
        return config["learner"][component]["name"]


def adapt_booster(member: object) -> object:
    """Return `member` in an adapter if it is a LightGBM or XGBoost booster, and otherwise unchanged."""
    member_class = type(member)
    if member_class.__name__ != "Booster":
        return member

    package_name, _, _ = member_class.__module__.partition(".")
    if package_name == "lightgbm":
        return LightGBMAdapter(member)
    if package_name == "xgboost":
        return XGBoostAdapter(member)
    return member


def unwrap_cv_booster(ensemble: Any) -> object:
    """Return the boosters of `ensemble` if it is a `lightgbm.CVBooster`, and otherwise `ensemble` itself.

    `hasattr` is true for any attribute of a `CVBooster`, so it must be unwrapped before any duck typing.
    """
    if type(ensemble).__name__ == "CVBooster":
        return ensemble.boosters
    return ensemble


def _align_columns(x: object, feature_names: list[str]) -> object:
    """Return the columns `feature_names` of `x`, in that order, if `x` is a DataFrame that has them all."""
    if not isinstance(x, pd.DataFrame):
        return x

    # LightGBM stores the spaces in feature names as underscores.
    columns_by_name = {str(column).replace(" ", "_"): column for column in x.columns}
    columns = [columns_by_name.get(name.replace(" ", "_")) for name in feature_names]
    if not columns or None in columns:
        return x
    return x[columns]
