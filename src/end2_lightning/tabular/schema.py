"""The fitted preprocessing of a table. Each cell is encoded as one code, and codes are expanded to features."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, NamedTuple

import numpy as np

from end2_lightning.tabular.cell_parser import BOOLEAN_ALIASES, MissingValues
from end2_lightning.tabular.parse_options import ParseOptions
from end2_lightning.tabular.text_features import TermModel, Vocabulary, compute_text_features
from end2_lightning.utils.stored_names import StoredAs
from end2_lightning.utils.text_normalization import normalize_name

#: The code of a category that did not occur in training.
UNSEEN_CODE = -1
#: The phases of a periodic feature, in turns: a sine and a cosine.
PHASES = (0.0, 0.25)
#: `FeatureMap` writes this many feature values at a time, so that they stay in the CPU cache.
VALUES_PER_BLOCK = 2**17


@dataclass(frozen=True)
class Column:
    """The fitted encoding of one column.

    A cell's code is its value for a number, its days since 1970-01-01 for a date, its index in `category_codes` for a
    category, and its token count for a text. The tokens of each text follow the codes of all columns.

    Attributes:
        name: The column's name in the training table.
        column_type: `number`, `date`, `category` or `text`.
        fill_value: The code that replaces a missing value, except in a categorical column.
        has_missing_values: Whether training had missing values. If so, the last feature is a missing indicator.
        periods: For a date, the lengths in days of the cycles that get a sine and a cosine feature.
        categories: The categories that get a one-hot feature.
        rare_categories: The other known categories.
        statistics: If there are rare categories, the mean targets and the log frequency for each code. The last row
            is for an unseen category.
        is_case_sensitive: Whether categories keep their letter case, and tokens such as `none` are categories.
        has_timezone: Whether the training times were timezone-aware. None in older bundles, which accept both.
        has_serial_dates: Whether the training dates were spreadsheet serial dates, so that new ones may be too.
        category_aliases: The category of each training cell that differs from it by more than ASCII letter case, such
            as `Straße` or `1.50`.
        vocabulary: For a text, the vocabulary. All text columns of a table have the same one.
        terms: For a text, the model that scores its tokens.
        coerces_text: Whether a non-numeric cell is a missing value, and not an error. `data.numeric` sets this.
    """

    name: Annotated[str, StoredAs("name")]
    column_type: Annotated[str, StoredAs("kind")]
    fill_value: Annotated[float, StoredAs("fill")] = 0.0
    has_missing_values: Annotated[bool, StoredAs("has_gaps")] = False
    periods: Annotated[list[float], StoredAs("periods")] = field(default_factory=list)
    categories: Annotated[list[str], StoredAs("categories")] = field(default_factory=list)
    rare_categories: Annotated[list[str], StoredAs("rare_categories")] = field(default_factory=list)
    statistics: Annotated[list[list[float]], StoredAs("statistics")] = field(default_factory=list)
    is_case_sensitive: Annotated[bool, StoredAs("exact")] = False
    has_timezone: Annotated[bool | None, StoredAs("zoned")] = None
    has_serial_dates: Annotated[bool, StoredAs("serial")] = False
    category_aliases: Annotated[dict[str, str], StoredAs("spellings")] = field(default_factory=dict)
    vocabulary: Annotated[Vocabulary | None, StoredAs("vocabulary")] = None
    terms: Annotated[TermModel | None, StoredAs("terms")] = None
    coerces_text: Annotated[bool, StoredAs("coerces_text")] = False

    @cached_property
    def category_codes(self) -> dict[str, int]:
        """The code of each known category. The empty string is the category of a missing value."""
        known_categories = self.categories + self.rare_categories
        return {name: code for code, name in enumerate(known_categories)}

    def get_codes_by_name(self, missing_values: MissingValues | None = None) -> dict[str, int]:
        """Return `category_codes`, extended by each category's aliases and by the tokens of `missing_values`."""
        aliases = {}
        for text, category in self.category_aliases.items():
            alias = text if self.is_case_sensitive else text.lower()
            aliases[alias] = category
        if not self.is_case_sensitive:
            aliases.update(BOOLEAN_ALIASES)
        if missing_values:
            tokens = missing_values.declared if self.is_case_sensitive else missing_values.tokens
            for token in sorted(tokens):
                aliases[token] = ""

        codes = dict(self.category_codes)
        for alias, category in aliases.items():
            if category in self.category_codes:
                codes[alias] = self.category_codes[category]
        return codes

    @property
    def feature_roles(self) -> list[str]:
        """The role of each feature, in order.

        A categorical column has `one_hot`, `target_mean` and `frequency` features. Any other has a `value`, and may
        have `wave` (periodic), `words` (text score) and `gap` (missing indicator) features.
        """
        if self.column_type == "category":
            roles = ["one_hot"] * len(self.categories)
            if self.statistics:
                target_count = len(self.statistics[0]) - 1
                roles += ["target_mean"] * target_count
                roles.append("frequency")
            return roles

        roles = ["value"]
        roles += ["wave"] * len(PHASES) * len(self.periods)
        if self.terms:
            score_count = len(self.terms.weights[0])
            roles += ["words"] * (1 + score_count)  # the fraction of known words, and the scores
        if self.has_missing_values:
            roles.append("gap")
        return roles

    @property
    def feature_count(self) -> int:
        return len(self.feature_roles)


