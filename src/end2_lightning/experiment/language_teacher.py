"""Run the models of `data=language` over a split, and cache the teacher's targets and every model's scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from end2_lightning.cache.keys import CacheKey
from end2_lightning.cache.store import CacheEntry
from end2_lightning.experiment.language_plan import LanguagePlan
from end2_lightning.experiment.language_training import TrainedAdapter
from end2_lightning.language.members import LanguageEnsemble
from end2_lightning.language.scores import TokenScores
from end2_lightning.language.targets import score_ensemble
from end2_lightning.language.texts import TokenizedTexts
from end2_lightning.language.tokens import PaddedBatch, TokenInputs, select_labeled_tokens
from end2_lightning.losses.top_k import TopKSummary, summarize_members
from end2_lightning.utils import console

# Increment it when a code change alters the targets or the scores.
OUTPUTS_VERSION = 1
#: The tokens of one forward pass, by device type. Their logits take 0.2 MB each, with GPT-2's vocabulary.
BATCH_TOKENS = {"cpu": 256, "cuda": 2048}
#: An interrupted run loses the targets of at most this many texts.
TEXTS_PER_ENTRY = 256


class TokenBatch:
    """Texts of one split on the device.

    Attributes:
        inputs: Selects the n positions that predict a token.
        labels: Those tokens [n].
        token_indices: Their indices [n] in the split's `token_ids`, on the CPU.
        text_indices: The text [n] of each, on the CPU.
    """

    inputs: TokenInputs

    def __init__(self, texts: TokenizedTexts, indices: Tensor, device: torch.device) -> None:
        batch = texts.build_batch(indices)
        padded_batch = PaddedBatch.from_mapping({name: batch[name].to(device) for name in batch})
        self.inputs, self.labels = select_labeled_tokens(padded_batch)
        flat_indices = self.inputs.flat_indices.cpu()
        self.token_indices = batch["token_indices"].flatten()[flat_indices]
        self.text_indices = indices[flat_indices // batch["input_ids"].shape[1]]


class LanguageTeacher:
    """The trained `members` of `plan`. Their one base model is loaded only if a result is not in the cache."""

    def __init__(self, plan: LanguagePlan, members: Sequence[TrainedAdapter]) -> None:
        self.plan = plan
        self.members = list(members)
        self.targets_key = _build_key(plan, "train", self.members, top_k=plan.top_k)

    @cached_property
    def _ensemble(self) -> LanguageEnsemble:
        member_weights = [member.adapter_weights for member in self.members]
        ensemble = self.plan.member_spec.build_ensemble(member_weights)
        ensemble.move_to(self.plan.hardware.device)
        return ensemble

    def release_memory(self) -> None:
        """Unload the base model."""
        vars(self).pop("_ensemble", None)

    def load_targets(self) -> Tensor:
        """Return the students' targets, with one row for each training token. A text's first token has zeros."""
        texts = self.plan.splits["train"]
        directory = self.plan.cache.get_directory("outputs", self.targets_key)
        targets = None
        with console.create_progress_bar("Computing the teacher's targets", len(texts)) as bar:
            for index, text_indices in enumerate(torch.arange(len(texts)).split(TEXTS_PER_ENTRY)):
                entry = directory.get_or_compute(str(index), partial(self._summarize, text_indices))
                tensors = dict(entry.tensors)
                token_indices = tensors.pop("token_indices")
                rows = self.plan.method.top_k_targets(TopKSummary(**tensors))
                if targets is None:
                    targets = rows.new_zeros(len(texts.token_ids), rows.shape[1])
                targets[token_indices] = rows
                bar.update(len(text_indices))
        self.release_memory()
        assert targets is not None
        return targets

    def score_split(self, split_name: str) -> list[TokenScores]:
        """Return the scores of the ensemble, and then those of each member."""
        key = _build_key(self.plan, split_name, self.members)
        return _score_split(self.plan, split_name, key, self._score_batch)

    def _summarize(self, text_indices: Tensor) -> CacheEntry:
        chunks = []
        for batch in _iterate_batches(self.plan, "train", text_indices):
            summary = summarize_members(
                self._ensemble.iterate_logits(batch.inputs), self.plan.top_k
            )
            chunk = {name: tensor.cpu() for name, tensor in vars(summary).items()}
            chunks.append(chunk | {"token_indices": batch.token_indices})
        tensors = {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}
        return CacheEntry(tensors, {})

    def _score_batch(self, batch: TokenBatch) -> list[TokenScores]:
        member_scores = []

        def iterate_logits() -> Iterator[Tensor]:
            for logits in self._ensemble.iterate_logits(batch.inputs):
                scores = score_ensemble([logits], batch.labels, batch.text_indices)
                member_scores.append(replace(scores, knowledge=None))
                yield logits

        ensemble_scores = score_ensemble(iterate_logits(), batch.labels, batch.text_indices)
        return [ensemble_scores, *member_scores]


def score_adapter(
    plan: LanguagePlan, adapter: TrainedAdapter, split_names: Sequence[str]
) -> dict[str, TokenScores]:
    """Return the scores of a student or a control, for each of `split_names`."""
    get_model = cache(lambda: adapter.build_model().to(plan.hardware.device))

    def score_batch(batch: TokenBatch) -> list[TokenScores]:
        scores = get_model().score_tokens(batch.inputs, batch.labels)
        return [replace(scores, sequence_ids=batch.text_indices)]

    split_scores = {}
    for split_name in split_names:
        key = _build_key(plan, split_name, adapter)
        (split_scores[split_name],) = _score_split(plan, split_name, key, score_batch)
    return split_scores


def _build_key(plan: LanguagePlan, split_name: str, models: object, **options: object) -> CacheKey:
    return CacheKey(
        "language_outputs",
        version=OUTPUTS_VERSION,
        texts=plan.splits[split_name],
        models=models,
        device=plan.hardware.device.type,
        **options,
    )


def _iterate_batches(plan: LanguagePlan, split_name: str, indices: Tensor) -> Iterator[TokenBatch]:
    """Yield the texts `indices` in batches of similar length and of about `BATCH_TOKENS` tokens."""
    texts = plan.splits[split_name]
    device = plan.hardware.device
    lengths, order = texts.offsets.diff()[indices].sort(stable=True)
    batch_ids = lengths.cumsum(0) // BATCH_TOKENS[device.type]
    _, batch_sizes = batch_ids.unique_consecutive(return_counts=True)
    for batch_indices in indices[order].split(batch_sizes.tolist()):
        yield TokenBatch(texts, batch_indices, device)


def _score_split(
    plan: LanguagePlan,
    split_name: str,
    key: CacheKey,
    score_batch: Callable[[TokenBatch], list[TokenScores]],
) -> list[TokenScores]:
    """Return the scores of each model of `score_batch`, from the cache if possible. All have the same token order."""

    def compute_entry() -> CacheEntry:
        indices = torch.arange(len(plan.splits[split_name]))
        batch_scores = []
        with console.create_progress_bar(f"Scoring the {split_name} texts", len(indices)) as bar:
            for batch in _iterate_batches(plan, split_name, indices):
                batch_scores.append([scores.move_to_cpu() for scores in score_batch(batch)])
                bar.update(len(batch.inputs.lengths))
        tensors = {}
        for index, chunks in enumerate(zip(*batch_scores, strict=True)):
            for name, tensor in TokenScores.concatenate(chunks).get_tensors().items():
                tensors[f"{index}/{name}"] = tensor
        return CacheEntry(tensors, {"model_count": len(batch_scores[0])})

    entry = plan.cache.get_directory("outputs", key).get_or_compute("scores", compute_entry)
    model_tensors: list[dict[str, Tensor]] = [{} for _ in range(entry.metadata["model_count"])]
    for full_name, tensor in entry.tensors.items():
        index, name = full_name.split("/")
        model_tensors[int(index)][name] = tensor
    return [TokenScores(**tensors) for tensors in model_tensors]
