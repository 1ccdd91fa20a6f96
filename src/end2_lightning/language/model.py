"""`LanguageModel`: a stock causal model and its extra head, whose outputs a `Method` interprets."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from end2_lightning.language import tokens
from end2_lightning.language.forward import (
    CausalModel,
    check_token_ids,
    disable_training,
    get_vocabulary_size,
    run_causal_model,
)
from end2_lightning.language.generation import ScoredSequences, generate_continuations
from end2_lightning.language.head import ExtraHead
from end2_lightning.language.scores import TokenScores
from end2_lightning.language.tokens import PaddedBatch, TokenInputs
from end2_lightning.losses.method import Method
from end2_lightning.utils.errors import UserError

#: The number of tokens whose distributions over the vocabulary are processed at a time.
TOKENS_PER_CHUNK = 64


class LanguageModel(nn.Module):
    """A causal language model that predicts with its uncertainty.

    Args:
        model: A causal model of Transformers, or a PEFT model around one. It is not modified.
        method: Needs K outputs, or K + 1, of which the extra head computes the last.

    Attributes:
        head: The extra head, or None if `method` needs only K outputs.
    """

    def __init__(self, model: CausalModel, method: Method) -> None:
        super().__init__()
        self.model = model
        self.method = method
        self.head: ExtraHead | None = None

        vocabulary_size = get_vocabulary_size(model)
        extra_output_count = method.output_size(vocabulary_size) - vocabulary_size
        if extra_output_count not in (0, 1) or method.uses_features or method.samples_dropout:
            raise UserError(
                f"{type(method).__name__} does not support a language model. Use method='end2_direct'.",
                code="unsupported_setting",
            )
        if extra_output_count:
            weight = model.get_output_embeddings().weight
            self.head = ExtraHead(hidden_size=weight.shape[1]).to(weight.device)

    def forward(self, inputs: TokenInputs | Tensor | Mapping[str, Any]) -> Tensor:
        """Return the outputs [n, O] at the selected positions of `TokenInputs`.

        For token IDs [B, T], or a dict with `input_ids` and `attention_mask`, return [B, T, O] with zeros at the
        padding. As in Transformers, position t predicts token t + 1.
        """
        if isinstance(inputs, TokenInputs):
            return self._compute_rows(inputs)
        if isinstance(inputs, Tensor):
            inputs = {"input_ids": inputs}
        if not isinstance(inputs, Mapping):
            raise UserError(
                "A language model reads dicts with input_ids. Pass them to TransferDataModule without unpack.",
                code="invalid_batch",
            )
        selected_inputs = tokens.select_all_tokens(self._read_batch(inputs))
        return tokens.scatter_rows(self._compute_rows(selected_inputs), selected_inputs)

    def score(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> ScoredSequences:
        """Return the uncertainties of existing text.

        Args:
            input_ids: The tokens [B, T].
            attention_mask: [B, T], 0 for padding on either side.
            labels: As in Transformers: `input_ids`, with -100 for the tokens not to score.
        """
        batch = {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}
        with disable_training(self):
            return self._score_batch(self._read_batch(batch))

    def generate(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **options: Any
    ) -> ScoredSequences:
        """Continue the prompts, and return the new tokens with their uncertainties.

        One more forward pass scores the finished sequences, so the values are right under any decoding strategy.

        Args:
            input_ids: The prompts [B, P].
            attention_mask: [B, P], 0 for padding on either side. It is required if the prompts are padded.
            **options: The options of the model's own `generate`, such as `max_new_tokens` and `do_sample`.
        """
        _check_logits_define_mean(self.method)
        prompts = self._read_batch({"input_ids": input_ids, "attention_mask": attention_mask})
        with disable_training(self):
            sequences = generate_continuations(self.model, prompts, options)
            return self._score_batch(sequences).drop_prompt(input_ids.shape[1])

    @torch.no_grad()
    def score_tokens(self, inputs: TokenInputs, labels: Tensor) -> TokenScores:
        """Return the scores of the n selected positions of `inputs`, which predict `labels` [n]."""
        check_token_ids(labels, self.model, "labels")
        outputs = self._compute_rows(inputs)
        sequence_ids = inputs.flat_indices // inputs.input_ids.shape[1]
        chunks = []
        for start in range(0, max(len(labels), 1), TOKENS_PER_CHUNK):
            rows = slice(start, start + TOKENS_PER_CHUNK)
            prediction = self.method.predict(outputs[rows])
            chunks.append(TokenScores.from_prediction(prediction, labels[rows], sequence_ids[rows]))
        return TokenScores.concatenate(chunks)

    def _compute_rows(self, inputs: TokenInputs) -> Tensor:
        logits, hidden_states = run_causal_model(self.model, inputs)
        logits = logits.to(torch.promote_types(logits.dtype, self.method.min_dtype))
        if self.head is None:
            return logits
        if self.head.training and torch.is_grad_enabled():
            self.head.update_statistics(hidden_states)
        extra_output = self.head(hidden_states).to(logits.dtype)
        return torch.cat([logits, extra_output], -1)

    def _score_batch(self, batch: PaddedBatch) -> ScoredSequences:
        inputs, labels = tokens.select_labeled_tokens(batch)
        scores = self.score_tokens(inputs, labels)
        rows = {"log_probabilities": scores.log_probabilities, **scores.get_uncertainties()}
        if scores.knowledge is not None:
            rows["data"] = scores.total - scores.knowledge
        dense = {name: tokens.scatter_rows(values, inputs) for name, values in rows.items()}
        mask = batch.labels != tokens.IGNORE_INDEX
        scored_tokens = torch.where(mask, batch.labels, batch.input_ids)
        return ScoredSequences(batch.input_ids, scored_tokens, mask, **dense)

    def _read_batch(self, batch: Mapping[str, Any]) -> PaddedBatch:
        padded_batch = PaddedBatch.from_mapping(batch)
        return PaddedBatch._make(tensor.to(self.model.device) for tensor in padded_batch)


def wrap_language_model(net: CausalModel, method: Method, class_count: int) -> LanguageModel:
    """Check the arguments `net` and `classes` of a LightningModule, and return its `LanguageModel`."""
    if hasattr(net, "_orig_mod") or net._compiled_call_impl is not None:
        raise UserError(
            "net is a compiled language model, whose output layer cannot be limited to the scored tokens. "
            "Compile only its decoder, as in net.get_decoder().compile().",
            code="unsupported_setting",
        )
    vocabulary_size = get_vocabulary_size(net)
    if class_count != vocabulary_size:
        raise UserError(
            f"net is a language model with {vocabulary_size} logits, and classes has {class_count}. "
            "Pass classes=net.config.vocab_size.",
            code="output_shape_mismatch",
        )
    return LanguageModel(net, method)


def _check_logits_define_mean(method: Method) -> None:
    """Raise `UserError` unless the mean of `method` is the softmax of the logits, from which Transformers decodes."""
    class_count = 3
    outputs = torch.linspace(-1, 1, method.output_size(class_count), dtype=torch.float64)
    mean = method.predict(outputs.unsqueeze(0)).mean
    if not torch.allclose(mean, outputs[:class_count].softmax(-1), atol=1e-6):
        raise UserError(
            f"{type(method).__name__} cannot generate, because its mean is not the softmax of the logits. "
            "Use method='end2_direct'.",
            code="unsupported_setting",
        )
