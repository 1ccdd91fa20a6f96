"""Training R models as one batch must equal training each of them separately."""

import copy

import pytest
import pytorch_lightning as pl
import torch
from helpers import TINY
from torch.nn import functional
from torch.testing import assert_close

from end2_lightning.config import TemperatureConfig, TrainingConfig
from end2_lightning.data.batched_loader import BatchedLoader, TransferSet
from end2_lightning.data.input_kind import InputKind
from end2_lightning.data.loader_providers import BatchedLoaderProvider
from end2_lightning.datamodule import TransferDataModule
from end2_lightning.losses.categorical import SupervisedLoss
from end2_lightning.losses.dirichlet import DirichletNLLLoss, MomentMatchingLoss, PriorNetworkLoss
from end2_lightning.models.batched import SingleModelAdapter
from end2_lightning.models.factory import Architecture, load_initial_weights
from end2_lightning.models.mlp import MLP, BatchedMLP
from end2_lightning.models.tabular_mlp import BatchedTabularMLP, TabularMLP
from end2_lightning.optimizers import orthogonalize_matrix
from end2_lightning.tabular.array_reader import ArrayReader
from end2_lightning.training.callbacks import PerModelEarlyStopping
from end2_lightning.training.spec import TrainingSpec
from end2_lightning.training.trainer import build_module

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
SEEDS = [11, 22, 33]


@pytest.fixture(scope="module")
def plan(shared_workspace):
    return shared_workspace.prepare_trained_experiment(*TINY, "auxiliary.size=30")


def build_networks(output_size=3, **arguments):
    spec = {"_target_": "mlp", "width": 8, **arguments}
    architecture = Architecture(spec, InputKind(ArrayReader((2,))), output_size)
    return [architecture.build_network(seed).double() for seed in SEEDS]


def build_loader(plan, seeds, method, training, with_labels=False):
    teacher_outputs = ()
    if method.uses_teacher:
        teacher_outputs = plan.ensemble.get_transfer_outputs(1)
    transfer_sets = [TransferSet(plan.data, teacher_outputs)] * len(seeds)
    architecture = plan.students.spec.architecture
    return BatchedLoader(
        transfer_sets, seeds, architecture, method, training, TemperatureConfig(), with_labels
    )


def fit_models(plan, model_batch, method, seeds=SEEDS, precision="64-true", **training_options):
    training = TrainingConfig(epochs=2, lr=0.01, batch_size=100, clip=0.05, **training_options)
    loader = build_loader(plan, seeds, method, training)
    spec = TrainingSpec("member", architecture=None, method=method, training=training, seed=0)
    module = build_module(spec, model_batch, loader)
    trainer = pl.Trainer(
        accelerator="cpu",
        precision=precision,
        max_epochs=2,
        callbacks=[PerModelEarlyStopping()] if training.holdout else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, TransferDataModule(BatchedLoaderProvider(loader)))
    return module


def assert_batching_is_exact(plan, networks, batched_class, method, **training_options):
    """Train `networks` together and separately, compare the results, and return each network's trained weights."""
    batched_module = fit_models(plan, batched_class(networks), method, **training_options)
    batched_weights = batched_module.model_batch.get_model_weights()
    for network, seed, weights in zip(networks, SEEDS, batched_weights, strict=True):
        adapter = SingleModelAdapter(copy.deepcopy(network))
        single_module = fit_models(plan, adapter, method, [seed], **training_options)
        (expected_weights,) = single_module.model_batch.get_model_weights()
        assert_close(weights, dict(expected_weights), rtol=1e-7, atol=1e-8)
    return batched_weights


def test_batched_tabular_mlp_equals_separate_training(plan):
    networks = [TabularMLP((2,), 3, width=8, bins=5, numbers=[1]).double() for _ in SEEDS]
    sample = plan.data.input_kind(plan.data.training_inputs.sample).double()
    for network in networks:
        network.prepare(sample)
    trained_weights = assert_batching_is_exact(
        plan, networks, BatchedTabularMLP, SupervisedLoss(), sparsity=5
    )
    for weights in trained_weights:
        assert weights["embedding.weight"].any()


@pytest.mark.parametrize(
    "method",
    [SupervisedLoss(), MomentMatchingLoss(), PriorNetworkLoss()],
    ids=lambda method: method.family,
)
@pytest.mark.parametrize(
    "arguments", [{}, {"batch_norm": True, "dropout": 0.3, "activation": "silu"}]
)
def test_batched_mlp_equals_separate_training(plan, method, arguments):
    networks = build_networks(method.output_size(3), **arguments)
    trained_weights = assert_batching_is_exact(plan, networks, BatchedMLP, method)
    for network, weights in zip(networks, trained_weights, strict=True):
        assert not torch.equal(weights["head.weight"], network.head.weight)


def test_batching_is_exact_with_adversarial_training_and_holdout(plan):
    assert_batching_is_exact(
        plan, build_networks(), BatchedMLP, SupervisedLoss(), adversarial=True, holdout=0.2
    )


