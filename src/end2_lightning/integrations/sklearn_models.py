"""Decompose a fitted scikit-learn ensemble into members whose unweighted mean is its prediction.

Estimators are recognized by their attributes, so that compatible classes of other libraries work too.
"""

from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import partial
from math import lcm
from typing import Any

import numpy as np

from end2_lightning.data.member_adapters import create_unsupported_ensemble_error
from end2_lightning.utils.errors import UserError

#: Voting weights are represented by repeating members, up to this many in total.
MAX_REPEATED_MEMBER_COUNT = 100


class FeatureSubsetMember:
    """A member of a bagging ensemble, which was fitted on a subset of the features.

    Args:
        member: The fitted estimator.
        feature_indices: The columns that it was fitted on.
    """

    def __init__(self, member: Any, feature_indices: np.ndarray) -> None:
        self.member = member
        self.feature_indices = feature_indices
        self.classes_ = getattr(member, "classes_", [])

    def predict(self, x: Any) -> np.ndarray:
        """Return the member's predictions [N] for `x` [N, F], which has all features."""
        return self.member.predict(self._select_features(x))

    def predict_proba(self, x: Any) -> np.ndarray:
        """Return the member's class probabilities [N, K] for `x` [N, F], which has all features."""
        return self.member.predict_proba(self._select_features(x))

    def _select_features(self, x: Any) -> Any:
        is_sparse = hasattr(x, "tocsr")
        if not is_sparse:
            x = np.asarray(x)
        return x[:, self.feature_indices]


def extract_members(ensemble: Any) -> tuple[list[Any], Callable[[Any], Any] | None]:
    """Return the members of an ensemble.

    Args:
        ensemble: An iterable of models, or a fitted ensemble estimator, optionally in a pipeline or a parameter search.

    Returns:
        The members and, for a pipeline with transformers, the function that converts its inputs to the members' inputs.

    Raises:
        UserError: If `ensemble` is a single model, or its prediction is not a mean of its members' predictions.
    """
    ensemble, transformers = _unwrap_estimator(ensemble)
    members = getattr(ensemble, "estimators_", ensemble)
    if not isinstance(members, Iterable):
        raise UserError(
            f"members is a single {type(ensemble).__name__}. Pass a list of models that were fitted with different "
            "seeds or on different samples, a fitted forest or bagging ensemble or, for one module that returns all "
            "members, split_members(module, member_count=M).",
            code="unsupported_member",
        )

    if isinstance(members, np.ndarray):
        is_boosting = members.ndim > 1  # gradient boosting stores a matrix of trees
        if is_boosting:
            raise create_unsupported_ensemble_error(ensemble)
    elif hasattr(ensemble, "final_estimator_"):  # stacking
        raise create_unsupported_ensemble_error(ensemble)

    if hasattr(ensemble, "estimators_features_"):
        members = map(FeatureSubsetMember, members, ensemble.estimators_features_)
    members = _repeat_by_weight(ensemble, list(members))

    if not transformers:
        return members, None
    return members, partial(_apply_transformers, transformers)


def _unwrap_estimator(estimator: Any) -> tuple[Any, list[Any]]:
    """Return the final estimator inside nested pipelines and parameter searches, and the transformers before it."""
    transformers = []
    while True:
        if hasattr(estimator, "best_estimator_"):
            estimator = estimator.best_estimator_
        elif hasattr(estimator, "steps"):
            steps = [step for _, step in estimator.steps]
            transformers.extend([step for step in steps[:-1] if hasattr(step, "transform")])
            estimator = steps[-1]
        else:
            return estimator, transformers


def _apply_transformers(transformers: list[Any], x: object) -> object:
    for transformer in transformers:
        x = transformer.transform(x)
    return x


def _repeat_by_weight(ensemble: object, members: list[Any]) -> list[Any]:
    """Repeat the `members` in proportion to `ensemble.weights`, so that their unweighted mean is the weighted one."""
    weights = getattr(ensemble, "weights", None)
    if weights is None or len(weights) != len(members):
        return members

    ratios = []
    for weight in weights:
        ratio = Fraction(weight / max(weights))
        ratios.append(ratio.limit_denominator(MAX_REPEATED_MEMBER_COUNT))
    common_denominator = lcm(*[ratio.denominator for ratio in ratios])
    repeat_counts = [int(ratio * common_denominator) for ratio in ratios]
    if sum(repeat_counts) > MAX_REPEATED_MEMBER_COUNT:
        raise create_unsupported_ensemble_error(ensemble)

    repeated_members = []
    for member, repeat_count in zip(members, repeat_counts, strict=True):
        repeated_members.extend([member] * repeat_count)
    return repeated_members
