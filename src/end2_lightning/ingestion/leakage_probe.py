"""Measure how much a split leaks, with a small forest that memorizes rows as the real models do.

Each measurement predicts the same rows twice: under the current split, and under a stricter one that holds out entities
or time periods. A significantly higher loss under the stricter split means that the current one leaks.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from end2_lightning.data.splitting import SplitConstraints, Splitter
from end2_lightning.ingestion.candidate_columns import EntityCandidate, EntitySignal

#: The loss ratio above which a candidate leaks. An informative integer feature can reach 1.5 without leaking.
MIN_LOSS_RATIOS = {
    EntitySignal.DROPPED: 1.1,
    EntitySignal.NAMED: 1.25,
    EntitySignal.IDENTIFIER: 1.1,
    EntitySignal.CATEGORY: 1.4,
    EntitySignal.INTEGER: 1.7,
    EntitySignal.SIMILARITY: 1.25,
}
#: The loss ratio above which the rows drift. Below `CONCLUSIVE_DRIFT_RATIO` it must be replicated with another seed.
MIN_DRIFT_RATIO = 1.15
CONCLUSIVE_DRIFT_RATIO = 1.3
#: The earliest and the latest period each have this fraction of the rows.
PERIOD_FRACTION = 0.35
#: A difference in loss is significant above this many standard errors.
MIN_STANDARD_ERRORS = 3
#: A difference in loss below this fraction of the targets' variance is ignored.
MIN_LOSS_FRACTION = 0.01
#: The lower bound of a nearest-neighbor loss that is used as a divisor.
MIN_NEIGHBOR_LOSS = 1e-12
#: A forest is fitted to at most this many rows.
MAX_ROW_COUNT = 4000
MAX_PERIOD_ROW_COUNT = MAX_ROW_COUNT // 2
FOLD_COUNT = 3
TREE_COUNT = 24
#: The nearest-neighbor statistics use this many queries, among at most `MAX_NEIGHBOR_ROW_COUNT` rows.
QUERY_COUNT = 400
MAX_NEIGHBOR_ROW_COUNT = 20_000


@dataclass(frozen=True)
class LeakageProbe:
    """Compares the current split of n labeled rows with stricter splits.

    Attributes:
        row_indices: The m of the n rows that the probe uses, so that exact duplicates count once.
        features: The percentile ranks [m, C] of their inputs.
        targets: The targets [m, T] that the forest predicts.
        group_ids: The groups [n] that the current split keeps together.
    """

    row_indices: np.ndarray
    features: pd.DataFrame
    targets: np.ndarray
    group_ids: np.ndarray

    def with_groups(self, group_ids: np.ndarray, column: str | None) -> LeakageProbe:
        """Return the probe of the split by `group_ids` [n], without the feature `column`."""
        return replace(self, features=self._get_features_without(column), group_ids=group_ids)

    def measure_drift(self, timestamps: np.ndarray) -> float | None:
        """Return the factor by which training on another period of `timestamps` [n] raises the loss.

        Returns:
            The loss ratio, or None if it is not significantly above `MIN_DRIFT_RATIO` or no temporal split exists.
        """
        splitter = _create_splitter(self.group_ids, timestamps)
        if not splitter.split_periods(FOLD_COUNT, 0):
            return None

        timestamps = timestamps[self.row_indices]
        ratio = self._measure_gradual_drift(timestamps, seed=0)
        # The standard error omits the variance from sampling the training rows, so a low ratio must be replicated.
        if ratio is not None and ratio < CONCLUSIVE_DRIFT_RATIO:
            ratio = self._measure_gradual_drift(timestamps, seed=1)
        if ratio is not None:
            return ratio
        return self._measure_recent_drift(timestamps)

    def measure_leakage(
        self,
        candidate: EntityCandidate,
        strict_group_ids: np.ndarray,
        includes_candidate_column: bool,
    ) -> float | None:
        """Return the factor by which holding out a candidate's entities raises the cross-validated loss.

        Args:
            candidate: The entities. The stricter split never uses their column as a feature.
            strict_group_ids: The groups [n] of the stricter split.
            includes_candidate_column: Whether the current split uses that column, so that what the forest learns from
                it counts as leakage. For an ordinary feature it must not count.

        Returns:
            The loss ratio, or None if it is not significantly above `MIN_LOSS_RATIOS[candidate.signal]`.
        """
        strict_group_ids = strict_group_ids[self.row_indices]
        current_group_ids = self.group_ids[self.row_indices]

        splitter = _create_splitter(strict_group_ids)
        _, shuffled_indices = splitter.split_randomly(MAX_ROW_COUNT, 0, "probe")
        sample_indices = shuffled_indices.sort().values.numpy()
        for group_ids in (strict_group_ids, current_group_ids):
            if len(np.unique(group_ids[sample_indices])) < FOLD_COUNT:
                return None

        strict_features = self._get_features_without(candidate.column)
        current_features = strict_features
        if includes_candidate_column:
            current_features = self.features

        strict_losses = self._cross_validate(strict_features, sample_indices, strict_group_ids)
        current_losses = self._cross_validate(current_features, sample_indices, current_group_ids)
        min_ratio = MIN_LOSS_RATIOS[candidate.signal]
        return self._compare_losses(strict_losses, current_losses, min_ratio)

    def measure_neighbor_ratio(self, candidate: EntityCandidate) -> float:
        """Return the factor by which the 1-NN loss rises if the neighbor must be of another entity of `candidate`.

        This is a cheap approximation of `measure_leakage` that fits no forest.
        """
        distances, is_same_entity = self._compare_neighbors(candidate)
        sample_indices, _ = self._neighbor_distances
        targets = torch.from_numpy(self.targets)[sample_indices]

        strict_distances = distances.masked_fill(is_same_entity, torch.inf)
        strict_loss = _compute_nearest_neighbor_loss(strict_distances, targets)
        current_loss = _compute_nearest_neighbor_loss(distances, targets)
        return float(strict_loss / current_loss.clamp(min=MIN_NEIGHBOR_LOSS))

    def measure_information(self, candidate: EntityCandidate) -> float:
        """Return the information, in nats, that a row's nearest neighbor has about its entity in `candidate`.

        This is -p · log(q), where p is the fraction of nearest neighbors, and q that of all pairs, with the same
        entity. A feature that depends on the entities scores lower than they do, because it is coarser or noisier.
        """
        distances, is_same_entity = self._compare_neighbors(candidate)
        nearest_indices = distances.argmin(1, keepdim=True)
        neighbor_agreement = is_same_entity.gather(1, nearest_indices).double().mean()
        chance_agreement = is_same_entity.double().mean()
        return float(-neighbor_agreement * chance_agreement.log())

    def _measure_gradual_drift(self, timestamps: np.ndarray, seed: int) -> float | None:
        """Predict the earliest and the latest period of `timestamps` [m] from itself, and from the other period."""
        periods = self._find_extreme_periods(timestamps)
        if periods is None:
            return None

        generator = np.random.default_rng(seed)
        group_ids = self.group_ids[self.row_indices]
        half_by_group = generator.integers(2, size=group_ids.max() + 1)
        is_second_half = half_by_group[group_ids] == 1

        strict_losses = []
        current_losses = []
        for is_training in (is_second_half, ~is_second_half):
            early_train, late_train = _shuffle_periods(periods, is_training, generator)
            early_test, late_test = _shuffle_periods(periods, ~is_training, generator)
            train_size = min(len(early_train), len(late_train), MAX_PERIOD_ROW_COUNT)
            if min(train_size, len(early_test), len(late_test)) < 2:
                return None

            test_sets = [early_test[:MAX_PERIOD_ROW_COUNT], late_test[:MAX_PERIOD_ROW_COUNT]]
            early_on_early, early_on_late = self._compute_centered_losses(
                early_train[:train_size], test_sets
            )
            late_on_early, late_on_late = self._compute_centered_losses(
                late_train[:train_size], test_sets
            )
            strict_losses += [late_on_early, early_on_late]
            current_losses += [early_on_early, late_on_late]

        return self._compare_losses(
            np.concatenate(strict_losses),
            np.concatenate(current_losses),
            MIN_DRIFT_RATIO,
        )

    def _find_extreme_periods(self, timestamps: np.ndarray) -> list[np.ndarray] | None:
        """Return the row indices of the earliest and the latest period of `timestamps` [m], or None if they overlap."""
        early_end, late_start = np.quantile(timestamps, [PERIOD_FRACTION, 1 - PERIOD_FRACTION])
        if early_end == late_start:
            return None

        # Equal rows with one timestamp, such as placeholders, would make their period look easier.
        rows = pd.DataFrame(np.column_stack([self.features, self.targets, timestamps]))
        is_first = ~rows.duplicated().to_numpy()
        early_indices = np.flatnonzero(is_first & (timestamps <= early_end))
        late_indices = np.flatnonzero(is_first & (timestamps >= late_start))
        return [early_indices, late_indices]

    def _measure_recent_drift(self, timestamps: np.ndarray) -> float | None:
        """Predict the latest rows by `timestamps` [m] from earlier rows, and from as many rows of any time."""
        group_ids = self.group_ids[self.row_indices]
        splitter = _create_splitter(group_ids, timestamps)
        generator = np.random.default_rng(0)

        strict_losses = []
        current_losses = []
        for earlier_indices, latest_indices in splitter.split_periods(FOLD_COUNT, 0):
            test_size = min(len(latest_indices) // 2 + 1, MAX_ROW_COUNT)
            test_indices = generator.permutation(latest_indices.numpy())[:test_size]
            is_in_test_group = np.isin(group_ids, group_ids[test_indices])
            other_indices = np.flatnonzero(~is_in_test_group)

            train_size = min(len(earlier_indices), MAX_ROW_COUNT)
            strict_train = generator.permutation(earlier_indices.numpy())[:train_size]
            current_train = generator.permutation(other_indices)[:train_size]
            strict_losses.append(self._compute_losses(self.features, strict_train, test_indices))
            current_losses.append(self._compute_losses(self.features, current_train, test_indices))

        if not strict_losses:
            return None
        return self._compare_losses(
            np.concatenate(strict_losses),
            np.concatenate(current_losses),
            MIN_DRIFT_RATIO,
        )

    def _get_features_without(self, column: str | None) -> pd.DataFrame:
        return self.features.drop(columns=[column], errors="ignore")

    def _compute_losses(
        self,
        features: pd.DataFrame,
        train_indices: np.ndarray,
        test_indices: np.ndarray,
    ) -> np.ndarray:
        """Return the squared error at each of `test_indices`, of a forest fitted at `train_indices`."""
        residuals = self._compute_residuals(features, train_indices, test_indices)
        return np.square(residuals).sum(1)

    def _compute_centered_losses(
        self, train_indices: np.ndarray, test_sets: list[np.ndarray]
    ) -> list[np.ndarray]:
        """Return the squared errors on each of `test_sets` without its bias, which any informative feature causes."""
        all_test_indices = np.concatenate(test_sets)
        all_residuals = self._compute_residuals(self.features, train_indices, all_test_indices)
        boundaries = np.cumsum([len(test_indices) for test_indices in test_sets[:-1]])

        losses = []
        for residuals in np.split(all_residuals, boundaries):
            centered_residuals = residuals - residuals.mean(0)
            losses.append(np.square(centered_residuals).sum(1))
        return losses

    def _compute_residuals(
        self,
        features: pd.DataFrame,
        train_indices: np.ndarray,
        test_indices: np.ndarray,
    ) -> np.ndarray:
        """Return the residuals [len(test_indices), T] of a forest fitted to `features` at `train_indices`."""
        # scikit-learn is slow to import, and benchmark datasets do not need it.
        from sklearn.ensemble import ExtraTreesRegressor

        if len(features.columns) == 0:  # a constant input makes the forest predict the mean
            features = pd.DataFrame(np.zeros((len(features), 1)))
        inputs = features.to_numpy()

        train_targets = self.targets[train_indices]
        if train_targets.shape[1] == 1:  # scikit-learn warns about a column vector
            train_targets = train_targets.squeeze(1)

        forest = ExtraTreesRegressor(
            TREE_COUNT, max_features=0.5, min_samples_leaf=2, random_state=0
        )
        forest.fit(inputs[train_indices], train_targets)
        predictions = forest.predict(inputs[test_indices])
        predictions = predictions.reshape(len(test_indices), -1)
        return predictions - self.targets[test_indices]

    def _cross_validate(
        self, features: pd.DataFrame, sample_indices: np.ndarray, group_ids: np.ndarray
    ) -> np.ndarray:
        """Return the out-of-fold squared error at each of `sample_indices`, with folds by `group_ids` [m]."""
        splitter = _create_splitter(group_ids[sample_indices])
        losses = np.zeros(len(sample_indices))
        for train_positions, test_positions in splitter.split_folds(FOLD_COUNT, 0, None):
            train_indices = sample_indices[train_positions.numpy()]
            test_indices = sample_indices[test_positions.numpy()]
            losses[test_positions.numpy()] = self._compute_losses(
                features, train_indices, test_indices
            )
        return losses

    def _compare_losses(
        self, strict_losses: np.ndarray, current_losses: np.ndarray, min_ratio: float
    ) -> float | None:
        """Return the ratio of the mean paired losses, or None unless it is significant and above `min_ratio`."""
        differences = strict_losses - current_losses
        min_loss = MIN_LOSS_FRACTION * self.targets.var(0).sum()
        noise_margin = MIN_STANDARD_ERRORS * differences.std() / np.sqrt(len(differences))
        is_significant = differences.mean() > max(noise_margin, min_loss)

        strict_mean = strict_losses.mean()
        current_mean = current_losses.mean()
        if is_significant and strict_mean > min_ratio * current_mean:
            return float(strict_mean / max(current_mean, min_loss))
        return None

    @cached_property
    def _neighbor_distances(self) -> tuple[Tensor, Tensor]:
        """The indices [S] of a sample of the rows, and the squared distances [Q, S] from its first Q rows.

        The distance within a group of the current split is infinite.
        """
        order = np.random.default_rng(0).permutation(len(self.features))
        sample_indices = torch.from_numpy(order[:MAX_NEIGHBOR_ROW_COUNT])
        points = torch.tensor(self.features.to_numpy(np.float32))[sample_indices]
        distances = torch.cdist(points[:QUERY_COUNT], points).square()

        group_ids = torch.from_numpy(self.group_ids[self.row_indices])[sample_indices]
        is_same_group = group_ids[:QUERY_COUNT, None] == group_ids
        return sample_indices, distances.masked_fill(is_same_group, torch.inf)

    def _compare_neighbors(self, candidate: EntityCandidate) -> tuple[Tensor, Tensor]:
        """Return the squared distances [Q, S] without the column of `candidate`, and a same-entity mask [Q, S]."""
        sample_indices, distances = self._neighbor_distances
        query_count = len(distances)
        if candidate.column in self.features:
            column = self.features[candidate.column].to_numpy()
            values = torch.tensor(column)[sample_indices]
            column_differences = values[:query_count, None] - values
            distances = distances - column_differences.square()

        entity_ids = torch.from_numpy(candidate.entity_ids[self.row_indices])[sample_indices]
        is_same_entity = entity_ids[:query_count, None] == entity_ids
        return distances, is_same_entity


def _create_splitter(group_ids: np.ndarray, timestamps: np.ndarray | None = None) -> Splitter:
    """Return a splitter that keeps each of `group_ids` together and, with `timestamps`, holds out the latest rows."""
    timestamp_tensor = None
    if timestamps is not None:
        timestamp_tensor = torch.from_numpy(timestamps)
    constraints = SplitConstraints(torch.from_numpy(group_ids), timestamp_tensor)
    return Splitter(len(group_ids), constraints)


def _shuffle_periods(
    periods: list[np.ndarray],
    is_selected: np.ndarray,
    generator: np.random.Generator,
) -> list[np.ndarray]:
    """Return the row indices of each of `periods` where `is_selected` [m] is true, in random order."""
    shuffled_periods = []
    for row_indices in periods:
        selected_indices = row_indices[is_selected[row_indices]]
        shuffled_periods.append(generator.permutation(selected_indices))
    return shuffled_periods


def _compute_nearest_neighbor_loss(distances: Tensor, targets: Tensor) -> Tensor:
    """Return the summed squared 1-NN error on the first Q `targets` [S, T], from their `distances` [Q, S]."""
    predictions = targets[distances.argmin(1)]
    errors = predictions - targets[: len(distances)]
    return errors.square().sum()
