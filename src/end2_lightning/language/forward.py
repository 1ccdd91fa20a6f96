"""Run a stock causal model, and compute its logits only at the selected positions."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from end2_lightning.language.tokens import TokenInputs
from end2_lightning.pretrained.text_reader import group_by_length
from end2_lightning.utils.errors import UserError

#: A causal model of Transformers, or a PEFT model around one.
type CausalModel = Any


class TokenOutputs(NamedTuple):
    """The `logits` [n, K] at the selected positions, and the `hidden_states` [n, H] from which they were computed."""

    logits: Tensor
    hidden_states: Tensor


def get_vocabulary_size(model: CausalModel) -> int:
    """Return K, which may exceed the size of the tokenizer."""
    return model.config.get_text_config().vocab_size


def get_context_length(model: CausalModel) -> int | None:
    """Return the maximum sequence length of `model`, or None if its config states none."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def check_token_ids(token_ids: Tensor, model: CausalModel, name: str) -> None:
    """Raise `UserError` if one of `token_ids`, which the batch calls `name`, is outside the vocabulary of `model`."""
    vocabulary_size = get_vocabulary_size(model)
    invalid_ids = token_ids[(token_ids < 0) | (token_ids >= vocabulary_size)]
    if len(invalid_ids):
        raise UserError(
            f"{name} contains {int(invalid_ids[0])}; expected token IDs from 0 to {vocabulary_size - 1}. "
            "Use the model's own tokenizer.",
            code="invalid_batch",
        )


def check_sequence_length(length: int, model: CausalModel) -> None:
    """Raise `UserError` if a sequence of `length` tokens exceeds the context of `model`."""
    context_length = get_context_length(model)
    if context_length is not None and length > context_length:
        raise UserError(
            f"A sequence needs {length} positions, and the model has {context_length}. Truncate or split it.",
            code="sequence_too_long",
        )


@contextmanager
def disable_training(module: nn.Module) -> Iterator[None]:
    """Disable dropout and gradients, and afterwards restore the mode of each layer of `module`."""
    training_layers = [layer for layer in module.modules() if layer.training]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer in training_layers:
            layer.training = True


def run_causal_model(model: CausalModel, inputs: TokenInputs) -> TokenOutputs:
    """Return the outputs of `model` at the selected positions of `inputs`, on the device of `inputs`.

    Sequences of similar length share a forward pass, so that little time is spent on padding.
    """
    check_sequence_length(inputs.lengths[0], model)
    check_token_ids(inputs.input_ids, model, "input_ids")
    lengths = np.array(inputs.lengths)
    groups = []
    for row_indices in group_by_length(lengths, model.device.type):
        rows = slice(row_indices[0], row_indices[-1] + 1)  # The lengths are already sorted.
        groups.append(_run_group(model, inputs, rows))

    device = inputs.input_ids.device
    if len(groups) == 1:
        return TokenOutputs(groups[0].logits.to(device), groups[0].hidden_states.to(device))
    logits = torch.cat([group.logits for group in groups])
    hidden_states = torch.cat([group.hidden_states for group in groups])
    return TokenOutputs(logits.to(device), hidden_states.to(device))


def _run_group(model: CausalModel, inputs: TokenInputs, rows: slice) -> TokenOutputs:
    """Run one forward pass, in which the output layer receives only the selected positions.

    The model's own `forward` still computes the logits, so it applies any scaling or capping of its architecture.
    """
    lengths = torch.tensor(inputs.lengths[rows])
    length = int(lengths[0])
    attention_mask = torch.arange(length) < lengths.unsqueeze(1)
    is_selected = inputs.is_selected[rows, :length]
    selected_states = []

    def select_positions(layer: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        hidden_states = arguments[0][:, -length:]  # Prompt tuning prepends virtual tokens.
        selected_states.append(hidden_states[is_selected.to(hidden_states.device)])
        return selected_states[-1].unsqueeze(0), *arguments[1:]

    with model.get_output_embeddings().register_forward_pre_hook(select_positions):
        outputs = model(
            input_ids=inputs.input_ids[rows, :length].to(model.device),
            attention_mask=attention_mask.long().to(model.device),
            use_cache=False,
            return_dict=True,
        )
    if len(selected_states) != 1:
        raise UserError(
            f"{type(model).__name__} calls its output layer {len(selected_states)} times in a forward pass; "
            "expected once. Choose another architecture.",
            code="unsupported_pretrained_model",
        )
    return TokenOutputs(outputs.logits.squeeze(0), selected_states[0])
