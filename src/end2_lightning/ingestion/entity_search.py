"""A greedy search for the entities that a split must hold out so that `LeakageProbe` finds no leakage."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from end2_lightning.ingestion.candidate_columns import (
    MAX_GROUP_FRACTION,
    MIN_NAMED_GROUP_COUNT,
    EntityCandidate,
    is_plausible_grouping,
)
from end2_lightning.ingestion.clustering import merge_groupings
from end2_lightning.ingestion.labeled_duplicates import merge_duplicates_into_groups
from end2_lightning.ingestion.leakage_probe import LeakageProbe
from end2_lightning.tabular.table import Table
from end2_lightning.utils.diagnostics import Finding, Severity

#: A column that is not known to identify entities is probed only above this 1-NN loss ratio, which is cheap to compute.
MIN_NEIGHBOR_RATIO = 1.25
#: Only this many of those columns are probed, by descending information.
MAX_UNNAMED_CANDIDATE_COUNT = 8
#: A known entity column is preferred if its loss ratio is at least this fraction of the highest.
LOSS_RATIO_TOLERANCE = 0.75
#: A column's values recur if more than this fraction of the test rows have a value that occurs in training.
MIN_TEST_RECURRENCE = 0.5
#: A test file is later than the training file if its lower quantile exceeds the training file's upper quantile.
LOWER_DATE_QUANTILE = 0.1
UPPER_DATE_QUANTILE = 0.9


@dataclass
class EntitySearch:
    """Adds candidates to the constraints of a split of n rows, one at a time, until no leakage remains.

    Attributes:
        probe: The probe of the current split.
        duplicate_ids: The current duplicate IDs [n].
        entity_ids: The entities [n] that are held out so far, or None.
        table: The cells of the training file, if it is a table.
        read_test_table: Returns the cells of the user's test file, or None.
        columns: The entity columns that the search has added.
        findings: The findings about leakage that remains.
    """

    probe: LeakageProbe
    duplicate_ids: np.ndarray
    entity_ids: np.ndarray | None
    table: Table | None
    read_test_table: Callable[[], Table | None]
    columns: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def hold_out_leaks(self, candidates: list[EntityCandidate]) -> None:
        """Probe all `candidates`, hold out the one that best explains the leakage, and repeat with the rest.

        Clusters of similar rows come last, so that a column which identifies them is found and removed from the inputs.
        """
        has_user_groups = self.entity_ids is not None
        column_candidates = [candidate for candidate in candidates if candidate.column]
        cluster_candidates = [candidate for candidate in candidates if not candidate.column]

        for stage_candidates in (column_candidates, cluster_candidates):
            loss_ratios = {}
            recurring_loss_ratios = {}
            for candidate, ratio in self._measure_loss_ratios(stage_candidates).items():
                if self._is_recurring_in_test_file(candidate):
                    recurring_loss_ratios[candidate] = ratio
                else:
                    loss_ratios[candidate] = ratio

            if recurring_loss_ratios and not loss_ratios:
                selected = self._select_candidate(recurring_loss_ratios)
                self.findings.append(_create_recurrence_finding(selected))
                return

            while loss_ratios:
                selected = self._select_candidate(loss_ratios)
                entity_ids = self._merge_entities(selected)
                if entity_ids is None:
                    self.findings.append(
                        _create_leakage_finding(selected, loss_ratios[selected], has_user_groups)
                    )
                    return
                self._hold_out(entity_ids, selected.column)
                remaining_candidates = [
                    candidate for candidate in loss_ratios if candidate is not selected
                ]
                loss_ratios = self._measure_loss_ratios(remaining_candidates)

    def _hold_out(self, entity_ids: np.ndarray, column: str | None) -> None:
        """Make the current split hold out `entity_ids` [n], and remove their `column` from the probe's features."""
        self.entity_ids = entity_ids
        group_ids, self.duplicate_ids = merge_duplicates_into_groups(entity_ids, self.duplicate_ids)
        self.probe = self.probe.with_groups(group_ids, column)
        if column:
            self.columns.append(column)

    def _measure_loss_ratios(
        self, candidates: list[EntityCandidate]
    ) -> dict[EntityCandidate, float]:
        """Return the loss ratio of each of `candidates` that leaks under the current split."""
        loss_ratios = {}
        for candidate in self._screen_candidates(candidates):
            entity_ids = self._merge_entities(candidate)
            if entity_ids is None:
                entity_ids = candidate.entity_ids
            strict_group_ids, _ = merge_duplicates_into_groups(entity_ids, self.duplicate_ids)

            includes_candidate_column = candidate.is_known_entity and self.entity_ids is None
            ratio = self.probe.measure_leakage(
                candidate, strict_group_ids, includes_candidate_column
            )
            if ratio is not None:
                loss_ratios[candidate] = ratio
        return loss_ratios

    def _screen_candidates(self, candidates: list[EntityCandidate]) -> list[EntityCandidate]:
        """Return the `candidates` that pass the cheap tests and are worth fitting forests for, in their order."""
        plausible_candidates = []
        for candidate in candidates:
            if is_plausible_grouping(
                candidate.entity_ids, self.probe.group_ids, MIN_NAMED_GROUP_COUNT
            ):
                plausible_candidates.append(candidate)

        unnamed_candidates = [
            candidate
            for candidate in plausible_candidates
            if candidate.column and not candidate.is_known_entity
        ]
        shortlist = []
        for candidate in unnamed_candidates:
            if self.probe.measure_neighbor_ratio(candidate) > MIN_NEIGHBOR_RATIO:
                shortlist.append(candidate)
        shortlist.sort(key=self.probe.measure_information, reverse=True)
        shortlist = shortlist[:MAX_UNNAMED_CANDIDATE_COUNT]

        return [
            candidate
            for candidate in plausible_candidates
            if candidate not in unnamed_candidates or candidate in shortlist
        ]

    def _select_candidate(self, loss_ratios: dict[EntityCandidate, float]) -> EntityCandidate:
        """Return the most probable entity among the leaking candidates, which are the keys of `loss_ratios`."""
        min_ratio = LOSS_RATIO_TOLERANCE * max(loss_ratios.values())
        named_candidates = []
        for candidate, ratio in loss_ratios.items():
            if candidate.is_known_entity and ratio >= min_ratio:
                named_candidates.append(candidate)
        if named_candidates:
            # A household's rows include those of its members, so the coarser column is safer.
            return min(named_candidates, key=_count_entities)

        # A feature that is coarser than the entities can have a higher loss ratio, so the ratio does not decide.
        return max(loss_ratios, key=self.probe.measure_information)

    def _merge_entities(self, candidate: EntityCandidate) -> np.ndarray | None:
        """Return the held-out entities [n] merged with those of `candidate`, or None if too few would remain."""
        if self.entity_ids is None:
            return candidate.entity_ids

        merged_ids = merge_groupings(self.entity_ids, candidate.entity_ids)
        sizes = np.bincount(merged_ids)
        is_balanced = sizes.max() < MAX_GROUP_FRACTION * len(merged_ids)
        if len(sizes) >= MIN_NAMED_GROUP_COUNT and is_balanced:
            return merged_ids
        return None

    def _is_recurring_in_test_file(self, candidate: EntityCandidate) -> bool:
        """Return whether the user's test file shows that new rows have the training values of `candidate`."""
        column = candidate.column
        if not self.table or not column:
            return False
        test_table = self.read_test_table()
        if not test_table or not test_table.has_column(column):
            return False

        is_seen = mark_training_values(test_table, self.table, column)
        if is_seen.mean() <= MIN_TEST_RECURRENCE:
            return False
        if not candidate.is_known_entity:
            return True
        # The same patients in a test file of the same period more probably result from a random split.
        return _is_later_table(test_table, self.table)


