"""Teachers of gradient-boosted decision trees (LightGBM), on their own or mixed with networks."""

import math
import sys
import time
from collections.abc import Sequence
from functools import cached_property, partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from end2_lightning import registry
from end2_lightning.cache.keys import STAGE_VERSIONS, CacheKey, compute_digest
from end2_lightning.cache.store import CacheDirectory, CacheEntry
from end2_lightning.config import MemberConfig
from end2_lightning.tabular.gbdt_objectives import create_boosting_objective
from end2_lightning.teachers.base import Teacher, TeacherSetup
from end2_lightning.teachers.deep_ensemble import DeepEnsembleTeacher
from end2_lightning.teachers.ensemble import Ensemble
from end2_lightning.training.spec import TrainedModel
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.sample_weights import get_weights_or_ones
from end2_lightning.utils.seeds import derive_seed

if TYPE_CHECKING:
    from lightgbm import Booster

#: Boosting stops after `EARLY_STOPPING_SCALE / learning_rate` rounds without an improvement of the validation loss.
EARLY_STOPPING_SCALE = 3.0
#: A small tree has one leaf for this many training rows, and a large tree `LARGE_TREE_FACTOR` times as many leaves.
ROWS_PER_LEAF = 250
LARGE_TREE_FACTOR = 4
MIN_LEAVES = 8
MAX_LEAVES = 63
#: LightGBM's `min_data_in_leaf` is the training row count divided by this, clipped to `MIN_LEAF_SIZE_RANGE`.
MIN_LEAF_SIZE_DIVISOR = 200
MIN_LEAF_SIZE_RANGE = (2, 10)
#: Each round grows one tree for each class, so a mixed ensemble with more outputs has no trees.
MAX_OUTPUT_SIZE = 30
#: `max_trees` is divided among the classes, but allows at least this many rounds.
MIN_ROUND_LIMIT = 150
#: With fewer rows, `bagging_fraction` leaves a tree without any.
MIN_TRAINING_ROWS = 2
MAX_HOLDOUT_FRACTION = 0.5
#: A prediction call evaluates this many trees, or on a wide table one tree for each `FEATURES_PER_TREE` features.
MIN_TREES_PER_CALL = 32
FEATURES_PER_TREE = 2


def build_mixed_ensemble(setup: TeacherSetup, **tree_options: Any) -> Ensemble:
    """Return an ensemble whose members alternate between networks and boosted trees.

    The two model families make errors on different rows, so their average is more accurate than either.

    Args:
        setup: The configuration, data and resources of the ensemble.
        tree_options: The arguments of `GBDTTeacher`.
    """
    registry.check_arguments(GBDTTeacher, tree_options, "teacher", supplied=1)
    if setup.data.task.output_size > MAX_OUTPUT_SIZE:
        diagnostics.emit_note(
            "no_trees",
            f"With over {MAX_OUTPUT_SIZE} classes, or half as many labels or targets, the teacher has no trees.",
        )
        return Ensemble(setup, [DeepEnsembleTeacher(setup)])

    network_setup, *tree_setups = setup.partition_members(2)
    teachers: list[Teacher] = [DeepEnsembleTeacher(network_setup)]
    for tree_setup in tree_setups:
        teachers.append(GBDTTeacher(tree_setup, **tree_options))
    return Ensemble(setup, teachers)


