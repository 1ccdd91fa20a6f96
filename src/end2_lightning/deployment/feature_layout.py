"""The roles and the display names of the features that the OOD detector checks, for each modality."""

from dataclasses import dataclass, field

from torch import Tensor

from end2_lightning.data.arrays import RowKind
from end2_lightning.data.images import ImageKind
from end2_lightning.data.input_kind import InputKind
from end2_lightning.pretrained.text_input import TextInputKind
from end2_lightning.tabular.input_kind import TableKind

#: For tabular rows, knowledge uncertainty has a lower weight than distance, as the members often agree on outliers.
ROW_NOVELTY_WEIGHTS = (1.0, 0.45)
#: The weights of distance and of knowledge uncertainty for all other inputs.
DEFAULT_NOVELTY_WEIGHTS = (0.5, 1.0)
#: Smaller images have too few pixels to measure their sharpness.
MIN_SHARPNESS_SIZE = 16


@dataclass(frozen=True)
class FeatureLayout:
    """Describes the F features that `extract_ood_features` returns for the column checks.

    The keys of the dictionaries are stored in bundles, and appear in `ood_reason`.

    Attributes:
        numeric_indices: The index of each feature that has a range.
        date_indices: The indices of those features that are dates.
        one_hot_indices: For each categorical column, the indices of the features that indicate a known category.
        binary_indices: The indices of the features that enter distances unscaled, as 0 or 1.
        complete_column_indices: For each column that had no missing value in training, its index in the mask that
            `InputKind.unpack_arrays` returns.
        uses_hidden_features: Whether distances are measured in the network's hidden features, not in the raw rows.
        novelty_weights: The weights of distance and of knowledge uncertainty in `novelty`, tuned on validation data.
        feature_to_column: The index [F] of each feature's column, if the inputs have columns.
        column_names: The names of those columns.
    """

    numeric_indices: dict[str, int]
    date_indices: list[int] = field(default_factory=list)
    one_hot_indices: dict[str, list[int]] = field(default_factory=dict)
    binary_indices: list[int] = field(default_factory=list)
    complete_column_indices: dict[str, int] = field(default_factory=dict)
    uses_hidden_features: bool = False
    novelty_weights: tuple[float, float] = DEFAULT_NOVELTY_WEIGHTS
    feature_to_column: Tensor | None = None
    column_names: list[str] = field(default_factory=list)


def build_feature_layout(input_kind: InputKind) -> FeatureLayout:
    """Return the layout for `input_kind`. Inputs without columns are checked by their minimum and maximum."""
    extreme_indices = {"its least value": 0, "its greatest value": 1}
    match input_kind:
        case TableKind():
            return _build_table_layout(input_kind)
        case RowKind():
            return _build_row_layout(input_kind)
        case ImageKind() if has_sharpness_feature(input_kind):
            numeric_indices = extreme_indices | {"its sharpness": len(extreme_indices)}
            return FeatureLayout(numeric_indices, uses_hidden_features=True)
        case TextInputKind():
            text_indices = {"the text, as far as the model can read it,": 0}
            return FeatureLayout(
                extreme_indices, complete_column_indices=text_indices, uses_hidden_features=True
            )
        case _:
            return FeatureLayout(extreme_indices, uses_hidden_features=True)


def has_sharpness_feature(input_kind: ImageKind) -> bool:
    """Return whether the images of `input_kind` are checked for blur, which a pretrained network barely detects."""
    return min(input_kind.reader.shape[:2]) >= MIN_SHARPNESS_SIZE


def _build_row_layout(input_kind: RowKind) -> FeatureLayout:
    names = [f"feature {index}" for index in range(input_kind.row_size)]
    return FeatureLayout(
        numeric_indices={name: index for index, name in enumerate(names)},
        novelty_weights=ROW_NOVELTY_WEIGHTS,
        feature_to_column=input_kind.feature_to_column,
        column_names=names,
    )


def _build_table_layout(input_kind: TableKind) -> FeatureLayout:
    columns = input_kind.columns
    value_indices = columns.get_feature_indices("value")
    date_names = [column.name for column in columns if column.column_type == "date"]

    numeric_indices = {}
    date_indices = []
    for name, indices in value_indices.items():
        numeric_indices[f"column {name}"] = indices[0]
        if name == columns.time_column or name in date_names:
            date_indices.append(indices[0])
    for name, indices in columns.get_feature_indices("words").items():
        numeric_indices[f"the share of known words in column {name}"] = indices[0]

    frequency_indices = columns.get_feature_indices("frequency")
    one_hot_indices = {}
    for name, indices in columns.get_feature_indices("one_hot").items():
        one_hot_indices[f"column {name}"] = indices + frequency_indices.get(name, [])

    binary_indices = []
    for role in ("one_hot", "gap"):
        for indices in columns.get_feature_indices(role).values():
            binary_indices.extend(indices)

    complete_column_indices = {}
    for column_index, column in enumerate(columns):
        if column.name in value_indices and not column.has_missing_values:
            complete_column_indices[f"column {column.name}"] = column_index

    return FeatureLayout(
        numeric_indices=numeric_indices,
        date_indices=date_indices,
        one_hot_indices=one_hot_indices,
        binary_indices=binary_indices,
        complete_column_indices=complete_column_indices,
        novelty_weights=ROW_NOVELTY_WEIGHTS,
        feature_to_column=input_kind.feature_to_column,
        column_names=columns.names,
    )
