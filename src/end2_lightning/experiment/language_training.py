"""Train one LoRA adapter of a run with `data=language`: a member, a student or a control."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor

from end2_lightning.cache.keys import CacheKey, compute_digest, resolve_spec
from end2_lightning.cache.store import CacheDirectory, CacheEntry
from end2_lightning.config import TrainingConfig
from end2_lightning.data.batched_loader import GeneratorLoader
from end2_lightning.data.splitting import Splitter
from end2_lightning.datamodule import TransferDataModule
from end2_lightning.experiment.language_plan import LanguagePlan
from end2_lightning.language.loaders import TokenBatchProvider
from end2_lightning.language.lora import LoraSpec, get_adapter_weights
from end2_lightning.language.model import LanguageModel
from end2_lightning.language.texts import TokenizedTexts
from end2_lightning.language.tokens import TokenInputs
from end2_lightning.losses.method import Method, get_method_spec
from end2_lightning.module_arguments import LoopOptions
from end2_lightning.modules import MODULE_CLASSES, BaseModule
from end2_lightning.training.callbacks import SharedProgressBar
from end2_lightning.training.checkpoints import CacheCheckpointIO
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.process_state import suppress_lightning_logs
from end2_lightning.utils.seeds import create_generator

# Increment a version when a code change alters that role's weights.
ROLE_VERSIONS = {"member": 1, "student": 1, "control": 1}
#: The steps between checkpoints. Each such segment is an epoch to Lightning, and a point of the loss curve.
SEGMENT_STEPS = 20
HEAD_PREFIX = "head."
ENTRY_NAME = "adapter"


@dataclass(frozen=True)
class AdapterJob:
    """One adapter to train on the training texts.

    Attributes:
        role: "member", "student" or "control".
        index: Its index within its role.
        spec: The network.
        method: The loss.
        training: The optimization.
        seed: Determines the initial weights and the batches.
        label_weight: The weight of the labels' NLL in a student's loss.
        initial_model: The member to start from, if any.
        teacher_key: For a student, identifies its targets.
    """

    role: str
    index: int
    spec: LoraSpec
    method: Method
    training: TrainingConfig
    seed: int
    label_weight: float = 0.0
    initial_model: TrainedAdapter | None = None
    teacher_key: CacheKey | None = None


@dataclass(frozen=True)
class TrainedAdapter:
    """The `job`, and the cache `entry` with its adapter, its extra head, its training time and its loss curve."""

    job: AdapterJob
    entry: CacheEntry

    def fingerprint(self) -> str:
        """Return a digest of the base model and the weights."""
        return compute_digest(self.job.spec, self.entry.metadata["fingerprint"])

    @property
    def adapter_weights(self) -> dict[str, Tensor]:
        tensors = self.entry.tensors
        return {name: tensors[name] for name in tensors if not name.startswith(HEAD_PREFIX)}

    def build_model(self) -> LanguageModel:
        """Return the trained model on the CPU, in evaluation mode."""
        job = self.job
        model = LanguageModel(job.spec.build_model(job.seed, self.adapter_weights), job.method)
        if model.head is not None:
            names = model.head.state_dict()
            model.head.load_state_dict(
                {name: self.entry.tensors[HEAD_PREFIX + name] for name in names}
            )
        return model.eval()


class TextBatchProvider(TokenBatchProvider):
    """Yields the planned batches of one run, one segment in each epoch, with the cached targets of a student.

    Args:
        texts: The training texts.
        batch_indices: The text indices of each step.
        targets: One row for each token of `texts`, or None for a model that learns from the labels.
    """

    _trainer: pl.Trainer

    def __init__(
        self, texts: TokenizedTexts, batch_indices: list[Tensor], targets: Tensor | None
    ) -> None:
        super().__init__()
        self.texts = texts
        self.batch_indices = batch_indices
        self.targets = targets

    def setup(self, trainer: pl.Trainer, stage: str) -> None:
        self._trainer = trainer

    def build_train_loader(self) -> GeneratorLoader:
        return GeneratorLoader(self._iterate_segment, SEGMENT_STEPS)

    def _iterate_segment(self) -> Iterator[dict[str, Tensor]]:
        # Not `current_epoch`: with `max_steps`, Lightning resumes with one more step of the checkpoint's epoch.
        start = self._trainer.global_step
        for indices in self.batch_indices[start : start + SEGMENT_STEPS]:
            yield self.texts.build_batch(indices)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        return move_data_to_device(batch, device)

    def compute_targets(
        self, batch: Any, inputs: TokenInputs, student: LanguageModel, temperature: float
    ) -> Tensor:
        assert self.targets is not None
        token_indices = batch["token_indices"].flatten()[inputs.flat_indices]
        return self.targets[token_indices.cpu()].to(token_indices.device)


class SegmentCheckpoint(pl.callbacks.Checkpoint):
    """After each segment, records the mean loss and saves a checkpoint at `path`, without the frozen base model.

    Attributes:
        steps: The number of completed steps after each finished segment.
        losses: The mean loss of each finished segment.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.steps: list[int] = []
        self.losses: list[float] = []

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "losses": self.losses}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.steps = state_dict["steps"]
        self.losses = state_dict["losses"]

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.steps.append(trainer.global_step)
        self.losses.append(float(trainer.callback_metrics["train/loss"]))
        if trainer.global_step < trainer.max_steps:
            trainer.save_checkpoint(self.path)

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        for name, weight in pl_module.named_parameters(remove_duplicate=False):
            if not weight.requires_grad:
                del checkpoint["state_dict"][name]