def test_fgsm_step_is_per_model_and_scaled_by_raw_range(plan):
    module = fit_models(plan, BatchedMLP(build_networks()), SupervisedLoss(), adversarial=True)
    batch = next(module.trainer.datamodule.provider.loader.iterate_epoch(0))
    # All models get the same rows, so their steps can differ only through their gradients.
    inputs = batch.inputs[0].double()
    targets = batch.targets[0]
    batch = batch._replace(inputs=inputs.repeat(3, 1, 1), targets=targets.repeat(3, 1, 1))
    forward_inputs = []
    module.model_batch.register_forward_pre_hook(
        lambda _, arguments: forward_inputs.append(arguments[0].detach())
    )
    module.compute_model_losses(batch)
    clean_inputs, adversarial_inputs = forward_inputs
    raw_steps = (adversarial_inputs - clean_inputs) * plan.data.input_kind.state["scale"]

    raw_inputs = plan.data.dataset.train.inputs.double()
    step_size = 0.01 * (raw_inputs.amax(0) - raw_inputs.amin(0))
    model_weights = module.model_batch.get_model_weights()
    for network, weights, raw_step in zip(build_networks(), model_weights, raw_steps, strict=True):
        network.load_state_dict(weights)
        model_inputs = inputs.clone().requires_grad_()
        functional.cross_entropy(network(model_inputs), targets).backward()
        assert_close(raw_step, step_size * model_inputs.grad.sign(), rtol=1e-5, atol=0)
    assert not torch.equal(raw_steps[0].sign(), raw_steps[1].sign())


def test_dropout_masks_differ_between_models():
    model_batch = BatchedMLP([MLP((2,), 3, dropout=0.5)] * 2)
    model_batch.seed_dropout([1, 2])
    inputs = torch.ones(2, 5, 2)
    assert not torch.equal(*model_batch(inputs))
    model_batch.eval()
    assert torch.equal(*model_batch(inputs))


def test_diverged_model_does_not_affect_other_models(plan):
    finite_module = fit_models(plan, BatchedMLP(build_networks(batch_norm=True)), SupervisedLoss())
    networks = build_networks(batch_norm=True)
    networks[1].head.weight.data[0, 0] = torch.nan
    module = fit_models(plan, BatchedMLP(networks), SupervisedLoss())

    assert module.epoch_metrics["loss"].isfinite().tolist() == [True, False, True]
    actual_weights = module.model_batch.get_model_weights()
    expected_weights = finite_module.model_batch.get_model_weights()
    assert_close(actual_weights[::2], expected_weights[::2], rtol=0, atol=0)


def test_mixed_precision_keeps_loss_in_float64(plan):
    observations = set()

    class RecordingLoss(MomentMatchingLoss):
        def loss(self, outputs, targets, temperature):
            losses = super().loss(outputs, targets, temperature)
            is_rounded_to_bf16 = torch.equal(outputs, outputs.bfloat16().double())
            observations.add((torch.is_autocast_enabled("cpu"), losses.dtype, is_rounded_to_bf16))
            return losses

    networks = [network.float() for network in build_networks(output_size=4)]
    fit_models(plan, BatchedMLP(networks), RecordingLoss(), precision="bf16-mixed")
    assert observations == {(True, torch.float64, False)}


def test_prior_network_averages_labeled_and_auxiliary_rows_separately(plan):
    module = fit_models(plan, BatchedMLP(build_networks()), PriorNetworkLoss(auxiliary_weight=2))
    loader = build_loader(plan, [1], module.method, TrainingConfig(epochs=1, batch_size=1000))
    (batch,) = loader.iterate_epoch(0)
    outputs = torch.randn(1, 270, 3, dtype=torch.float64)  # 240 labeled and 30 auxiliary rows
    losses = module.method.loss(outputs, batch.targets, 1.0)
    expected = losses[~batch.is_auxiliary].mean() + 2 * losses[batch.is_auxiliary].mean()
    assert_close(module.compute_row_losses(outputs, batch).mean(), expected)


def test_compute_loss_is_pure_and_accepts_tensor_scalars(plan):
    method = DirichletNLLLoss()
    module = fit_models(plan, BatchedMLP(build_networks()), method)
    module.trainer = None
    loader = build_loader(plan, SEEDS, method, TrainingConfig(epochs=1))
    batch = next(loader.iterate_epoch(0))._replace(temperature=2.0)
    expected = module.compute_loss(batch)

    tensor_batch = batch._replace(
        temperature=torch.tensor(2.0, dtype=torch.float64), progress=torch.zeros(())
    )
    assert_close(module.compute_loss(tensor_batch), expected)
    assert_close(module.compute_loss(batch), expected, rtol=0, atol=0)
    assert not module._training_curves.pop_means(reduce=torch.clone)


def test_warm_start_reproduces_member_outputs():
    member = MLP((2,), output_size=3)
    student = MLP((2,), output_size=4)
    load_initial_weights(student, member.state_dict())
    inputs = torch.randn(5, 2)
    assert_close(student(inputs)[:, :3], member(inputs))


def test_orthogonalize_matrix_equalizes_singular_values():
    gradient = torch.diag(torch.tensor([1.0, 0.3, 0.05]))
    singular_values = torch.linalg.svdvals(orthogonalize_matrix(gradient))
    assert singular_values.max() / singular_values.min() < 2


def test_batch_labels_align_with_inputs(plan):
    training = TrainingConfig(epochs=1, lr=0.01, batch_size=100)
    loader = build_loader(plan, SEEDS, MomentMatchingLoss(), training, with_labels=True)
    train_set = plan.data.dataset.train
    train_inputs = plan.data.input_kind(train_set.inputs)
    for batch in loader.iterate_epoch(0):
        is_labeled = ~batch.is_auxiliary
        differences = batch.inputs[is_labeled][:, None] - train_inputs
        row_indices = differences.abs().sum(-1).argmin(1)
        assert torch.equal(batch.labels[is_labeled], train_set.labels[row_indices])


@pytest.mark.usefixtures("tables_only")
def test_label_weight_improves_student_of_weak_teacher(shared_workspace):
    def get_student_nll(label_weight):
        overrides = ["auxiliary.size=30", "model.epochs=60", "model.batch_size=64"]
        run = shared_workspace.run_command(*TINY, *overrides, f"model.label_weight={label_weight}")
        return run.get_method_rows("end2_matched")["nll"].item()

    baseline_nll = get_student_nll(label_weight=0)
    assert get_student_nll(label_weight=5) < baseline_nll - 0.1
