"""Baseline implementations of ensemble training, with a plan's data, network, optimizer, batch size and epochs."""

import copy
import math

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, TensorDataset

from end2_lightning.experiment.plan import ExperimentPlan
from end2_lightning.models.factory import Architecture
from end2_lightning.optimizers import SCHEDULES, build_named_optimizer

#: The number of rows from which a network computes its data-dependent initialization.
INITIALIZATION_ROW_COUNT = 2000


class PlainClassifier(pl.LightningModule):
    """Trains `network` with cross-entropy, using Adam with the learning rate `lr`."""

    def __init__(self, network: nn.Module, lr: float) -> None:
        super().__init__()
        self.network = network
        self.lr = lr

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        inputs, labels = batch
        return cross_entropy(self.network(inputs), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.lr, fused=True)


def get_member_architecture(plan: ExperimentPlan) -> Architecture:
    """Return the architecture of the ensemble members of `plan`."""
    teacher = plan.ensemble.teachers[0]
    return teacher.spec.architecture


def train_with_lightning(plan: ExperimentPlan, member_count: int) -> list[nn.Module]:
    """Train `member_count` members of `plan` sequentially, each with a new Lightning `Trainer`, and return them."""
    config = plan.config.ensemble
    device = plan.resources.hardware.device
    architecture = get_member_architecture(plan)
    loader = _build_loader(plan)
    networks = [architecture.build_network(seed) for seed in range(member_count)]
    for network in networks:
        trainer = pl.Trainer(
            accelerator=device.type, devices=1, max_epochs=config.epochs, barebones=True
        )
        trainer.fit(PlainClassifier(network, config.lr), loader)
    return networks


def train_with_torchensemble(
    plan: ExperimentPlan, member_count: int, job_count: int
) -> list[nn.Module]:
    """Train `member_count` members of `plan` in `job_count` processes with `VotingClassifier`, and return them."""
    from torchensemble import VotingClassifier  # The other benchmarks do not require this package.

    config = plan.config.ensemble
    device = plan.resources.hardware.device
    architecture = get_member_architecture(plan)
    ensemble = VotingClassifier(
        estimator=architecture.build_network(),
        n_estimators=member_count,
        cuda=device.type == "cuda",
        n_jobs=job_count,
    )
    seeds = iter(range(member_count))

    def build_member() -> nn.Module:
        return architecture.build_network(next(seeds)).to(device)

    # By default, all members would be copies of `estimator`, with the same initial weights.
    ensemble._make_estimator = build_member
    ensemble.set_optimizer("Adam", lr=config.lr, fused=True)
    ensemble.fit(_build_loader(plan), epochs=config.epochs, log_interval=10**9, save_model=False)
    return list(ensemble.estimators_)


def train_with_vmap(plan: ExperimentPlan, member_count: int) -> list[nn.Module]:
    """Train `member_count` members of `plan` simultaneously in a `torch.func.vmap` loop, and return them."""
    config = plan.config.ensemble
    device = plan.resources.hardware.device
    architecture = get_member_architecture(plan)
    inputs, labels = _get_training_tensors(plan)
    inputs = inputs.to(device)
    labels = labels.to(device)
    networks = [architecture.build_network(seed).to(device) for seed in range(member_count)]
    parameters, buffers = stack_module_state(networks)
    meta_network = copy.deepcopy(networks[0]).to("meta")

    @vmap
    def compute_logits(
        member_parameters: dict[str, Tensor],
        member_buffers: dict[str, Tensor],
        batch_inputs: Tensor,
    ) -> Tensor:
        return functional_call(meta_network, (member_parameters, member_buffers), (batch_inputs,))

    optimizer = torch.optim.Adam(parameters.values(), config.lr, fused=True)
    for _ in range(config.epochs):
        permutations = torch.rand(member_count, len(labels), device=device).argsort(dim=1)
        for row_indices in permutations.split(config.batch_size, dim=1):
            optimizer.zero_grad()
            logits = compute_logits(parameters, buffers, inputs[row_indices])
            batch_labels = labels[row_indices].flatten()
            loss = member_count * cross_entropy(logits.flatten(0, 1), batch_labels)
            loss.backward()
            optimizer.step()

    stacked_state = parameters | buffers
    for index, network in enumerate(networks):
        state_dict = {name: tensor[index] for name, tensor in stacked_state.items()}
        network.load_state_dict(state_dict)
    return networks


def train_with_bare_loop(
    plan: ExperimentPlan, member_count: int = 1, is_compiled: bool = False
) -> list[nn.Module]:
    """Train `member_count` members of `plan` in a plain PyTorch loop without augmentation, and return them.

    If `is_compiled`, each network runs under `torch.compile`, which compiles only the first in a process.
    """
    device = plan.resources.hardware.device
    inputs, labels = _get_training_tensors(plan)
    inputs = inputs.to(device)
    labels = labels.to(device)
    networks = []
    for seed in range(member_count):
        network = get_member_architecture(plan).build_network(seed).to(device)
        network.prepare(inputs[:INITIALIZATION_ROW_COUNT])
        callable_network = torch.compile(network, dynamic=False) if is_compiled else network
        with plan.resources.hardware.configure_kernels():
            _train_network(plan, callable_network, inputs, labels)
        networks.append(network)
    return networks


def _train_network(
    plan: ExperimentPlan, network: nn.Module, inputs: Tensor, labels: Tensor
) -> None:
    """Train `network` in place on `inputs` and `labels`, with the settings of the members of `plan`."""
    config = plan.config.ensemble
    hardware = plan.resources.hardware
    autocast = hardware.autocast(network)

    optimizer = build_named_optimizer(
        network.parameters(), config.optimizer, config.lr, config.weight_decay, fused=True
    )
    steps_per_epoch = math.ceil(len(labels) / config.batch_size)
    total_steps = steps_per_epoch * config.epochs
    schedule = SCHEDULES[config.schedule]
    scheduler = LambdaLR(optimizer, lambda step: schedule(step / total_steps))

    for _ in range(config.epochs):
        permutation = torch.randperm(len(labels), device=hardware.device)
        for row_indices in permutation.tensor_split(steps_per_epoch):
            optimizer.zero_grad()
            with autocast:
                logits = network(inputs[row_indices])
                loss = cross_entropy(logits, labels[row_indices])
            loss.backward()
            optimizer.step()
            scheduler.step()


def _get_training_tensors(plan: ExperimentPlan) -> tuple[Tensor, Tensor]:
    """Return the preprocessed training inputs [N, ...] and the labels [N] of `plan`."""
    train = plan.data.dataset.train
    return plan.data.input_kind(train.inputs), train.labels


def _build_loader(plan: ExperimentPlan) -> DataLoader:
    inputs, labels = _get_training_tensors(plan)
    dataset = TensorDataset(inputs, labels)
    # Without this attribute, torchensemble iterates over the dataset to count the classes.
    dataset.classes = plan.data.dataset.classes
    return DataLoader(dataset, plan.config.ensemble.batch_size, shuffle=True)
