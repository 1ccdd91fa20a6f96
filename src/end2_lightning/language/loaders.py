"""The `LoaderProvider`s for batches of `input_ids`, which compute each step's targets and each epoch's metrics."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, cast

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import move_data_to_device
from pytorch_lightning.utilities.types import EVAL_DATALOADERS, TRAIN_DATALOADERS
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from end2_lightning.data.batch import Batch
from end2_lightning.data.loader_providers import TokenProvider, build_missing_test_set_error
from end2_lightning.data.streams import is_stream
from end2_lightning.data.targets import TargetConsumer, compute_module_scalars
from end2_lightning.data.user_datasets import get_ood_sources, read_first_item
from end2_lightning.data.user_loaders import LoaderConfig
from end2_lightning.language import scores, tokens
from end2_lightning.language.forward import check_token_ids
from end2_lightning.language.members import LanguageEnsemble
from end2_lightning.language.model import LanguageModel
from end2_lightning.language.scores import TokenScores
from end2_lightning.language.targets import (
    compute_label_targets,
    compute_teacher_targets,
    score_ensemble,
)
from end2_lightning.language.tokens import PaddedBatch, TokenInputs
from end2_lightning.utils import diagnostics
from end2_lightning.utils.errors import UserError


class LanguageModule(TargetConsumer, Protocol):
    """What a provider reads from a LightningModule."""

    @property
    def language_model(self) -> LanguageModel | None: ...


class TokenBatchProvider(TokenProvider):
    """Finishes and scores the batches of a language model. A module uses it directly with plain DataLoaders.

    Attributes:
        ensemble: The teacher, if there is one.
    """

    def __init__(self, ensemble: LanguageEnsemble | None = None) -> None:
        self.ensemble = ensemble
        self._student_scores: dict[int, list[TokenScores]] = defaultdict(list)
        self._teacher_scores: dict[int, list[TokenScores]] = defaultdict(list)
        self._sequence_count = 0

    def finish_batch(self, batch: Any, module: TargetConsumer) -> Batch:
        """Return a `Batch` with one row for each scored token of `batch` and of any auxiliary sequences."""
        language_model = _get_language_model(module)
        padded_batch = _read_batch(batch, module)
        labeled_token_count = padded_batch.input_ids.numel()
        auxiliary_batch = self.read_auxiliary_batch(module)
        if auxiliary_batch is not None:
            row_count = len(padded_batch.input_ids)
            device = padded_batch.input_ids.device
            rows = PaddedBatch._make(tensor[:row_count].to(device) for tensor in auxiliary_batch)
            padded_batch = tokens.concatenate_padded_batches([padded_batch, rows])
            labeled_token_count = row_count * padded_batch.input_ids.shape[1]

        inputs, labels = tokens.select_labeled_tokens(padded_batch)
        check_token_ids(labels, language_model.model, "labels")
        scalars = compute_module_scalars(module)
        if language_model.method.uses_teacher:
            targets = self.compute_targets(batch, inputs, language_model, scalars.temperature)
        else:
            targets = compute_label_targets(language_model, labels)
        return Batch(
            inputs=inputs,
            labels=labels,
            is_auxiliary=inputs.flat_indices >= labeled_token_count,
            targets=targets,
            temperature=scalars.temperature,
            progress=scalars.progress,
            row_weight=1 / max(len(labels), 1),
        )

    def read_auxiliary_batch(self, module: TargetConsumer) -> PaddedBatch | None:
        """Return the next batch of auxiliary sequences, or None if `module` trains without any."""
        return None

    def compute_targets(
        self, batch: Any, inputs: TokenInputs, student: LanguageModel, temperature: float
    ) -> Tensor:
        """Return the teacher's targets [n, ...] for `inputs`, which were selected from the loader's `batch`."""
        if self.ensemble is None:
            raise UserError(
                f"{type(student.method).__name__} learns from an ensemble. Pass a teacher to TransferDataModule.",
                code="missing_teacher",
            )
        return compute_teacher_targets(student, self.ensemble.iterate_logits(inputs), temperature)

    def score_batch(self, batch: Any, module: TargetConsumer, dataloader_idx: int) -> None:
        padded_batch = _read_batch(batch, module)
        inputs, labels = tokens.select_labeled_tokens(padded_batch)
        student_scores = _get_language_model(module).score_tokens(inputs, labels)
        sequence_ids = student_scores.sequence_ids + self._sequence_count
        self._sequence_count += len(padded_batch.input_ids)
        student_scores = replace(student_scores, sequence_ids=sequence_ids)
        self._student_scores[dataloader_idx].append(student_scores.move_to_cpu())

        is_ood = dataloader_idx > 0 and bool(self.ood_names)
        if self.ensemble is not None and not is_ood:
            member_logits = self.ensemble.iterate_logits(inputs)
            teacher_scores = score_ensemble(member_logits, labels, sequence_ids)
            self._teacher_scores[dataloader_idx].append(teacher_scores.move_to_cpu())

    def pop_metrics(self, trainer: pl.Trainer) -> dict[str, float]:
        students = _gather_scores(self._student_scores, trainer.world_size)
        teachers = _gather_scores(self._teacher_scores, trainer.world_size)
        self._student_scores.clear()
        self._teacher_scores.clear()

        ood_scores = {}
        for index, name in enumerate(self.ood_names, start=1):
            if index in students:
                ood_scores[name] = students.pop(index)
        metrics: dict[str, float] = {}
        for index, student in students.items():
            loader_metrics = scores.compute_token_metrics(student)
            if index in teachers:
                loader_metrics |= scores.compute_token_fidelity(student, teachers[index])
            suffix = f"/dataloader_idx_{index}" if len(students) > 1 else ""
            metrics |= {name + suffix: value for name, value in loader_metrics.items()}

        if ood_scores and 0 in students:
            ood_scores["ood"] = TokenScores.concatenate(list(ood_scores.values()))
            for set_name, ood in ood_scores.items():
                suffix = set_name.removeprefix("ood")
                detection = scores.compute_sequence_detection(students[0], ood)
                metrics |= {name + suffix: value for name, value in detection.items()}
        # A rank correlation is undefined without variance, and is dropped. A NaN in the NLL must be reported.
        return {
            name: value
            for name, value in metrics.items()
            if name.startswith("nll") or not math.isnan(value)
        }


class LanguageLoaderProvider(TokenBatchProvider):
    """Provides the loaders of a `TransferDataModule` whose batches, or items, are dicts with `input_ids`.

    Args:
        config: The `TransferDataModule`.
        sources: Its arguments `train`, `val`, `test` and `auxiliary`, by name. Those that are None are omitted.
        ood: Its argument `ood`.
    """

    def __init__(self, config: LoaderConfig, sources: Mapping[str, Any], ood: Any) -> None:
        if config.cache is not None or config.kind != "logits":
            raise UserError(
                "cache and kind do not apply to language models, whose members run on each batch. Omit them, or "
                "use data=language on the command line, which caches the targets.",
                code="unsupported_setting",
            )
        super().__init__()
        self.config = config
        ood_sources = get_ood_sources(ood)
        self._ood_names = list(ood_sources)
        self._sources = {name: source for name, source in sources.items() if source is not None}
        self._sources |= ood_sources
        self._auxiliary_batches: Iterator[Any] = iter(())
        self._ignore_index = tokens.IGNORE_INDEX
        for name, source in self._sources.items():
            if isinstance(source, Iterator):
                raise UserError(
                    f"{name} is an iterator, which can be read only once. Pass a DataLoader.",
                    code="unsupported_dataset",
                )

    @property
    def ood_names(self) -> Sequence[str]:
        return self._ood_names

    def setup(self, trainer: pl.Trainer, stage: str) -> None:
        module = cast(TargetConsumer, trainer.lightning_module)
        student = _get_language_model(module)
        self._ignore_index = module.get_target_spec().ignore_index
        if self.config.teacher is None or stage == "predict":
            return
        self.ensemble = LanguageEnsemble(self.config.teacher)
        self.ensemble.check_student(student.model)
        self.ensemble.move_to(trainer.strategy.root_device)
        if stage == "fit" and len(self.ensemble) == 1 and student.method.family == "end2":
            diagnostics.emit_warning(
                "single_member",
                "teacher has one member, so there is no knowledge uncertainty to learn.",
                "Load each member as an adapter with its own adapter_name.",
            )

    def teardown(self, stage: str) -> None:
        self._auxiliary_batches = iter(())

    def build_train_loader(self) -> TRAIN_DATALOADERS:
        return self._build_loader("train", shuffle=True)

    def build_validation_loaders(self) -> EVAL_DATALOADERS:
        if "val" not in self._sources:
            return []
        return self._build_evaluation_loaders("val")

    def build_test_loaders(self) -> EVAL_DATALOADERS:
        return self._build_evaluation_loaders("test")

    def build_predict_loader(self) -> EVAL_DATALOADERS:
        return self._build_loader("test")

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        return move_data_to_device(batch, device)

    def read_auxiliary_batch(self, module: TargetConsumer) -> PaddedBatch | None:
        if "auxiliary" not in self._sources or not module.get_target_spec().method.uses_auxiliary:
            return None
        batch = next(self._auxiliary_batches, None)
        if batch is None:
            loader = self._build_loader("auxiliary", shuffle=True)
            if isinstance(getattr(loader, "sampler", None), DistributedSampler):
                loader.sampler.set_epoch(module.global_step)
            self._auxiliary_batches = iter(loader)
            batch = next(self._auxiliary_batches, None)
        return _read_batch(batch, module)

    def _build_evaluation_loaders(self, split_name: str) -> EVAL_DATALOADERS:
        if not self.ood_names:
            return self._build_loader(split_name)
        return [self._build_loader(name) for name in (split_name, *self.ood_names)]

    def _build_loader(self, split_name: str, shuffle: bool = False) -> Any:
        """Return a user's loader unchanged, or a loader that pads the items of a Dataset."""
        if split_name not in self._sources:
            raise build_missing_test_set_error()
        source = self._sources[split_name]
        if yields_batches(source):
            return source

        sampler: DistributedSampler[Any] | None = None
        if shuffle and not is_stream(source):
            trainer = self.config.trainer
            world_size = 1 if trainer is None else trainer.world_size
            rank = 0 if trainer is None else trainer.global_rank
            sampler = DistributedSampler(source, world_size, rank, seed=self.config.seed)
        return DataLoader(
            source,
            batch_size=self.config.batch_size,
            sampler=sampler,
            num_workers=self.config.num_workers,
            collate_fn=partial(tokens.pad_items, ignore_index=self._ignore_index),
        )


