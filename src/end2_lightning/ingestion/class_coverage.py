"""Split by group so that every frequent class occurs in both the training rows and the held-out rows."""

import torch
from torch import Tensor

from end2_lightning.data.dataset import Labelled
from end2_lightning.data.splitting import resolve_row_count
from end2_lightning.utils import diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.seeds import create_generator

#: A class must occur in the held-out rows if a random split is expected to hold out this many of its rows.
MIN_EXPECTED_ROW_COUNT = 3
#: It is an error if the classes that cannot be held out have more than this fraction of the rows.
MAX_MISSING_FRACTION = 0.1


def split_with_class_coverage(
    dataset: Labelled,
    class_ids: Tensor | None,
    size: int | float,
    seed: int,
    config_key: str,
) -> tuple[Tensor, Tensor]:
    """Make a stratified split, and hold out one more group for each frequent class that it misses.

    Args:
        dataset: The n rows to split. If they have timestamps, the latest are held out, regardless of class.
        class_ids: The class [n] of each row, or None if the task has no classes.
        size: The number or fraction of rows to hold out.
        seed: The seed of the split.
        config_key: The key that sets `size`, for messages and as the name of the random stream.

    Returns:
        The indices of the remaining rows, and of the held-out rows.

    Raises:
        UserError: If the classes that cannot be held out exceed `MAX_MISSING_FRACTION` of the rows.
    """
    constraints = dataset.constraints
    if class_ids is None or constraints is None or constraints.timestamps is not None:
        return dataset.splitter.split_stratified(size, seed, config_key, class_ids)

    group_ids = constraints.group_ids
    required_classes = _find_required_classes(class_ids, size)
    single_group_classes = []
    for class_id in required_classes:
        class_groups = group_ids[class_ids == class_id].unique()
        if len(class_groups) < 2:
            single_group_classes.append(class_id)
    # `split_stratified` raises a more specific error for a single group.
    if len(group_ids.unique()) > 1:
        _check_missing_classes(
            single_group_classes, class_ids, constraints.group_column, config_key
        )

    _, held_out_indices = dataset.splitter.split_stratified(size, seed, config_key, class_ids)
    is_held_out = torch.zeros(len(dataset), dtype=torch.bool)
    is_held_out[held_out_indices] = True

    missing_classes = []
    for class_id in required_classes:
        is_in_class = class_ids == class_id
        if class_id in single_group_classes or is_held_out[is_in_class].any():
            continue
        class_groups = group_ids[is_in_class].unique()
        order = torch.randperm(len(class_groups), generator=create_generator(seed, config_key))
        is_in_group = _find_removable_group(class_groups[order], group_ids, class_ids, is_held_out)
        if is_in_group is None:
            missing_classes.append(class_id)
        else:
            is_held_out |= is_in_group
    _check_missing_classes(missing_classes, class_ids, constraints.group_column, config_key)

    remaining_indices = (~is_held_out).nonzero()[:, 0]
    held_out_indices = is_held_out.nonzero()[:, 0]
    return remaining_indices, held_out_indices


def _find_required_classes(class_ids: Tensor, size: int | float) -> list[int]:
    """Return the classes of which a random sample of `size` is expected to have `MIN_EXPECTED_ROW_COUNT` rows."""
    row_count = len(class_ids)
    held_out_count = resolve_row_count(size, row_count)
    classes, class_sizes = class_ids.unique(return_counts=True)
    is_required = class_sizes * held_out_count >= MIN_EXPECTED_ROW_COUNT * row_count
    return classes[is_required].tolist()


def _find_removable_group(
    candidate_groups: Tensor,
    group_ids: Tensor,
    class_ids: Tensor,
    is_held_out: Tensor,
) -> Tensor | None:
    """Return the mask [n] of the first of `candidate_groups` whose classes all keep a training row, or None."""
    for group_id in candidate_groups:
        is_in_group = group_ids == group_id
        remaining_classes = class_ids[~is_held_out & ~is_in_group]
        if torch.isin(class_ids[is_in_group], remaining_classes).all():
            return is_in_group
    return None


def _check_missing_classes(
    missing_classes: list[int],
    class_ids: Tensor,
    group_column: str | None,
    config_key: str,
) -> None:
    """Warn about `missing_classes`, or raise if they have more than `MAX_MISSING_FRACTION` of `class_ids` [n]."""
    if not missing_classes:
        return

    is_missing = torch.isin(class_ids, torch.tensor(missing_classes))
    missing_fraction = float(is_missing.double().mean())
    class_count = len(class_ids.unique())
    group_description = "subdirectories or other groups of related rows"
    if group_column:
        group_description = f"values of {group_column!r}"

    message = (
        f"{config_key} cannot hold out {len(missing_classes):,} of the {class_count:,} classes "
        f"({missing_fraction:.0%} of the rows), because each has too few {group_description}."
    )
    hint = "Set data.test and data.validation. If the rows are independent, set data.split=random."
    if missing_fraction > MAX_MISSING_FRACTION:
        raise UserError(f"{message} {hint}", code="invalid_split")
    diagnostics.emit_warning("untested_classes", message, hint)