@dataclass(frozen=True)
class TableSchema:
    """The fitted columns of a table, and the format of the training file. Iterating yields the columns.

    Attributes:
        columns: The C columns that the model uses.
        missing_values: The value of `data.missing`.
        day_first: Whether the training dates started with the day, if that was determined.
        decimal: The training file's decimal mark, keyed by its separator, if it was determined.
        timezone: The value of `data.timezone`.
        header: Whether the training file had a header row.
        file_column_names: All columns of the training file in order, including the target and the unused ones.
        target: The target column or columns.
        time_column: The column of a temporal split. New rows are expected to exceed its training range.
        encoding: The value of `data.encoding`. It applies to a new file that is not UTF-8 or UTF-16.
    """

    columns: Annotated[list[Column], StoredAs("columns")]
    missing_values: Annotated[list[str], StoredAs("missing")] = field(default_factory=list)
    day_first: Annotated[bool | None, StoredAs("day_first")] = None
    decimal: Annotated[dict[str, str], StoredAs("decimal")] = field(default_factory=dict)
    timezone: Annotated[str | None, StoredAs("timezone")] = None
    header: Annotated[bool, StoredAs("header")] = True
    file_column_names: Annotated[list[str], StoredAs("layout")] = field(default_factory=list)
    target: Annotated[str | Sequence[str] | None, StoredAs("target")] = None
    time_column: Annotated[str | None, StoredAs("time")] = None
    encoding: Annotated[str | None, StoredAs("encoding")] = None

    def __iter__(self) -> Iterator[Column]:
        return iter(self.columns)

    @cached_property
    def names(self) -> list[str]:
        return [column.name for column in self]

    @property
    def vocabulary(self) -> Vocabulary | None:
        """The vocabulary of the text columns, if there are any."""
        for column in self:
            if column.vocabulary:
                return column.vocabulary
        return None

    @property
    def code_count(self) -> int:
        """The length of an encoded row: one code for each column, and the tokens of each text column."""
        count = len(self.columns)
        for column in self:
            if column.vocabulary:
                count += column.vocabulary.max_length
        return count

    @cached_property
    def feature_map(self) -> FeatureMap:
        return FeatureMap(self.columns)

    @property
    def feature_offsets(self) -> list[int]:
        """The index of each column's first feature."""
        return self.feature_map.feature_offsets.tolist()

    @property
    def _target_names(self) -> Sequence[str]:
        if self.target is None:
            return []
        if isinstance(self.target, str):
            return [self.target]
        return self.target

    @property
    def unlabeled_column_names(self) -> list[str]:
        """`file_column_names` without the target."""
        target_names = self._target_names
        return [name for name in self.file_column_names if name not in target_names]

    def merge_parse_options(self, parse_options: ParseOptions) -> ParseOptions:
        """Return the user's `parse_options` for new rows, completed with the format of the training file."""
        roles = {}
        for column in self:
            if column.column_type == "number":
                roles[normalize_name(column.name)] = "numeric"
            elif column.column_type in ("category", "text"):
                roles[normalize_name(column.name)] = "categorical"
        for name in self._target_names:
            roles[normalize_name(name)] = "target"

        return replace(
            parse_options,
            declared_roles=roles | parse_options.declared_roles,
            missing=parse_options.missing + self.missing_values,
            timezone=parse_options.timezone if parse_options.timezone else self.timezone,
            training_encoding=self.encoding,
            training_day_first=self.day_first,
            training_decimal=self.decimal,
            training_header=self.header,
            layouts=[self.file_column_names, self.unlabeled_column_names, self.names],
        )

    def get_feature_indices(self, role: str) -> dict[str, list[int]]:
        """Return the indices of the features with this `role` of `Column.feature_roles`, by column name."""
        indices_by_column: dict[str, list[int]] = {}
        feature_index = 0
        for column in self:
            for feature_role in column.feature_roles:
                if feature_role == role:
                    indices_by_column.setdefault(column.name, []).append(feature_index)
                feature_index += 1
        return indices_by_column

    def get_feature_to_column(self) -> np.ndarray:
        """Return the index [F] of the column from which each feature is computed."""
        feature_counts = [column.feature_count for column in self]
        return np.repeat(np.arange(len(self.columns)), feature_counts)