class GBDTTeacher(Teacher):
    """A teacher whose members are LightGBM models.

    Members differ in their seed, in their validation rows, and in the rows and features that each tree samples.

    Args:
        setup: The configuration, data and resources of the teacher.
        learning_rate: The shrinkage of each tree.
        leaves: The number of leaves of a tree. By default, members alternate between small trees, large trees, and
            large trees with random thresholds. Noisy data favors the first, and clean data the second.
        max_trees: The maximum number of trees of one booster.
        holdout: The fraction of the training rows that a member holds out for early stopping.
    """

    config_type = MemberConfig
    unused_config_reason = "trees take their settings from teacher"
    is_single_model_baseline = True
    cache_directory: CacheDirectory

    def __init__(
        self,
        setup: TeacherSetup,
        learning_rate: float = 0.08,
        leaves: int | None = None,
        max_trees: int = 2000,
        holdout: float = 0.1,
    ) -> None:
        super().__init__(setup)
        if len(setup.data.training_inputs.shape) != 2:
            raise UserError(
                f"Trees learn from rows of numbers, not {setup.data.input_kind.display_name}. Use teacher=networks.",
                code="modality_mismatch",
            )
        _validate_options(learning_rate, leaves, max_trees, holdout)
        self.learning_rate = learning_rate
        self.leaves = leaves
        self.max_trees = max_trees
        self.holdout = holdout

        key_options = {
            "learning_rate": learning_rate,
            "leaves": leaves,
            "max_trees": max_trees,
            "holdout": holdout,
        }
        if self.config.bootstrap:
            key_options["bootstrap"] = True
        self.key = CacheKey(
            "trees",
            data=setup.data.training_key,
            options=key_options,
            seed=self.seed,
            lightgbm=version("lightgbm"),
            version=STAGE_VERSIONS["trees"],
        )
        self.cache_directory = setup.resources.cache.get_directory("members", self.key)
        self._boosters_by_member: dict[int, dict[str, Booster]] = {}

    @classmethod
    def fit_teachers(cls, teachers: Sequence[Any]) -> None:
        """Train or load the members of all `teachers`, one for each split, under one progress bar."""
        start_time = time.perf_counter()
        trained_counts = teachers[0]._setup.resources.trained_counts
        previous_count = trained_counts["member"]
        member_count = sum(teacher.size for teacher in teachers)

        description = f"Boosting {console.format_count(member_count, 'member')}"
        with console.create_progress_bar(description, member_count) as progress_bar:
            for teacher in teachers:
                entry_names = [str(index) for index in range(teacher.size)]
                entries = teacher.cache_directory.iterate_entries(
                    entry_names, teacher._train_member
                )
                for entry_name, entry in entries:
                    member_index = int(entry_name)
                    member = TrainedModel.from_cache_entry(member_index, entry)
                    teacher.members[member_index] = member
                    progress_bar.update()

        trained_count = trained_counts["member"] - previous_count
        _print_summary(member_count, trained_count, time.perf_counter() - start_time)

    def label(self, member: int, inputs: Tensor) -> Tensor:
        if member not in self._boosters_by_member:
            self._boosters_by_member[member] = self._load_boosters(member)

        features = self._convert_inputs(inputs)
        raw_scores = {}
        for name, booster in self._boosters_by_member[member].items():
            scores = predict_raw_scores(booster, features)
            raw_scores[name] = torch.from_numpy(scores).float()

        objective = create_boosting_objective(self._setup.data.task)
        return objective.convert_scores(raw_scores, self.members[member].variance_scale)

    def describe_members(self, member_count: int) -> str:
        return f"{console.format_count(member_count, 'model')} of boosted trees"

    @cached_property
    def _feature_ranges(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each feature's minimum [F] and maximum [F] in training, and whether it takes only those two values [F]."""
        sample = self._setup.data.training_inputs.sample
        minimums, maximums = sample.aminmax(dim=0)
        is_extreme = (sample == minimums) | (sample == maximums)
        return minimums, maximums, is_extreme.all(0)

    def _convert_inputs(self, inputs: Tensor) -> np.ndarray:
        """Return `inputs` [N, F] as a float64 array, with binary features rounded to the nearer training value.

        Synthetic rows interpolate binary features, and a tree would treat any small non-zero value as one.
        """
        minimums, maximums, is_binary = self._feature_ranges
        is_above_midpoint = inputs.double() - minimums > (maximums - minimums) / 2
        rounded_inputs = torch.where(is_above_midpoint, maximums, minimums)
        features = torch.where(is_binary, rounded_inputs, inputs)
        return features.double().numpy()

    def _train_member(self, entry_name: str) -> CacheEntry:
        """Train the member with the index `entry_name`. The entry holds each booster's model string as bytes."""
        start_time = time.perf_counter()
        member_index = int(entry_name)
        seed = derive_seed(self.seed, "tree", member_index) % 2**31  # LightGBM takes an int32 seed
        features = self._convert_inputs(self.train.inputs[:])
        train_indices, validation_indices = self._split_rows(seed)

        tree_options = self._get_tree_options(member_index)
        train_booster = partial(
            self._train_booster,
            features,
            train_indices,
            validation_indices,
            seed=seed,
            **tree_options,
        )
        objective = create_boosting_objective(self._setup.data.task)
        boosters, calibration = objective.train_boosters(
            train_booster, features, self.train.labels.numpy(), train_indices, validation_indices
        )

        tensors = {}
        for name, booster in boosters.items():
            model_bytes = bytearray(booster.model_to_string().encode())
            tensors[name] = torch.frombuffer(model_bytes, dtype=torch.uint8)
        self._setup.resources.trained_counts["member"] += 1
        metadata = {
            "fingerprint": compute_digest(tensors),
            "is_finite": True,
            "curves": {},
            "calibration": calibration,
            "seconds": time.perf_counter() - start_time,
        }
        return CacheEntry(tensors, metadata)

    def _split_rows(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the training and validation row indices of the member with this `seed`."""
        splitter = self.train.splitter
        train_indices, validation_indices = splitter.split_randomly(
            float(self.holdout), seed, "holdout"
        )
        if self.config.bootstrap:
            train_indices = splitter.draw_bootstrap(train_indices, seed)
        return train_indices.numpy(), validation_indices.numpy()

    def _get_tree_options(self, member_index: int) -> dict[str, Any]:
        """Return the LightGBM options for the size and the randomization of one member's trees."""
        if self.leaves:
            return {"num_leaves": self.leaves}
        leaf_count = len(self.train) // ROWS_PER_LEAF
        small_leaf_count = int(np.clip(leaf_count, MIN_LEAVES, MAX_LEAVES // 2))
        large_leaf_count = min(LARGE_TREE_FACTOR * small_leaf_count, MAX_LEAVES)
        variants = [
            {"num_leaves": small_leaf_count, "extra_trees": False},
            {"num_leaves": large_leaf_count, "extra_trees": False},
            {"num_leaves": large_leaf_count, "extra_trees": True},
        ]
        return variants[member_index % len(variants)]

    def _train_booster(
        self,
        features: np.ndarray,
        train_indices: np.ndarray,
        validation_indices: np.ndarray,
        targets: np.ndarray,
        **overrides: Any,
    ) -> Booster:
        """Fit one booster to `targets` [N], with early stopping. `overrides` are additional LightGBM options."""
        import lightgbm

        options = self._get_default_options(len(train_indices)) | overrides
        weights = get_weights_or_ones(self.train.weights, len(targets)).numpy()

        # In a multi-output task, a row may lack this output's target.
        has_target = ~np.isnan(targets)
        train_indices = train_indices[has_target[train_indices]]
        validation_indices = validation_indices[has_target[validation_indices]]
        if len(train_indices) < MIN_TRAINING_ROWS or not len(validation_indices):
            raise UserError(
                f"Boosted trees would train on {console.format_count(len(train_indices), 'row')} and stop early on "
                f"{len(validation_indices)}, after the test rows are held out. Add rows, or use teacher=networks.",
                code="too_few_rows",
            )

        train_set = lightgbm.Dataset(
            features[train_indices],
            targets[train_indices],
            weight=weights[train_indices],
            params=options,
        )
        validation_set = train_set.create_valid(
            features[validation_indices],
            targets[validation_indices],
            weight=weights[validation_indices],
        )
        stopping_rounds = round(EARLY_STOPPING_SCALE / self.learning_rate)
        early_stopping = lightgbm.early_stopping(stopping_rounds, verbose=False)
        max_rounds = self._get_max_rounds(trees_per_round=overrides.get("num_class", 1))
        return lightgbm.train(
            options, train_set, max_rounds, [validation_set], callbacks=[early_stopping]
        )

    def _get_default_options(self, row_count: int) -> dict[str, Any]:
        """Return the LightGBM options for a booster with `row_count` training rows."""
        smallest_size, largest_size = MIN_LEAF_SIZE_RANGE
        min_leaf_size = np.clip(row_count // MIN_LEAF_SIZE_DIVISOR, smallest_size, largest_size)
        return {
            "learning_rate": self.learning_rate,
            "min_data_in_leaf": int(min_leaf_size),
            "min_data_in_bin": 1,
            "lambda_l2": 3.0,
            "bagging_fraction": 0.8,
            "bagging_freq": 1,
            "feature_fraction_bynode": 0.5,
            "deterministic": True,
            "force_col_wise": True,
            "num_threads": _get_thread_count(),
            "verbosity": -1,
        }

    def _get_max_rounds(self, trees_per_round: int) -> int:
        max_trees = int(self.max_trees)
        min_round_limit = min(max_trees, MIN_ROUND_LIMIT)
        return max(max_trees // trees_per_round, min_round_limit)

    def _load_boosters(self, member_index: int) -> dict[str, Booster]:
        """Return one member's boosters by name, parsed from its cached model strings."""
        import lightgbm

        boosters = {}
        # Parsing a model has no `num_threads` option.
        with threadpool_limits(_get_thread_count(), "openmp"):
            for name, model_bytes in self.members[member_index].weights.items():
                model_string = model_bytes.numpy().tobytes().decode()
                boosters[name] = lightgbm.Booster(model_str=model_string)
        return boosters


def predict_raw_scores(booster: Booster, features: np.ndarray) -> np.ndarray:
    """Return the raw scores of `booster`, [N] or [N, K], for `features` [N, F].

    LightGBM evaluates all trees for one row before the next. A few trees at a time stay in the processor's cache and
    branch predictor, which halves the time of a large booster. Each call copies the rows, so wide rows get more trees.
    """
    trees_per_call = max(MIN_TREES_PER_CALL, features.shape[1] // FEATURES_PER_TREE)
    rounds_per_call = math.ceil(trees_per_call / booster.num_model_per_iteration())
    partial_scores = []
    for first_round in range(0, booster.current_iteration(), rounds_per_call):
        scores = booster.predict(
            features,
            start_iteration=first_round,
            num_iteration=rounds_per_call,
            raw_score=True,
            num_threads=_get_thread_count(),
        )
        partial_scores.append(scores)
    return np.array(partial_scores).sum(axis=0)


def _validate_options(
    learning_rate: float, leaves: int | None, max_trees: int, holdout: float
) -> None:
    if not learning_rate > 0:
        raise _build_option_error("learning_rate", learning_rate, "above 0")
    if leaves is not None and not leaves > 1:
        raise _build_option_error("leaves", leaves, "above 1")
    if not max_trees > 0:
        raise _build_option_error("max_trees", max_trees, "above 0")
    if not 0 < holdout <= MAX_HOLDOUT_FRACTION:
        raise _build_option_error("holdout", holdout, f"above 0 and at most {MAX_HOLDOUT_FRACTION}")


def _build_option_error(name: str, value: float, valid_range: str) -> UserError:
    return UserError(
        f"teacher.{name}={value} is not valid. Use a value {valid_range}.", code="invalid_value"
    )


def _get_thread_count() -> int:
    """Return LightGBM's thread count. On macOS it and torch each load OpenMP, and a second thread can crash."""
    if sys.platform == "darwin":
        return 1
    return torch.get_num_threads()


def _print_summary(member_count: int, trained_count: int, seconds: float) -> None:
    if trained_count < member_count:
        all_members = console.format_count(member_count, "tree member")
        console.print_message(f"From the cache: {member_count - trained_count} of {all_members}")
    if trained_count:
        trained_members = console.format_count(trained_count, "tree member")
        console.print_message(f"Trained {trained_members} in {console.format_duration(seconds)}")