def yields_batches(source: Any) -> bool:
    """Return whether `source` yields padded batches [B, T], and not single sequences."""
    if isinstance(source, DataLoader):
        return True
    if is_stream(source) and not isinstance(source, IterableDataset):
        return True
    first_item = read_first_item(source)
    if not isinstance(first_item, Mapping):
        return True  # The first step then reports the invalid batch.
    return torch.as_tensor(first_item.get("input_ids", ())).ndim == 2


def _read_batch(batch: object, module: TargetConsumer) -> PaddedBatch:
    if not isinstance(batch, Mapping):
        raise UserError(
            f"A batch is a {type(batch).__name__}; expected a dict with input_ids, attention_mask and labels.",
            code="invalid_batch",
        )
    return PaddedBatch.from_mapping(batch, module.get_target_spec().ignore_index)


def _get_language_model(module: TargetConsumer) -> LanguageModel:
    language_model = cast(LanguageModule, module).language_model
    if language_model is None:
        raise UserError(
            "The batches are dicts with input_ids, and net is not a causal language model. Pass unpack, a function "
            "that converts a batch to (x, y).",
            code="invalid_batch",
        )
    return language_model


def _gather_scores(
    chunks_by_loader: Mapping[int, list[TokenScores]], world_size: int
) -> dict[int, TokenScores]:
    """Concatenate the scores of all processes, for each loader."""
    process_chunks = [dict(chunks_by_loader)] * world_size
    if world_size > 1:
        torch.distributed.all_gather_object(process_chunks, dict(chunks_by_loader))
    gathered_chunks = defaultdict(list)
    for rank, loaders in enumerate(process_chunks):
        for index, chunks in loaders.items():
            loader_scores = TokenScores.concatenate(chunks)
            sequence_ids = loader_scores.sequence_ids * world_size + rank
            gathered_chunks[index].append(replace(loader_scores, sequence_ids=sequence_ids))
    return {index: TokenScores.concatenate(chunks) for index, chunks in gathered_chunks.items()}
