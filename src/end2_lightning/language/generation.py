"""The results of scoring and of generating sequences, and the call of a Transformers model's `generate`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from end2_lightning.language.forward import CausalModel, check_sequence_length, check_token_ids
from end2_lightning.language.tokens import IGNORE_INDEX, PaddedBatch
from end2_lightning.utils.errors import UserError

#: With these options of `generate`, the returned tokens would not show where each sequence ends.
UNSUPPORTED_OPTIONS = (
    "inputs_embeds",
    "return_dict_in_generate",
    "stop_strings",
    "stopping_criteria",
)


@dataclass(frozen=True)
class ScoredSequences:
    """Sequences with the uncertainties of each token and of each sequence, in nats.

    A token's values describe the distribution that predicted it, before any sampling temperature or truncation. They
    are 0 where `mask` is False. A sequence's value is the mean over its L scored tokens:

        sequence_total = (1 / L) Σ_l H[P(y_l | y_<l)]
        sequence_knowledge = (1 / L) Σ_l I[y_l, member | y_<l]
        sequence_nll = −(1 / L) ln P(y)

    The first two are length-normalized chain-rule estimates from one hypothesis, and the last is the joint-sequence
    estimate of the entropy. Average them over `num_return_sequences` samples to estimate a prompt's uncertainty.

    Attributes:
        sequences: The whole sequences. After `generate`, they start with the left-padded prompts.
        tokens: The tokens [B, L] that the other fields describe. After `generate`, these are the new tokens.
        mask: [B, L], whether a token is scored. Padding is not, nor is anything after an end-of-sequence token.
        log_probabilities: The log probability [B, L] of each token.
        total: The total uncertainty [B, L].
        data: The data uncertainty [B, L], or None if the model cannot decompose its uncertainty.
        knowledge: The knowledge uncertainty [B, L], or None if `data` is None.

    Reference:
        Malinin and Gales (2021), "Uncertainty Estimation in Autoregressive Structured Prediction".
    """

    sequences: Tensor
    tokens: Tensor
    mask: Tensor
    log_probabilities: Tensor
    total: Tensor
    data: Tensor | None = None
    knowledge: Tensor | None = None

    @property
    def sequence_nll(self) -> Tensor:
        """The negative log-likelihood per token, [B]. Like the uncertainties, it is NaN without scored tokens."""
        return -self._average_tokens(self.log_probabilities)

    @property
    def sequence_total(self) -> Tensor:
        """The total uncertainty per token, [B]."""
        return self._average_tokens(self.total)

    @property
    def sequence_data(self) -> Tensor | None:
        """The data uncertainty per token, [B]."""
        return None if self.data is None else self._average_tokens(self.data)

    @property
    def sequence_knowledge(self) -> Tensor | None:
        """The knowledge uncertainty per token, [B]."""
        return None if self.knowledge is None else self._average_tokens(self.knowledge)

    def drop_prompt(self, prompt_length: int) -> ScoredSequences:
        """Return a copy without the first `prompt_length` tokens, except in `sequences`."""
        tensors = {name: tensor[:, prompt_length:] for name, tensor in self._get_tensors().items()}
        tensors["sequences"] = self.sequences
        return ScoredSequences(**tensors)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> ScoredSequences:
        """Return a copy on `device`. Lightning passes `non_blocking`, which is ignored."""
        tensors = {name: tensor.to(device) for name, tensor in self._get_tensors().items()}
        return ScoredSequences(**tensors)

    def _get_tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    def _average_tokens(self, values: Tensor) -> Tensor:
        return values.sum(1) / self.mask.sum(1)


def generate_continuations(
    model: CausalModel, prompts: PaddedBatch, options: dict[str, Any]
) -> PaddedBatch:
    """Continue `prompts` [B, P] with `model.generate(**options)`.

    Returns:
        The sequences, `num_return_sequences` for each prompt. Only the new tokens, from column P, have labels.
    """
    config = options.get("generation_config", model.generation_config)
    for name in UNSUPPORTED_OPTIONS:
        value = options.get(name, getattr(config, name, None))
        if value is not None and value is not False:
            raise UserError(
                f"generate does not support {name}. Omit it, or list the tokens that end a sequence as eos_token_id.",
                code="unsupported_setting",
            )
    prompt_lengths = prompts.attention_mask.sum(1)
    if not prompt_lengths.all():
        raise UserError(
            "A prompt is empty. Start it with the tokenizer's BOS token.", code="invalid_batch"
        )
    check_token_ids(prompts.input_ids[prompts.attention_mask], model, "input_ids")
    new_token_count = options.get("max_new_tokens", config.max_new_tokens)
    if new_token_count is not None:
        check_sequence_length(int(prompt_lengths.max()) + new_token_count - 1, model)

    # A decoder continues from the last column, so the padding must be on the left.
    prompt_mask, columns = prompts.attention_mask.byte().sort(dim=1, stable=True)
    input_ids = prompts.input_ids.gather(1, columns)
    sequences = model.generate(input_ids=input_ids, attention_mask=prompt_mask.long(), **options)

    new_tokens = sequences[:, input_ids.shape[1] :]
    eos_token_id = options.get("eos_token_id", config.eos_token_id)
    if eos_token_id is None:
        eos_token_id = model.generation_config.eos_token_id
    new_mask = _find_tokens_until_end(new_tokens, eos_token_id)
    prompt_mask = prompt_mask.bool().repeat_interleave(len(sequences) // len(input_ids), 0)
    is_labeled = torch.cat([torch.zeros_like(prompt_mask), new_mask], 1)
    return PaddedBatch(
        input_ids=sequences,
        attention_mask=torch.cat([prompt_mask, new_mask], 1),
        labels=sequences.masked_fill(~is_labeled, IGNORE_INDEX),
    )


def _find_tokens_until_end(tokens: Tensor, eos_token_id: int | list[int] | None) -> Tensor:
    """Return the mask [B, L] of the `tokens` up to and including each row's first end-of-sequence token."""
    if eos_token_id is None:
        return torch.ones_like(tokens, dtype=torch.bool)
    is_end = torch.isin(tokens, torch.as_tensor(eos_token_id, device=tokens.device)).long()
    earlier_end_counts = is_end.cumsum(1) - is_end
    return earlier_end_counts == 0
