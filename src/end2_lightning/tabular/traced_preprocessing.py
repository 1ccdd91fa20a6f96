"""Expand codes to features with torch, for export. The operation count does not grow with the number of columns."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from end2_lightning.tabular.schema import PHASES, UNSEEN_CODE, Column, FeatureMap, TextLayout
from end2_lightning.tabular.text_features import PADDING_ID, UNKNOWN_ID, sum_term_values

#: The groups of features that are computed together, in order. `statistic` covers `target_mean` and `frequency`.
FEATURE_GROUPS = ("value", "gap", "one_hot", "wave", "statistic", "words")
# This is a tensor, as the ONNX exporter would store a Python float in float32.
TWO_PI = torch.tensor(2 * math.pi, dtype=torch.float64)


class TracedFeatures:
    """The traceable equivalent of `FeatureMap`. It computes each group of features at once, and then reorders them.

    Args:
        columns: The C fitted columns.
    """

    def __init__(self, columns: Sequence[Column]) -> None:
        self._source_columns, self._feature_order = _group_features(columns)
        self._fill_codes = _to_float64_tensor([_get_fill_code(column) for column in columns])

        self._text_layouts = FeatureMap(columns).text_layouts
        self._lookup_tables = []
        for layout in self._text_layouts:
            tensors = [torch.from_numpy(table) for table in layout.terms.lookup_tables]
            self._lookup_tables.append(tensors)

        # Each of these lists has one element for each feature of its group.
        one_hot_codes: list[int] = []
        periods: list[float] = []
        phases: list[float] = []
        statistic_tables: list[tuple[float, ...]] = []
        for column in columns:
            one_hot_codes.extend(range(len(column.categories)))
            for period, phase in itertools.product(column.periods, PHASES):
                periods.append(period)
                phases.append(phase)
            statistic_tables.extend(zip(*column.statistics, strict=True))
        self._one_hot_codes = _to_float64_tensor(one_hot_codes)
        self._periods = _to_float64_tensor(periods)
        self._phases = _to_float64_tensor(phases)

        # The tables are concatenated. Each has a value for every code, and then one for an unseen category.
        self._statistics = _to_float64_tensor(list(itertools.chain(*statistic_tables)))
        table_sizes = _to_float64_tensor([len(table) for table in statistic_tables])
        self._unseen_indices = table_sizes - 1
        self._table_offsets = table_sizes.cumsum(0) - table_sizes

    def __call__(self, encoded_rows: Tensor) -> Tensor:
        """Return the float64 features [N, F] of codes [N, C] and their tokens. NaN is missing, also in a category."""
        codes = encoded_rows[:, : len(self._fill_codes)].double()
        is_missing = codes.isnan()
        filled_codes = torch.where(is_missing, self._fill_codes, codes)

        blocks = []
        for group, column_indices in self._source_columns.items():
            source = is_missing if group == "gap" else filled_codes
            block = self._compute_group(group, source.index_select(1, column_indices))
            blocks.append(block.double())
        for layout, lookup_tables in zip(self._text_layouts, self._lookup_tables, strict=True):
            blocks += _compute_text_features(encoded_rows, layout, lookup_tables)

        if len(blocks) == 1:
            return blocks[0]
        return torch.cat(blocks, 1).index_select(1, self._feature_order)

    def _compute_group(self, group: str, codes: Tensor) -> Tensor:
        """Return the G features [N, G] of `group`, from the `codes` [N, G] of each feature's column."""
        if group == "one_hot":
            return codes == self._one_hot_codes
        if group == "wave":
            turns = codes / self._periods
            cycle_positions = turns - turns.floor() + self._phases
            return (TWO_PI * cycle_positions).sin()
        if group == "statistic":
            is_seen = (codes >= 0) & (codes < self._unseen_indices)
            table_indices = torch.where(is_seen, codes, self._unseen_indices)
            flat_indices = (table_indices + self._table_offsets).long().flatten()
            return self._statistics.index_select(0, flat_indices).view_as(codes)
        return codes


def _group_features(columns: Sequence[Column]) -> tuple[dict[str, Tensor], Tensor]:
    """Assign the features of `columns` to `FEATURE_GROUPS`.

    Returns:
        The column index of each feature, for each non-empty group other than `words`, and the permutation [F] from
        the concatenated groups to the order of `FeatureMap`.
    """
    feature_indices: dict[str, list[int]] = {group: [] for group in FEATURE_GROUPS}
    feature_to_column: list[int] = []
    for column_index, column in enumerate(columns):
        for role in column.feature_roles:
            group = role if role in FEATURE_GROUPS else "statistic"
            feature_indices[group].append(len(feature_to_column))
            feature_to_column.append(column_index)

    source_columns = {}
    grouped_order = []
    for group, indices in feature_indices.items():
        grouped_order += indices
        if indices and group != "words":
            source_columns[group] = torch.tensor([feature_to_column[index] for index in indices])
    return source_columns, torch.tensor(grouped_order).argsort()


def _get_fill_code(column: Column) -> float:
    """Return the code that replaces NaN in `column`."""
    if column.column_type == "category":
        return column.category_codes.get("", UNSEEN_CODE)
    return column.fill_value


def _compute_text_features(
    encoded_rows: Tensor, layout: TextLayout, lookup_tables: list[Tensor]
) -> list[Tensor]:
    """Return the fraction of known words [N, 1] and the scores [N, T] of one text column."""
    tokens = encoded_rows[:, layout.token_slice].long().clamp(0, layout.vocabulary_size - 1)
    sums = sum_term_values(tokens, layout.vocabulary_size, *lookup_tables)
    word_counts = (tokens > PADDING_ID).double().sum(1, keepdim=True)
    known_word_counts = (tokens > UNKNOWN_ID).double().sum(1, keepdim=True)
    known_fractions = known_word_counts / word_counts.clamp(min=1)
    norms = (sums[:, :1] + 1).sqrt()
    scores = sums[:, 1:] / norms
    return [known_fractions, scores]


def _to_float64_tensor(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)
