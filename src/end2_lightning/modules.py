"""The four LightningModules, and the training loop that they share. `Method.family` selects one for a method.

`training_step` calls `compute_loss`, which calls the network and then `Method.loss` (losses/).

Shapes use B for the rows of a batch, K for classes, O for a network's outputs, and R for batched models, which an
experiment trains in one step (models/batched.py). R is 1 for a single network.
"""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, cast

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from end2_lightning import module_arguments, optimizers, registry
from end2_lightning.acceleration.accelerated_step import AcceleratedStep
from end2_lightning.config import TemperatureConfig
from end2_lightning.data.batch import Batch
from end2_lightning.data.loader_providers import LoaderProvider, TokenProvider
from end2_lightning.data.targets import TargetSpec
from end2_lightning.datamodule import TransferDataModule
from end2_lightning.losses.method import Method, resolve_method
from end2_lightning.losses.prediction import Prediction
from end2_lightning.metrics.epoch_metrics import CurveAccumulator, EvaluationMetrics
from end2_lightning.metrics.optimizer_curves import OptimizerCurves
from end2_lightning.metrics.specs import get_primary_metric_name
from end2_lightning.models.batched import BatchedModels, SingleModelAdapter
from end2_lightning.models.features import compute_features_and_outputs
from end2_lightning.models.layers import extract_logits, move_classes_last
from end2_lightning.models.protocols import SupportsLanguageModeling, is_causal_language_model
from end2_lightning.module_arguments import LoopOptions
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs, map_tensors
from end2_lightning.utils.seeds import derive_seed