def mark_training_values(table: Table, training_table: Table, column: str) -> np.ndarray:
    """Return a mask [N] of the rows of `table` whose nonempty value in `column` also occurs in `training_table`."""
    training_values = set(training_table.get_categories(column))
    training_values.discard("")
    values = pd.Series(table.get_categories(column))
    return values.isin(training_values).to_numpy()


def _count_entities(candidate: EntityCandidate) -> int:
    return len(np.unique(candidate.entity_ids))


def _is_later_table(table: Table, training_table: Table) -> bool:
    """Return whether any date column shows that the rows of `table` are later than those of `training_table`."""
    for column in training_table.cells:
        if training_table.get_column_type(column) != "date":
            continue
        if not table.has_column(column) or table.get_column_type(column) != "date":
            continue
        test_dates = table.get_numeric_values(column)
        training_dates = training_table.get_numeric_values(column)
        test_start = np.nanquantile(test_dates, LOWER_DATE_QUANTILE)
        training_end = np.nanquantile(training_dates, UPPER_DATE_QUANTILE)
        if test_start > training_end:
            return True
    return False


def _create_recurrence_finding(candidate: EntityCandidate) -> Finding:
    """Return the finding that the metrics are valid only for the training values of `candidate.column`."""
    column = candidate.column
    return Finding(
        "recurring_entities",
        Severity.CARE,
        f"The test rows have values of {column!r} that also occur in training, and new values would be harder.",
        f"If new rows will have other values, set data.group={column} and test on such rows.",
        f"its metrics are valid only for known values of {column!r}",
    )


def _create_leakage_finding(
    candidate: EntityCandidate, loss_ratio: float, has_user_groups: bool
) -> Finding:
    """Return the finding that `candidate` leaks by `loss_ratio`, and that the split cannot hold it out."""
    entities = "clusters of similar rows"
    if candidate.column:
        entities = f"values of {candidate.column!r}"
    severity = Severity.WARNING if has_user_groups else Severity.DOUBT
    return Finding(
        "remaining_leak",
        severity,
        f"The loss on new {entities} is {loss_ratio:.1f} times that of this split, which cannot also hold those out.",
        "Set data.group to the entities that will differ between new rows and the training rows.",
        f"its split leaks through {entities}",
    )