class TextLayout(NamedTuple):
    """The location of a text column's tokens in an encoded row, and of its `words` features in a feature row."""

    token_slice: slice
    feature_slice: slice
    vocabulary_size: int
    terms: TermModel


class PeriodicLayout(NamedTuple):
    """The location of a date column's `wave` features, with the period and the phase of each."""

    column_index: int
    feature_slice: slice
    periods: np.ndarray
    phases: np.ndarray


class StatisticsLayout(NamedTuple):
    """The location of a categorical column's `target_mean` and `frequency` features, with their values by code."""

    column_index: int
    feature_slice: slice
    values: np.ndarray


class FeatureMap:
    """Expands the codes of all columns to features with NumPy. `TracedFeatures` is its torch equivalent, for export.

    Attributes:
        feature_count: The number of features, F.
        feature_offsets: The index [C] of each column's first feature.
        statistics: The layout of each column that has `Column.statistics`.
        text_layouts: The layout of each text column.
    """

    def __init__(self, columns: Sequence[Column]) -> None:
        feature_counts = [column.feature_count for column in columns]
        boundaries = list(itertools.accumulate(feature_counts, initial=0))
        offsets = boundaries[:-1]
        self.feature_count = boundaries[-1]
        self.feature_offsets: np.ndarray = np.array(offsets)
        self._fill_values = np.array([column.fill_value for column in columns])

        is_category = np.array([column.column_type == "category" for column in columns], bool)
        self._value_columns = np.flatnonzero(~is_category)
        self._value_features = self.feature_offsets[self._value_columns]

        last_features = self.feature_offsets + feature_counts - 1
        self._indicator_columns = np.flatnonzero([column.has_missing_values for column in columns])
        self._indicator_features = last_features[self._indicator_columns]

        category_counts = np.array([len(column.categories) for column in columns])
        self._category_columns = np.flatnonzero(is_category)
        self._one_hot_counts = category_counts[self._category_columns]
        self._one_hot_offsets = self.feature_offsets[self._category_columns]

        self._periodic_layouts = _build_periodic_layouts(columns, offsets)
        self.statistics = _build_statistics_layouts(columns, offsets)
        self.text_layouts = _build_text_layouts(columns, offsets)

    def __call__(self, codes: np.ndarray) -> np.ndarray:
        """Return the float64 features [N, F] of `codes` [N, C] and their tokens. A category's code must not be NaN."""
        features = np.zeros((len(codes), self.feature_count))
        block_size = max(1, VALUES_PER_BLOCK // self.feature_count)
        for start in range(0, len(codes), block_size):
            stop = start + block_size
            self._write_features(codes[start:stop], features[start:stop])
        return features

    def _write_features(self, encoded_rows: np.ndarray, features: np.ndarray) -> None:
        """Write the features of `encoded_rows` into the zero-initialized, contiguous array `features` [n, F]."""
        for layout in self.text_layouts:
            tokens = encoded_rows[:, layout.token_slice]
            text_features = compute_text_features(tokens, layout.vocabulary_size, layout.terms)
            features[:, layout.feature_slice] = text_features

        codes = encoded_rows[:, : len(self._fill_values)]
        is_missing = np.isnan(codes)
        filled_codes = np.where(is_missing, self._fill_values, codes)
        features[:, self._value_features] = filled_codes[:, self._value_columns]
        if len(self._indicator_columns):
            features[:, self._indicator_features] = is_missing[:, self._indicator_columns]

        if len(self._category_columns):
            category_codes = codes[:, self._category_columns].astype(np.intp)
            has_one_hot = (category_codes >= 0) & (category_codes < self._one_hot_counts)
            row_offsets = np.arange(0, features.size, self.feature_count)[:, None]
            flat_indices = category_codes + self._one_hot_offsets + row_offsets
            features.reshape(-1)[flat_indices[has_one_hot]] = 1

        for column_index, feature_slice, periods, phases in self._periodic_layouts:
            turns = filled_codes[:, column_index, None] / periods
            cycle_positions = turns - np.floor(turns) + phases
            features[:, feature_slice] = np.sin(2 * np.pi * cycle_positions)

        for column_index, feature_slice, values in self.statistics:
            # `UNSEEN_CODE` indexes the last row.
            category_codes = codes[:, column_index].astype(np.intp)
            features[:, feature_slice] = values[category_codes]


def _build_periodic_layouts(columns: Sequence[Column], offsets: list[int]) -> list[PeriodicLayout]:
    layouts = []
    for index, column in enumerate(columns):
        if column.periods:
            periods = np.repeat(column.periods, len(PHASES))
            phases = np.tile(PHASES, len(column.periods))
            start = offsets[index] + 1  # after the `value` feature
            feature_slice = slice(start, start + len(periods))
            layouts.append(PeriodicLayout(index, feature_slice, periods, phases))
    return layouts


def _build_statistics_layouts(
    columns: Sequence[Column], offsets: list[int]
) -> list[StatisticsLayout]:
    layouts = []
    for index, column in enumerate(columns):
        if column.statistics:
            start = offsets[index] + len(column.categories)  # after the `one_hot` features
            stop = offsets[index] + column.feature_count
            values = np.array(column.statistics)
            layouts.append(StatisticsLayout(index, slice(start, stop), values))
    return layouts


def _build_text_layouts(columns: Sequence[Column], offsets: list[int]) -> list[TextLayout]:
    layouts = []
    token_start = len(columns)
    for index, column in enumerate(columns):
        if column.vocabulary and column.terms:
            token_stop = token_start + column.vocabulary.max_length
            feature_start = offsets[index] + 1  # after the `value` feature
            feature_stop = feature_start + column.feature_roles.count("words")
            layout = TextLayout(
                token_slice=slice(token_start, token_stop),
                feature_slice=slice(feature_start, feature_stop),
                vocabulary_size=column.vocabulary.size,
                terms=column.terms,
            )
            layouts.append(layout)
            token_start = token_stop
    return layouts
