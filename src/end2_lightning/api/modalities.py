"""The modality-specific defaults and conversions of `distill` and the estimators."""

from typing import Any

import numpy as np
from torch import Generator

from end2_lightning.data.images import ImageKind
from end2_lightning.data.input_kind import InputKind, Modality
from end2_lightning.data.numpy_files import is_channels_first
from end2_lightning.data.sources import Source
from end2_lightning.data.synthetic_rows import synthesize_frame
from end2_lightning.pretrained.text_input import TextInputKind
from end2_lightning.tabular.input_kind import TableKind

#: The choice of the config group `data` that an estimator starts from.
ESTIMATOR_DATA_CHOICES: dict[Modality, str] = {
    "array": "arrays",
    "image": "arrays",
    "table": "table",
    "text": "text",
}

#: The overrides that `distill` starts from.
DISTILL_OVERRIDES: dict[Modality, tuple[str, ...]] = {
    "array": ("data=arrays",),
    "image": ("data=arrays", "net=convnet"),
    # A user's members distinguish `A` from `a`, so their student must too.
    "table": ("data=arrays", "data.exact_categories=true"),
    "text": ("data=text",),
}


def synthesize_member_inputs(
    input_kind: InputKind,
    template: Any,
    inputs: Source,
    row_count: int,
    generator: Generator,
    near_share: float,
) -> Any:
    """Generate synthetic inputs in the form that a user's own members take.

    Args:
        input_kind: The input kind.
        template: Training inputs in that form: a DataFrame, a list of texts or an array.
        inputs: The raw training rows.
        row_count: The number of inputs to generate.
        generator: The random number generator.
        near_share: The fraction of the inputs that stay close to training rows.
    """
    if isinstance(input_kind, TableKind):
        category_names = [
            column.name for column in input_kind.columns if column.column_type == "category"
        ]
        return synthesize_frame(
            template, category_names, inputs.sample, row_count, generator, near_share
        )
    if isinstance(input_kind, TextInputKind):
        return input_kind.synthesise(inputs, row_count, generator, near_share).texts
    array = input_kind.synthesise(inputs, row_count, generator, near_share)[:].numpy()
    shape = np.shape(template)
    if isinstance(input_kind, ImageKind) and is_channels_first(shape):
        array = np.moveaxis(array, -1, 1)
    return array.reshape(-1, *shape[1:])
