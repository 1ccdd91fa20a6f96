"""Convert the padded batches of Transformers to one row for each predicted token."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from end2_lightning.utils.errors import UserError

#: The label that Transformers excludes from its loss.
IGNORE_INDEX = -100


class PaddedBatch(NamedTuple):
    """A validated batch in the user's layout, with padding on either side.

    Attributes:
        input_ids: The tokens [B, T].
        attention_mask: [B, T], False for padding.
        labels: The label [B, T] of each token, unshifted as in Transformers. Unscored tokens have `IGNORE_INDEX`.
    """

    input_ids: Tensor
    attention_mask: Tensor
    labels: Tensor

    @classmethod
    def from_mapping(
        cls, batch: Mapping[str, Any], ignore_index: int = IGNORE_INDEX
    ) -> PaddedBatch:
        """Read `input_ids` and the optional `attention_mask` and `labels`, whose default is `input_ids`.

        Raises:
            UserError: If the tensors are not integers of one shape [B, T], or if several sequences share a row.
        """
        input_ids = _get_token_tensor(batch, "input_ids")
        attention_mask = torch.ones_like(input_ids, dtype=torch.bool)
        if batch.get("attention_mask") is not None:
            attention_mask = _get_token_tensor(batch, "attention_mask", input_ids.shape).bool()
        labels = input_ids
        if batch.get("labels") is not None:
            labels = _get_token_tensor(batch, "labels", input_ids.shape)

        if batch.get("position_ids") is not None:
            position_ids = _get_token_tensor(batch, "position_ids", input_ids.shape)
            is_adjacent = attention_mask[:, 1:] & attention_mask[:, :-1]
            if (position_ids.diff()[is_adjacent] != 1).any():
                raise UserError(
                    "position_ids restart within a row, as in packed sequences. Pad each sequence in its own row.",
                    code="invalid_batch",
                )

        # No token precedes the first one, so nothing predicts it.
        has_context = attention_mask & (attention_mask.cumsum(1) > 1)
        is_unscored = ~has_context | (labels == ignore_index)
        return cls(input_ids, attention_mask, labels.masked_fill(is_unscored, IGNORE_INDEX))


class TokenInputs(NamedTuple):
    """The input of a forward pass: right-padded sequences by decreasing length, and the positions to return.

    With right padding, no output depends on the padding or on how an architecture numbers its positions.

    Attributes:
        input_ids: The tokens [B, T].
        lengths: The number of tokens that each sequence needs, which ends at its last selected position.
        is_selected: [B, T], whether the output at a position is returned. n elements are True.
        flat_indices: For each of the n outputs, its token's index in the user's flattened batch.
    """

    input_ids: Tensor
    lengths: list[int]
    is_selected: Tensor
    flat_indices: Tensor


def select_labeled_tokens(batch: PaddedBatch) -> tuple[TokenInputs, Tensor]:
    """Return the inputs whose n outputs predict the scored tokens of `batch`, and the labels [n] of those tokens.

    As in Transformers, the output at a token predicts the label of the next token.

    >>> batch = {"input_ids": torch.tensor([[0, 7, 8, 9]]), "attention_mask": torch.tensor([[0, 1, 1, 1]])}
    >>> inputs, labels = select_labeled_tokens(PaddedBatch.from_mapping(batch))
    >>> inputs.input_ids[inputs.is_selected], labels
    (tensor([7, 8]), tensor([8, 9]))
    """
    inputs = _align_tokens(batch, batch.labels != IGNORE_INDEX, offset=1)
    return inputs, batch.labels.flatten()[inputs.flat_indices]


def select_all_tokens(batch: PaddedBatch) -> TokenInputs:
    """Return the inputs that select the output at every token of `batch` that is not padding."""
    return _align_tokens(batch, batch.attention_mask, offset=0)


def scatter_rows(rows: Tensor, inputs: TokenInputs) -> Tensor:
    """Return `rows` [n, ...] in the user's layout [B, T, ...], with zeros at the other positions."""
    dense = rows.new_zeros(inputs.input_ids.numel(), *rows.shape[1:])
    dense = dense.index_copy(0, inputs.flat_indices, rows)
    return dense.unflatten(0, inputs.input_ids.shape)


