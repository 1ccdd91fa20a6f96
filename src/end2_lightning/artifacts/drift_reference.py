"""The `reference` entry of bundle.json: the distribution of the training data, against which drift is measured."""

from typing import Annotated

from pydantic import Field

from end2_lightning.artifacts.result_record import ResultRecord


class NumericBins(ResultRecord):
    """The histogram of a numeric column. A value that equals an edge has a bin of its own.

    Attributes:
        feature_index: The index of the column's feature.
        edges: The increasing bin edges.
        missing_mask_index: The column's index in the mask of missing cells. If set, the last bin counts those cells.
        frequencies: The fraction of the rows in each bin.
    """

    feature_index: Annotated[int, Field(alias="feature")]
    edges: list[float]
    missing_mask_index: Annotated[int | None, Field(alias="gap_index")] = None
    frequencies: Annotated[list[float], Field(alias="shares")] = Field(default_factory=list)

    @property
    def bin_count(self) -> int:
        """The number of bins: one for each edge, for each interval, and for missing values if there are any."""
        value_bin_count = 2 * len(self.edges) + 1
        if self.missing_mask_index is None:
            return value_bin_count
        return value_bin_count + 1


class CategoryBins(ResultRecord):
    """The histogram of a categorical column. Rare and unseen categories share the last bin.

    Attributes:
        feature_indices: The index of the one-hot feature of each category that has a bin.
        frequencies: The fraction of the rows in each bin.
    """

    feature_indices: Annotated[list[int], Field(alias="flags")]
    frequencies: Annotated[list[float], Field(alias="shares")] = Field(default_factory=list)

    @property
    def bin_count(self) -> int:
        """The number of bins, including the one for rare and unseen categories."""
        return len(self.feature_indices) + 1


type ColumnBins = NumericBins | CategoryBins


class RowDigests(ResultRecord):
    """The `digests` of some of the `bucket_count` buckets into which the training file's row hashes are divided."""

    bucket_count: int
    digests: list[str]


class DriftReference(ResultRecord):
    """The distribution of the training data.

    Attributes:
        row_count: The number of independent rows behind the histograms.
        columns: The histogram of each monitored column, by name.
        row_digests: Identifies the training file, so that an evaluation on it is reported as in-sample.
        column_importance: The result of `ColumnImportance.compute_fractions`, by which drifted columns are ranked.
    """

    row_count: Annotated[int, Field(alias="rows")]
    columns: dict[str, ColumnBins]
    row_digests: RowDigests | None = None
    column_importance: dict[str, float] = Field(default_factory=dict)