class BaseModule(pl.LightningModule):
    """Trains one network, or R batched networks, with the loss of a `Method`. Calling it returns a `Prediction`.

    Args:
        net: Any module that returns O = `method.output_size(classes)` outputs per input [B, O], per token
            [B, T, O] or per pixel [B, O, H, W]. It may be compiled, and may return `{"logits": …}`.
            A causal language model of Transformers needs no resizing: it gets an `extra_head` if O is K + 1.
        classes: The number of classes, or their names. Omit it for regression.
        task: "classification" or "regression". A `method` instance defines its own.
        method: The loss, and the interpretation of the outputs. Each module has a default.
        lr: The learning rate. The default is 0.001, or that of a custom optimizer.
        optimizer: "adamw", "adam", "sgd", "muon" or "soap", or a callable or a `_target_` that takes the parameters.
        schedule: The learning-rate schedule over the Trainer's steps: "one_cycle", "linear", "constant" or
            "triangle", or a callable or a `_target_` that takes the optimizer.
        weight_decay: The default is 0.01, or that of a custom optimizer.
        clip: The maximum gradient norm of each network, or None.
        temperature: The temperature of the methods that use one.
        anneal: Whether the temperature falls to 1 between 40% and 80% of the steps.
        label_weight: For a student, the weight of the labels' NLL in the loss of each labeled row.
        ignore_index: The label of the pixels or tokens that count in no loss and no metric.
        loop_options: Set by experiments. See `LoopOptions`.

    Attributes:
        fitted_tensors: The result of `Method.finish`, or an empty dict if the method has not been fitted.
        epoch_metrics: The means [R] of the current epoch, by curve name.
    """

    #: The registered name of the default method for classification.
    default_method: ClassVar[str]
    #: The keys of `epoch_metrics`, besides `primary_curve_name` and those of `OptimizerCurves`.
    curve_names: ClassVar[tuple[str, ...]] = ("loss", "val_nll")

    def __init__(
        self,
        net: nn.Module,
        classes: int | Sequence[Any] | None = None,
        *,
        task: str | None = None,
        method: str | Method | Mapping[str, Any] | None = None,
        lr: float | None = None,
        optimizer: Callable[[Iterable], Optimizer] | Mapping[str, Any] | str = "adamw",
        schedule: Callable[[Optimizer], LRScheduler] | Mapping[str, Any] | str = "one_cycle",
        weight_decay: float | None = None,
        clip: float | None = 5.0,
        temperature: float = 1.0,
        anneal: bool = False,
        label_weight: float = 0.0,
        ignore_index: int = -100,
        loop_options: LoopOptions | None = None,
    ) -> None:
        super().__init__()
        # Only the uncompiled network is a submodule, so that a checkpoint has its parameter names.
        self.net = getattr(net, "_orig_mod", net)
        self._unregistered_net = (net,)  # `nn.Module` does not register the elements of a tuple.
        if not method:
            method = self.default_method
        self.method = resolve_method(method, task, type(self).__name__)
        self.task = module_arguments.build_task(self.method.task, classes)
        self.classes = self.task.classes
        self.fitted_tensors: dict[str, Tensor] = {}
        self.epoch_metrics: dict[str, Tensor] = {}
        self._optimizer_factory = optimizers.OptimizerFactory(optimizer, schedule)
        self._loop_options = LoopOptions() if loop_options is None else loop_options
        self._accelerated_step: AcceleratedStep | None = None
        self.automatic_optimization = not self._loop_options.acceleration.captures
        self._training_curves = CurveAccumulator()
        self._validation_curves = CurveAccumulator()
        self._evaluation_metrics = EvaluationMetrics()
        self._is_scaled = False
        self._default_provider = LoaderProvider()  # for a Trainer with plain DataLoaders
        self._unregistered_language_model: tuple[SupportsLanguageModeling | None] = (None,)
        self.extra_head: nn.Module | None = None
        if is_causal_language_model(self.net):
            self._attach_language_model(net)
        module_arguments.check_label_weight(label_weight, self.method)

        # `save_hyperparameters` reads these variables. Plain values let a checkpoint load with `weights_only=True`.
        method = module_arguments.get_plain_method_spec(self.method)
        classes = module_arguments.get_plain_classes(self.classes)
        lr, weight_decay = optimizers.apply_default_rates(optimizer, lr, weight_decay)
        self._optimizer_curves = OptimizerCurves(lr)
        optimizer = optimizers.get_stored_name(optimizer)
        schedule = optimizers.get_stored_name(schedule)
        self.save_hyperparameters(ignore=["net", "loop_options"])

    def _attach_language_model(self, net: nn.Module) -> None:
        """Set up the parts that `language/` provides for the causal model `net`."""
        wrap_model = registry.load_extension("wrap_language_model")
        language_model = wrap_model(net, self.method, len(self.classes))
        self._unregistered_language_model = (language_model,)
        self.extra_head = language_model.head
        self._default_provider = registry.load_extension("token_batch_provider")()

    # Prediction.

    def forward(self, x: Inputs) -> Prediction:
        """Return the prediction for the inputs `x` [B, ...], in float64 and in the units of the targets."""
        if self.fitted_tensors:
            features, outputs = compute_features_and_outputs(self.net, self._cast_inputs(x))
            fitted = {
                name: tensor.to(outputs.device) for name, tensor in self.fitted_tensors.items()
            }
            prediction = self.method.predict_finished(outputs, features, fitted)
        else:
            prediction = self.method.predict(self.compute_outputs(x))
        return self.task.restore_units(prediction)

    def compute_outputs(self, inputs: Inputs, min_dtype: torch.dtype = torch.float64) -> Tensor:
        """Return the network's outputs [..., O] for `inputs`, in `min_dtype` or their own dtype if that is wider."""
        if self.language_model is not None:
            outputs = self.language_model(inputs)
            return outputs.to(torch.promote_types(outputs.dtype, min_dtype))
        # Call the compiled wrapper only if it wraps the current `self.net`.
        (net,) = self._unregistered_net
        if getattr(net, "_orig_mod", None) is not self.net:
            net = self.net
        outputs = net(self._cast_inputs(inputs))
        outputs = move_classes_last(extract_logits(outputs))
        module_arguments.check_output_size(outputs, self.method, self.task)
        return outputs.to(torch.promote_types(outputs.dtype, min_dtype))

    def generate(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **options: Any
    ) -> Any:
        """Continue the prompts `input_ids` [B, P] with a language model, as Transformers does with `options`.

        Returns:
            `ScoredSequences`: the new tokens, with the uncertainties of each token and of each sequence.
        """
        if self.language_model is None:
            raise UserError(
                "generate needs a causal language model of Transformers as net.",
                code="task_mismatch",
            )
        return self.language_model.generate(input_ids, attention_mask, **options)

    def predict_step(self, batch: Any, batch_index: int = 0, dataloader_idx: int = 0) -> Any:
        """Return the `Prediction` for `batch` on the CPU, or for a language model its `ScoredSequences`."""
        if self.language_model is not None and isinstance(batch, Mapping):
            tensors = [batch.get(name) for name in ("input_ids", "attention_mask", "labels")]
            return self.language_model.score(*tensors).to("cpu")
        inputs = batch[0] if isinstance(batch, tuple | list) else batch
        return self(inputs).map(Tensor.cpu)

    # Training.

    def setup(self, stage: str) -> None:
        """Fit the scale of regression targets, once: a resumed or fine-tuned network keeps its scale."""
        provider = self._get_loader_provider()
        if stage == "fit" and not self._is_scaled and "train" in provider.splits:
            read_labels = partial(provider.sample_labels, self.hparams["ignore_index"])
            self.task = self.task.fit(read_labels)
            self._is_scaled = True

    def configure_optimizers(self) -> OptimizerLRScheduler:
        hparams = self.hparams
        factory = self._optimizer_factory
        factory.check_is_restored()
        optimizer = factory.build_optimizer(
            self.parameters(),
            lr=hparams["lr"],
            weight_decay=hparams["weight_decay"],
            fused=self._loop_options.fused_optimizer,
        )
        scheduler: Any = factory.build_scheduler(
            optimizer, self.total_steps, self._loop_options.plateau_monitor
        )
        if scheduler is None:
            return optimizer
        if not self.automatic_optimization:
            scheduler = scheduler["scheduler"]  # `_run_captured_step` steps it.
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def on_train_start(self) -> None:
        self.fitted_tensors = {}
        transform = self._get_loader_provider().get_deferred_transform()
        if transform is not None:
            self._accelerated_step = AcceleratedStep(
                self._loop_options.acceleration,
                transform,
                self.compute_loss,
                self._clip_gradients,
                self.model_batch,
                self.method,
            )

    def on_train_epoch_start(self) -> None:
        self.epoch_metrics = {}
        seeds = self._loop_options.dropout_seeds
        if seeds:
            stream_index = self.current_epoch * self.trainer.world_size + self.global_rank
            epoch_seeds = [derive_seed(seed, "dropout", stream_index) for seed in seeds]
            self.model_batch.seed_dropout(epoch_seeds)

    def training_step(self, batch: Any, batch_index: int) -> Tensor:
        batch = self._get_loader_provider().finish_batch(batch, self)
        step = self._accelerated_step
        if step is None:
            loss, model_losses = self.compute_loss(batch)
        elif self.automatic_optimization:
            loss, model_losses = step.compute_loss(batch)
        else:
            model_losses = self._run_captured_step(step, batch)
            loss = model_losses
        self._training_curves.update(self.get_training_curves(batch, model_losses))
        if self._loop_options.log_step_loss:
            # The progress bar reads the value, which would synchronize a GPU.
            self.log("train/loss_step", model_losses.mean(), prog_bar=not self.on_gpu)
        return loss

    def compute_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Compute the loss, as a pure function of the batch and the weights.

        Args:
            batch: A finished batch, which has `targets`.

        Returns:
            The scalar to minimize, and each model's mean loss [R, 1]. The scalar is the sum over the models plus
            their weighted penalty, so each model gets the gradient that it would get if trained separately.
        """
        model_losses = self.compute_model_losses(batch)
        loss = model_losses.sum()
        if self._loop_options.penalty_weight:
            penalty = self.model_batch.compute_penalty()
            loss = loss + self._loop_options.penalty_weight * penalty
        return loss, model_losses

    def compute_model_losses(self, batch: Batch) -> Tensor:
        """Return each model's mean loss [R, 1] on `batch`."""
        outputs = self.compute_outputs(batch.inputs, self.method.min_dtype)
        outputs = batch.flatten_outputs(outputs)
        row_losses = self.compute_row_losses(outputs, batch)
        if batch.is_ignored is not None:
            row_losses = row_losses.masked_fill(batch.is_ignored, 0)
        return row_losses.sum(-1).view(-1, 1) * batch.row_weight

    def compute_row_losses(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Compute the loss of each row: `Method.loss` + `Method.regulariser` + `label_weight` · NLL of the label.

        Args:
            outputs: The network's outputs [..., O].
            batch: The finished batch that produced them.

        Returns:
            The losses [...]. An auxiliary row has no label, and so no NLL term.
        """
        assert batch.targets is not None and batch.is_auxiliary is not None
        targets = batch.targets.to(outputs.dtype)
        if batch.member_indices is None:
            losses = self.method.loss(outputs, targets, batch.temperature)
        else:
            losses = self.method.sampled_loss(outputs, targets, batch.temperature)
        if self.method.uses_progress:
            losses = losses + self.method.regulariser(outputs, targets, batch.progress)
        label_weight = self.hparams["label_weight"]
        if label_weight and batch.labels is not None:
            prediction = self.method.predict(outputs)
            labels = self.task.standardize_labels(batch.labels)
            nll = self.task.compute_nll(prediction, labels)
            losses = losses + label_weight * nll.masked_fill(batch.is_auxiliary, 0)
        return losses

    def get_training_curves(self, batch: Batch, model_losses: Tensor) -> dict[str, Tensor]:
        """Return the values [R, 1] to record for the step with `batch` and `model_losses`, by curve name."""
        return {"loss": model_losses}

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if not self.automatic_optimization:
            return
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        if scaler is not None and optimizer.defaults.get("fused"):
            # With 16-mixed, Lightning unscales the gradients only for optimizers that are not fused.
            scaler.unscale_(optimizer)
        self._optimizer_curves.update(optimizer, self._clip_gradients())

    def _clip_gradients(self) -> Tensor:
        """Clip each model's gradient, and return their norms [R] before clipping."""
        return self.model_batch.clip_gradients(self.hparams["clip"])

    def _run_captured_step(self, step: AcceleratedStep, batch: Batch) -> Tensor:
        """Update the weights and the learning rate, and return each model's mean loss [R, 1] on `batch`."""
        optimizer = self.trainer.optimizers[0]
        model_losses, gradient_norms = step.update_weights(batch, optimizer)
        self._optimizer_curves.update(optimizer, gradient_norms)
        # No parameter has a gradient now, so this only advances `global_step`.
        cast(Optimizer, self.optimizers()).step()
        cast(LRScheduler, self.lr_schedulers()).step()
        return model_losses

    def on_train_epoch_end(self) -> None:
        self.epoch_metrics |= self._training_curves.pop_means(self.trainer.strategy.reduce)
        if "loss" in self.epoch_metrics:
            loss = self.epoch_metrics["loss"].mean()
            self.log("train/loss", loss, prog_bar=self.on_gpu, sync_dist=self._is_distributed)
        for name, values in self._optimizer_curves.pop_means().items():
            self.epoch_metrics[name] = values
            self.log(f"train/{name}", values.mean(), sync_dist=self._is_distributed)

    def on_train_end(self) -> None:
        self._accelerated_step = None  # Its graph holds GPU memory.
        if not self.method.uses_features:
            return
        data = self._get_datamodule()
        if data is None:
            data = TransferDataModule(self.trainer.train_dataloader)
        # An experiment has no user datasets. It fits the method when it builds each model's bundle.
        if "train" in data.sets:
            self.finish(data)

    def finish(self, data: TransferDataModule) -> None:
        """Call `Method.finish` on the training rows of `data`. A checkpoint does not store the result."""

        def compute_features(inputs: Inputs) -> tuple[Tensor, Tensor]:
            inputs = map_tensors(inputs, lambda tensor: tensor.to(self.device))
            return compute_features_and_outputs(self.net, self._cast_inputs(inputs))

        was_training = self.net.training
        self.net.eval()
        chunks = data.sets["train"].iterate_chunks()
        self.fitted_tensors = self.method.finish(compute_features(inputs) for inputs, _ in chunks)
        self.net.train(was_training)

    # Validation and testing.

    def validation_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> None:
        if self._loop_options.validate_per_model:
            prediction = self.method.predict(self.compute_outputs(batch.inputs))
            self._validation_curves.update(self.compute_validation_curves(prediction, batch.labels))
        else:
            self.test_step(batch, batch_index, dataloader_idx)

    def compute_validation_curves(
        self, prediction: Prediction, labels: Tensor
    ) -> dict[str, Tensor]:
        """Return the values [R, B] to record for a standardized `prediction` and `labels`, by curve name."""
        return {
            "val_nll": self.task.compute_nll(prediction, labels),
            self.primary_curve_name: self.task.compute_sample_errors(prediction, labels),
        }

    def on_validation_epoch_end(self) -> None:
        curve_means = self._validation_curves.pop_means(self.trainer.strategy.reduce)
        for name, values in curve_means.items():
            if name == self.primary_curve_name:
                values = self.task.compute_primary_metric(values)
            self.epoch_metrics[name] = values
            log_name = name.replace("_", "/", 1)  # `val_nll` becomes `val/nll`.
            self.log(log_name, values.mean())
        self._log_evaluation_metrics("val")

    def test_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> None:
        provider = self._get_loader_provider()
        if isinstance(provider, TokenProvider):
            provider.score_batch(batch, self, dataloader_idx)
            return
        batch = provider.convert_batch(batch, dataloader_idx)
        metrics = self._evaluation_metrics.get_loader_metrics(
            dataloader_idx, self.task, self._is_distributed
        )
        prediction = self(batch.inputs)
        metrics.update(prediction, batch, self.hparams["ignore_index"])

    def on_test_epoch_end(self) -> None:
        self._log_evaluation_metrics("test")

    def _log_evaluation_metrics(self, prefix: str) -> None:
        provider = self._get_loader_provider()
        if isinstance(provider, TokenProvider):
            metrics = provider.pop_metrics(self.trainer)
        else:
            metrics = self._evaluation_metrics.pop_metrics(provider.ood_names)
        for name, value in metrics.items():
            is_nll = name == "nll"
            self.log(f"{prefix}/{name}", value, prog_bar=is_nll, sync_dist=self._is_distributed)

    # Saving.

    def get_extra_state(self) -> list[float]:
        """Return the scale of the targets, which checkpoints store and spawned processes send to their parent."""
        return [self.task.shift, self.task.scale, float(self._is_scaled), self.task.offset]

    def set_extra_state(self, state: list[float]) -> None:
        shift, scale, is_scaled = state[:3]
        # The checkpoints of earlier releases have no offset.
        offset = state[3] if len(state) > 3 else 0.0
        self.task = replace(self.task, shift=shift, scale=scale, offset=offset)
        self._is_scaled = bool(is_scaled)

    def save(self, folder: str | os.PathLike[str], data: TransferDataModule | None = None) -> None:
        """Write a bundle for `load`, `predict` and `export`, which need none of the network's code.

        Args:
            folder: The output directory.
            data: The data on which to fit the OOD detector. The default is the DataModule that this module was last
                trained or tested on. It is required after a strategy that spawns or forks its processes.
                A language model needs none: it has no OOD detector, and only `load` opens it.
        """
        trainer = self._trainer
        if trainer is None or trainer.is_global_zero:
            if self.language_model is None:
                self._save_bundle(Path(folder), data)
            else:
                registry.load_extension("save_language_model")(self.language_model, Path(folder))
        if trainer is not None and torch.distributed.is_initialized():
            trainer.strategy.barrier()

    def _save_bundle(self, directory: Path, data: TransferDataModule | None) -> None:
        from end2_lightning.serving.module_bundle import save_module

        if data is None:
            data = self._get_datamodule()
        save_module(self.net, self.method, self.task, data, directory)

    # Accessors.

    @property
    def language_model(self) -> SupportsLanguageModeling | None:
        """`net` with `extra_head`, if `net` is a causal language model."""
        return self._unregistered_language_model[0]

    @property
    def model_batch(self) -> BatchedModels:
        """The networks in training. A single network is wrapped as a batch of one model."""
        if isinstance(self.net, BatchedModels):
            return self.net
        if isinstance(self.language_model, nn.Module):
            return SingleModelAdapter(self.language_model)
        return SingleModelAdapter(self.net)

    @property
    def primary_curve_name(self) -> str:
        """The curve name of the task's primary metric, such as `val_error`."""
        return f"val_{get_primary_metric_name(self.task.name)}"

    @property
    def total_steps(self) -> float:
        """The number of optimizer steps in the Trainer's run, or infinity if the run is unbounded."""
        step_count = self.trainer.estimated_stepping_batches
        return step_count if step_count > 0 else math.inf

    @property
    def _is_distributed(self) -> bool:
        return self.trainer.world_size > 1

    def get_target_spec(self) -> TargetSpec:
        """Return what the DataModule needs to compute this module's targets."""
        hparams = self.hparams
        temperature = TemperatureConfig()
        if self.method.uses_temperature:
            schedule = "annealed" if hparams["anneal"] else "constant"
            temperature = TemperatureConfig(schedule, initial=hparams["temperature"])
        return TargetSpec(
            self.method, self.task, temperature, hparams["label_weight"], hparams["ignore_index"]
        )

    def _get_datamodule(self) -> TransferDataModule | None:
        data = getattr(self._trainer, "datamodule", None)
        return data if isinstance(data, TransferDataModule) else None

    def _get_loader_provider(self) -> LoaderProvider:
        data = self._get_datamodule()
        if data is None:
            return self._default_provider
        return data.provider

    def _cast_inputs(self, inputs: Inputs) -> Inputs:
        """Cast floating-point inputs to the dtype of the weights."""
        weight = next(self.parameters(), None)
        if weight is None:
            return inputs
        dtype = weight.dtype

        def cast_tensor(tensor: Tensor) -> Tensor:
            return tensor.to(dtype) if tensor.is_floating_point() else tensor

        return map_tensors(inputs, cast_tensor)


class IndividualModule(BaseModule):
    """Learns from the labels: a member of an ensemble, or the single-model baseline.

    It needs K outputs, or 2 for regression.

    >>> module = IndividualModule(torch.nn.Linear(4, 2), task="regression")
    >>> module(torch.randn(5, 4)).mean.shape
    torch.Size([5, 1])
    """

    default_method = "individual"

    def compute_model_losses(self, batch: Batch) -> Tensor:
        """Return each model's mean loss [R, 1]. Adversarial training adds the loss after an FGSM step on the inputs."""
        if batch.adversarial_step is None:
            return super().compute_model_losses(batch)
        inputs = batch.inputs.detach().requires_grad_()
        clean_losses = super().compute_model_losses(batch._replace(inputs=inputs))
        # Each model has its own inputs, so the gradient of the sum holds each model's own gradient.
        (gradient,) = torch.autograd.grad(clean_losses.sum(), inputs, retain_graph=True)
        perturbation = batch.adversarial_step.to(inputs) * gradient.sign()
        adversarial_batch = batch._replace(inputs=inputs.detach() + perturbation)
        return clean_losses + super().compute_model_losses(adversarial_batch)


class EnDModule(BaseModule):
    """Ensemble distillation: learns the teacher's mean, and so its total uncertainty.

    It needs K outputs, or 2 for regression.
    """

    default_method = "end"
    curve_names: ClassVar[tuple[str, ...]] = (*BaseModule.curve_names, "temperature")

    def get_training_curves(self, batch: Batch, model_losses: Tensor) -> dict[str, Tensor]:
        curves = super().get_training_curves(batch, model_losses)
        curves["temperature"] = torch.full_like(
            model_losses, batch.temperature, dtype=torch.float64
        )
        return curves


class EnD2Module(EnDModule):
    """Ensemble distribution distillation: learns the teacher's mean, and its data and knowledge uncertainty.

    The default loss, `MomentMatchingLoss`, needs K + 1 outputs. Its regression variant needs 3.

    >>> module = EnD2Module(torch.nn.Linear(4, 3 + 1), classes=3)
    >>> prediction = module(torch.randn(5, 4))
    >>> prediction.mean.shape, prediction.knowledge.shape
    (torch.Size([5, 3]), torch.Size([5]))
    """

    default_method = "end2_matched"
    curve_names = (*EnDModule.curve_names, "val_knowledge")

    def compute_validation_curves(
        self, prediction: Prediction, labels: Tensor
    ) -> dict[str, Tensor]:
        """Add the knowledge uncertainty [R, B] of `prediction`, whose curve reveals a collapse to 0 early."""
        curves = super().compute_validation_curves(prediction, labels)
        curves["val_knowledge"] = prediction.get_knowledge_or_total()
        return curves


class PriorNetworkModule(BaseModule):
    """Predicts a Dirichlet with no teacher: a sharp one for labeled rows, and a flat one for auxiliary rows.

    It minimizes mean(labeled losses) + γ · mean(auxiliary losses), whatever the row counts. It needs K outputs.
    """

    default_method = "prior_network"

    def compute_row_losses(self, outputs: Tensor, batch: Batch) -> Tensor:
        auxiliary_fraction = batch.auxiliary_fraction
        if not auxiliary_fraction:
            raise UserError(
                "PriorNetworkModule needs a TransferDataModule with an auxiliary set.",
                code="missing_auxiliary_data",
            )
        assert batch.is_auxiliary is not None
        losses = super().compute_row_losses(outputs, batch)
        gamma = getattr(self.method, "auxiliary_weight", 1.0)
        auxiliary_losses = losses * gamma / auxiliary_fraction
        labeled_losses = losses / (1 - auxiliary_fraction)
        return torch.where(batch.is_auxiliary, auxiliary_losses, labeled_losses)


#: The module for each value of `Method.family`.
MODULE_CLASSES: dict[str, type[BaseModule]] = {
    "individual": IndividualModule,
    "end": EnDModule,
    "end2": EnD2Module,
    "prior_network": PriorNetworkModule,
}