def pad_items(
    items: list[Mapping[str, Any]], ignore_index: int = IGNORE_INDEX
) -> dict[str, Tensor]:
    """Collate the `items` of a Dataset, each with `input_ids` of its own length, into a right-padded batch."""
    rows = []
    for item in items:
        row = {}
        for name in ("input_ids", "attention_mask", "labels", "position_ids"):
            if item.get(name) is not None:
                row[name] = torch.as_tensor(item[name]).unsqueeze(0)
        rows.append(PaddedBatch.from_mapping(row, ignore_index))
    batch = concatenate_padded_batches(rows)
    labels = batch.labels.masked_fill(batch.labels == IGNORE_INDEX, ignore_index)
    return batch._replace(labels=labels)._asdict()


def concatenate_padded_batches(batches: list[PaddedBatch]) -> PaddedBatch:
    """Concatenate the rows of `batches`, after padding them on the right to one length."""
    length = max(batch.input_ids.shape[1] for batch in batches)
    padding_values = {"input_ids": 0, "attention_mask": False, "labels": IGNORE_INDEX}
    tensors = {}
    for name, value in padding_values.items():
        padded_tensors = []
        for batch in batches:
            tensor = getattr(batch, name)
            padding = (0, length - tensor.shape[1])
            padded_tensors.append(functional.pad(tensor, padding, value=value))
        tensors[name] = torch.cat(padded_tensors)
    return PaddedBatch(**tensors)


def _align_tokens(batch: PaddedBatch, is_target: Tensor, offset: int) -> TokenInputs:
    """Move the padding to the right, and select the position `offset` tokens before each of `is_target` [B, T]."""
    row_count, length = batch.input_ids.shape
    device = batch.input_ids.device
    columns = batch.attention_mask.logical_not().byte().argsort(dim=1, stable=True)
    source_indices = columns + length * torch.arange(row_count, device=device).unsqueeze(1)
    target_indices = source_indices.roll(-offset, 1)
    # The roll moves the first token to the end. With an offset, that token is never a target.
    is_selected = is_target.flatten()[target_indices]

    token_counts = torch.arange(1, length + 1, device=device)
    lengths = (is_selected * token_counts).amax(1).clamp(min=1)
    lengths, order = lengths.sort(descending=True, stable=True)
    input_ids = batch.input_ids.masked_fill(~batch.attention_mask, 0)
    is_selected = is_selected[order]
    return TokenInputs(
        input_ids=input_ids.flatten()[source_indices[order]],
        lengths=lengths.tolist(),
        is_selected=is_selected,
        flat_indices=target_indices[order][is_selected],
    )


def _get_token_tensor(
    batch: Mapping[str, Any], name: str, expected_shape: torch.Size | None = None
) -> Tensor:
    """Return `batch[name]` as int64 [B, T]."""
    tensor = batch.get(name)
    if not isinstance(tensor, Tensor):
        raise UserError(
            f"The batch's {name} is a {type(tensor).__name__}; expected a tensor [B, T]. "
            "Call the tokenizer with padding=True and return_tensors='pt'.",
            code="invalid_batch",
        )
    shape = tuple(tensor.shape)
    if tensor.ndim != 2 or tensor.numel() == 0 or expected_shape not in (None, tensor.shape):
        raise UserError(
            f"The batch's {name} has the shape {shape}; expected one value for each token, [B, T].",
            code="invalid_batch",
        )
    if tensor.is_floating_point() and name != "attention_mask":
        raise UserError(
            f"The batch's {name} has the dtype {tensor.dtype}; expected integers.",
            code="invalid_batch",
        )
    return tensor.long()