def train_adapter(
    plan: LanguagePlan, job: AdapterJob, load_targets: Callable[[], Tensor] | None = None
) -> TrainedAdapter:
    """Return the result of `job` from the cache, or else train it, resuming from any checkpoint.

    Args:
        plan: The run.
        job: The adapter.
        load_targets: For a student, returns a row of targets for each training token. It is called only to train.
    """
    training = job.training
    key = CacheKey(
        "language_adapter",
        version=ROLE_VERSIONS[job.role],
        texts=plan.splits["train"],
        network=job.spec,
        method=get_method_spec(job.method),
        training=[training.epochs or -training.steps, training.batch_size, training.bootstrap],
        optimization=[
            training.optimizer,
            training.schedule,
            training.lr,
            training.weight_decay,
            training.clip,
        ],
        components=[resolve_spec(spec) for spec in training.custom_components],
        seed=job.seed,
        label_weight=job.label_weight,
        initial_model=job.initial_model,
        teacher=job.teacher_key,
        numerics=[plan.hardware.device.type, _choose_precision(plan)],
    )
    namespace = "members" if job.role == "member" else "students"
    directory = plan.cache.get_directory(namespace, key)
    entry = directory.get_or_compute(ENTRY_NAME, partial(_fit, plan, job, directory, load_targets))
    CacheCheckpointIO(directory, "checkpoint").delete()
    if not entry.metadata["is_finite"]:
        section = "ensemble" if job.role == "member" else "model"
        raise UserError(
            f"The {job.role} {job.index} diverged. Lower {section}.lr.", code="diverged"
        )
    return TrainedAdapter(job, entry)


def plan_batches(training: TrainingConfig, text_count: int, seed: int) -> list[Tensor]:
    """Return the text indices of each step: shuffled passes for `training.epochs`, or else for `training.steps`."""
    indices = torch.arange(text_count)
    if training.bootstrap:
        indices = Splitter(text_count).draw_bootstrap(indices, seed)
    steps_per_pass = math.ceil(text_count / training.batch_size)
    step_count = training.epochs * steps_per_pass if training.epochs else training.steps
    batches: list[Tensor] = []
    for pass_index in range(math.ceil(step_count / steps_per_pass)):
        order = torch.randperm(text_count, generator=create_generator(seed, "texts", pass_index))
        batches += indices[order].tensor_split(steps_per_pass)
    return batches[:step_count]


def _fit(
    plan: LanguagePlan,
    job: AdapterJob,
    directory: CacheDirectory,
    load_targets: Callable[[], Tensor] | None,
) -> CacheEntry:
    texts = plan.splits["train"]
    batch_indices = plan_batches(job.training, len(texts), job.seed)
    targets = None if load_targets is None else load_targets()
    datamodule = TransferDataModule(TextBatchProvider(texts, batch_indices, targets))
    module = _build_module(job)

    checkpoint = CacheCheckpointIO(directory, "checkpoint")
    completed_steps = checkpoint.count_finished_epochs() * SEGMENT_STEPS
    recorder = SegmentCheckpoint(checkpoint.path)
    timer = pl.callbacks.Timer()
    callbacks: list[pl.Callback] = [recorder, timer]
    options = plan.hardware.trainer_options
    if options.get("enable_progress_bar", True):
        description = f"Training {job.role} {job.index}"
        callbacks.append(SharedProgressBar(description, 1, completed_steps, len(batch_indices)))

    with suppress_lightning_logs():
        trainer = pl.Trainer(
            accelerator=options["accelerator"],
            devices=options["devices"],
            precision=_choose_precision(plan),
            max_steps=len(batch_indices),
            limit_val_batches=0,
            detect_anomaly=options.get("detect_anomaly", False),
            callbacks=callbacks,
            plugins=[LightningEnvironment(), checkpoint],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        try:
            trainer.fit(module, datamodule, ckpt_path=checkpoint.path if completed_steps else None)
        except (
            SystemExit
        ) as error:  # Lightning exits on Ctrl-C and on SIGTERM, possibly with status 0.
            raise KeyboardInterrupt from error

    plan.trained_counts[job.role] += 1
    weights = get_adapter_weights(module.net)
    if module.extra_head is not None:
        weights |= module.extra_head.state_dict(prefix=HEAD_PREFIX)
    metadata = {
        "fingerprint": compute_digest(weights),
        "is_finite": all(tensor.isfinite().all() for tensor in weights.values()),
        "seconds": timer.time_elapsed("train"),
        "steps": recorder.steps,
        "losses": recorder.losses,
    }
    return CacheEntry(weights, metadata)


def _build_module(job: AdapterJob) -> BaseModule:
    initial_weights = None if job.initial_model is None else job.initial_model.adapter_weights
    model = job.spec.build_model(job.seed, initial_weights)
    training = job.training
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(job.seed)  # for the extra head
        module = MODULE_CLASSES[job.method.family](
            model,
            model.config.get_text_config().vocab_size,
            method=job.method,
            lr=training.lr,
            optimizer=training.optimizer,
            schedule=training.schedule,
            weight_decay=training.weight_decay,
            clip=training.clip,
            label_weight=job.label_weight,
            loop_options=LoopOptions(plateau_monitor="train/loss", log_step_loss=False),
        )
    module.strict_loading = False  # `SegmentCheckpoint` omits the frozen weights.
    return module


def _choose_precision(plan: LanguagePlan) -> Any:
    """Return Lightning's `precision`. "auto" is float32, because bf16 rounds a logit of GPT-2 by up to 0.25."""
    precision = str(plan.hardware.trainer_options["precision"])
    return "32-true" if precision in ("auto", "32") else precision
