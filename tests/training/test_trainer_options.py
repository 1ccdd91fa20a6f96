"""Each argument of Lightning's Trainer acts or is refused, and the curves record what the optimizer did."""

import inspect
import math
import weakref
from functools import partial

import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from helpers import TINY, merge_overrides, raises_user_error
from pytorch_lightning.plugins import MixedPrecision
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from end2_lightning import IndividualModule
from end2_lightning.acceleration import accelerated_step, captured_step
from end2_lightning.experiment.students import compute_teacher_outputs, train_students
from end2_lightning.metrics.optimizer_curves import OptimizerCurves
from end2_lightning.optimizers import compute_one_cycle_factor
from end2_lightning.training import cached_training, checkpoints
from end2_lightning.training import trainer as trainer_module
from end2_lightning.training.checkpoints import EpochRecorder
from end2_lightning.training.trainer_options import (
    PACKAGE_OPTIONS,
    REFUSED_OPTIONS,
    SUPPORTED_OPTIONS,
    check_trainer_options,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

# 240 training rows, in 4 batches per epoch.
SMALL_RUN = merge_overrides(
    *TINY, "auxiliary=none", "net.width=8", "ensemble.batch_size=60", "model.batch_size=60"
)
LOGGING_CALLBACK = "+callbacks.rate._target_=pytorch_lightning.callbacks.LearningRateMonitor"


@pytest.fixture
def trainers(monkeypatch):
    """The Trainer of each fit, with the global torch flags of its fit."""
    built_trainers = []
    build_trainer = trainer_module.build_trainer

    def record_trainer(*arguments):
        trainer = build_trainer(*arguments)
        trainer.is_deterministic = torch.are_deterministic_algorithms_enabled()
        trainer.uses_benchmark = torch.backends.cudnn.benchmark
        built_trainers.append(trainer)
        return trainer

    monkeypatch.setattr(trainer_module, "build_trainer", record_trainer)
    return built_trainers


def train_members(workspace, *overrides):
    plan = workspace.prepare_trained_experiment(*merge_overrides(*SMALL_RUN, *overrides))
    return plan.ensemble.members


def train_student(workspace, *overrides):
    plan = workspace.prepare_trained_experiment(*merge_overrides(*SMALL_RUN, *overrides))
    students = train_students(plan.students, compute_teacher_outputs(plan.students))
    return students[plan.splits[0]][0]


# For each supported option: a value, and its effect on a finished fit of two epochs.
OPTION_EFFECTS = {
    "accumulate_grad_batches": (2, lambda trainer: trainer.global_step == 4),
    "benchmark": (True, lambda trainer: trainer.uses_benchmark),
    "check_val_every_n_epoch": (3, lambda trainer: "val/nll" not in trainer.callback_metrics),
    "detect_anomaly": (True, lambda trainer: trainer._detect_anomaly),
    "deterministic": (True, lambda trainer: trainer.is_deterministic),
    "enable_progress_bar": (False, lambda trainer: len(trainer.callbacks) == 1),
    "fast_dev_run": (True, lambda trainer: trainer.global_step == 1),
    "limit_train_batches": (0.25, lambda trainer: trainer.global_step == 2),
    "limit_val_batches": (0, lambda trainer: "val/nll" not in trainer.callback_metrics),
    "max_steps": (5, lambda trainer: trainer.global_step == 5),
    "num_sanity_val_steps": (1, lambda trainer: trainer.num_sanity_val_batches == [1]),
    "overfit_batches": (3, lambda trainer: trainer.global_step == 6),
    "precision": ("64-true", lambda trainer: trainer.precision == "64-true"),
}
# The tests of GPUs, of DDP and of the profiler cover the first four.
SEPARATELY_TESTED_OPTIONS = ("accelerator", "devices", "strategy", "profiler", "log_every_n_steps")


def test_every_trainer_argument_is_tested_or_refused():
    arguments = list(inspect.signature(pl.Trainer).parameters)
    assert sorted([*SUPPORTED_OPTIONS, *REFUSED_OPTIONS]) == sorted(arguments)
    assert sorted([*OPTION_EFFECTS, *SEPARATELY_TESTED_OPTIONS]) == sorted(SUPPORTED_OPTIONS)
    assert set(PACKAGE_OPTIONS).isdisjoint(arguments)


@pytest.mark.parametrize("option", OPTION_EFFECTS)
def test_supported_option_acts(workspace, trainers, option):
    value, has_effect = OPTION_EFFECTS[option]
    train_members(workspace, f"++trainer.{option}={value}")
    (trainer,) = trainers
    assert has_effect(trainer)
    assert not torch.are_deterministic_algorithms_enabled()
    assert not torch.backends.cudnn.benchmark


def test_log_every_n_steps_acts_on_callback_logs(workspace):
    train_members(workspace, LOGGING_CALLBACK, "+trainer.log_every_n_steps=2")
    (path,) = workspace.directory.rglob("metrics.csv")
    assert pd.read_csv(path)["lr-AdamW"].count() == 4


@pytest.mark.parametrize("option", REFUSED_OPTIONS)
def test_refused_option_is_named(option):
    with raises_user_error("unsupported_setting", match=f"trainer.{option} cannot be set"):
        check_trainer_options({option: 1})


@pytest.mark.parametrize(
    ("overrides", "code"),
    [
        (["+trainer.accumulate_grad_batches=0"], "invalid_value"),
        (["+trainer.max_steps=0"], "invalid_value"),
        (["+trainer.profiler=fast"], "invalid_choice"),
        (["+trainer.limit_train_batches=0.01"], "invalid_trainer"),
        (["+trainer.limit_train_batches=2", "+trainer.overfit_batches=1"], "unsupported_setting"),
        (["+trainer.log_every_n_steps=5"], "unsupported_setting"),
        (["+trainer.check_val_every_n_epoch=2", "callbacks=early_stopping"], "unsupported_setting"),
    ],
)
def test_invalid_or_ineffective_option_is_refused(workspace, overrides, code):
    with raises_user_error(code, match="trainer"):
        train_members(workspace, *overrides)


def test_accumulation_equals_a_larger_batch(workspace):
    """The schedule, the annealing and the clipping must all follow optimizer steps for the weights to agree."""
    common = ["trainer.precision=64-true", "model=end2", "temperature=annealed", "model.epochs=5"]
    common += ["model.clip=0.05", "ensemble.clip=0.05", "temperature.initial=4", "net.dropout=0"]
    accumulated = train_student(workspace, *common, "+trainer.accumulate_grad_batches=2")
    large_batch = train_student(
        workspace, *common, "model.batch_size=120", "ensemble.batch_size=120"
    )
    assert_close(accumulated.weights, large_batch.weights)
    for name in ("temperature", "learning_rate", "gradient_norm"):
        assert accumulated.curves[name] == pytest.approx(large_batch.curves[name])


def test_annealing_ends_within_max_steps(workspace):
    overrides = ["model=end2", "temperature=annealed", "temperature.initial=4", "model.epochs=50"]
    temperatures = train_student(workspace, *overrides, "+trainer.max_steps=20").curves[
        "temperature"
    ]
    assert temperatures[0] == 4
    assert temperatures[-1] == 1


def test_options_that_change_weights_change_the_cache_key(workspace, trainers):
    train_members(workspace)
    train_members(workspace, "+trainer.accumulate_grad_batches=1")
    assert len(trainers) == 1
    train_members(workspace, "+trainer.accumulate_grad_batches=2")
    assert len(trainers) == 2


def test_16_mixed_trains_each_model_with_its_own_scaler(workspace, trainers, monkeypatch):
    # At the default scale, the first steps overflow and are skipped.
    monkeypatch.setattr(torch.amp, "GradScaler", partial(torch.amp.GradScaler, init_scale=256))
    overrides = ["ensemble.epochs=5", "ensemble.clip=0.05", "ensemble.lr=0.001"]
    expected_members = train_members(workspace, *overrides, "trainer.precision=32")
    trainers.clear()
    members = train_members(workspace, *overrides, "trainer.precision=16-mixed")
    assert [trainer.precision for trainer in trainers] == ["16-mixed"] * 3
    for member, expected in zip(members, expected_members, strict=True):
        assert member.fingerprint != expected.fingerprint
        expected_norms = expected.curves["gradient_norm"]
        assert member.curves["gradient_norm"] == pytest.approx(expected_norms, rel=0.01)


def fit_one_step(plugins=None, **module_options):
    """Return a module after one step, the norm of its weight update, and the gradient norm that torch computes."""
    torch.manual_seed(0)
    inputs = torch.randn(16, 4)
    labels = torch.arange(16) % 3
    network = nn.Linear(4, 3)
    loss = nn.functional.cross_entropy(network(inputs), labels)
    expected_norm = nn.utils.get_total_norm(torch.autograd.grad(loss, list(network.parameters())))
    initial_weights = nn.utils.parameters_to_vector(network.parameters()).detach()

    module = IndividualModule(network, classes=3, schedule="constant", **module_options)
    trainer = pl.Trainer(accelerator="cpu", max_steps=1, plugins=plugins, barebones=True)
    trainer.fit(module, DataLoader(TensorDataset(inputs, labels), batch_size=16))
    update = nn.utils.parameters_to_vector(network.parameters()).detach() - initial_weights
    return module, update.norm().item(), expected_norm.item()


@pytest.mark.parametrize("fused", [False, True])
def test_16_mixed_clips_unscaled_gradients(fused):
    def build_optimizer(parameters):
        return torch.optim.SGD(parameters, lr=1.0, fused=fused)

    plugins = [MixedPrecision("16-mixed", "cpu")]
    module, update_norm, expected_norm = fit_one_step(plugins, optimizer=build_optimizer, clip=0.01)
    assert update_norm == pytest.approx(0.01, rel=1e-3)
    assert module.epoch_metrics["gradient_norm"].item() == pytest.approx(expected_norm, rel=0.01)


@pytest.mark.parametrize("clip", [None, 0.01])
def test_gradient_norm_is_recorded_before_clipping(clip):
    module, _, expected_norm = fit_one_step(clip=clip, lr=0.02)
    assert module.epoch_metrics["gradient_norm"].item() == pytest.approx(expected_norm)
    assert module.epoch_metrics["learning_rate"].item() == 0.02


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_learning_rate_curve_follows_the_schedule(workspace, optimizer):
    overrides = [
        f"ensemble.optimizer={optimizer}",
        "ensemble.lr=0.01",
        "ensemble.schedule=one_cycle",
    ]
    member = train_members(workspace, *overrides)[0]
    rates = [0.01 * compute_one_cycle_factor(step / 8) for step in range(8)]
    assert member.curves["learning_rate"] == pytest.approx([sum(rates[:4]) / 4, sum(rates[4:]) / 4])


class EagerStep:
    """Replaces `CapturedStep` on a CPU, and runs the function that it would capture."""

    def __init__(self, compute_gradients, module, optimizer, *_):
        self.compute_gradients = compute_gradients
        self.optimizer = optimizer

    def run(self, batch):
        step_values = self.compute_gradients(batch)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return step_values


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_captured_step_records_the_same_curves(workspace, trainers, monkeypatch, device):
    overrides = [f"trainer={device}", "ensemble.epochs=4", "ensemble.clip=0.05"]
    expected_members = train_members(workspace, *overrides, "trainer.cuda_graphs=false")
    acceleration = accelerated_step.Acceleration(captures=True)
    monkeypatch.setattr(cached_training, "choose_acceleration", lambda *_: acceleration)
    if device == "cpu":
        monkeypatch.setattr(accelerated_step, "CapturedStep", EagerStep)
    members = train_members(workspace, *overrides, "paths.cache=other_cache")
    assert not trainers[-1].lightning_module.automatic_optimization
    for member, expected in zip(members, expected_members, strict=True):
        for name in ("loss", "learning_rate", "gradient_norm"):
            assert member.curves[name] == pytest.approx(expected.curves[name], rel=1e-3)


def set_captured_step(monkeypatch, captures, step_class=EagerStep):
    """Make each later fit use manual optimization with `step_class` if `captures` is true."""
    acceleration = accelerated_step.Acceleration(captures=captures)
    monkeypatch.setattr(cached_training, "choose_acceleration", lambda *_: acceleration)
    monkeypatch.setattr(accelerated_step, "CapturedStep", step_class)


def test_captured_step_is_freed_without_garbage_collection(workspace, monkeypatch):
    references = []

    def build_step(*arguments):
        step = EagerStep(*arguments)
        references.append(weakref.ref(step))
        return step

    set_captured_step(monkeypatch, True, build_step)
    with captured_step._pause_garbage_collection():
        train_members(workspace, "ensemble.epochs=1")
        assert [reference() for reference in references] == [None]


@pytest.mark.parametrize("captures", [True, False])
def test_global_step_is_restored_after_cuda_graphs_is_toggled(
    workspace, trainers, monkeypatch, capsys, captures
):
    def interrupt_second_epoch(module):
        if module.current_epoch == 1:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        set_captured_step(patch, captures)
        patch.setattr(checkpoints, "MIN_CHECKPOINT_INTERVAL_SECONDS", 0)
        patch.setattr(IndividualModule, "on_train_epoch_start", interrupt_second_epoch)
        train_members(workspace, "ensemble.epochs=3")
    set_captured_step(monkeypatch, not captures)
    train_members(workspace, "ensemble.epochs=3")

    assert "after epoch 1 of 3" in capsys.readouterr().out
    assert trainers[-1].global_step == 3 * 4


def test_overflowed_steps_are_left_out_of_the_mean_norm():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    curves = OptimizerCurves(0.1)
    for norms in ([1.0, math.inf], [3.0, 4.0], [math.nan, 6.0]):
        curves.update(optimizer, torch.tensor(norms))
    assert curves.pop_means()["gradient_norm"].tolist() == [2, 5]
    assert curves.pop_means() == {}


def test_checkpoint_without_optimizer_curves_is_restored(tmp_path):
    recorder = EpochRecorder(tmp_path, "member", [0], ["loss", "gradient_norm"], 2, [])
    recorder.load_state_dict({"curves": torch.ones(1, 2, 1), "seconds": 1.0})
    assert recorder.curves[0].eq(1).all()
    assert recorder.curves[1].isnan().all()
