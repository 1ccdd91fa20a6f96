"""`trainer.cuda_graphs`: when a step is captured, and that its replays train exactly as eager steps do."""

from unittest import mock

import pandas as pd
import pytest
import torch
from fake_gpu import FakeGpu
from helpers import (
    TINY,
    TINY_HOLDOUT,
    TINY_IMAGES,
    make_loans_table,
    merge_overrides,
    raises_user_error,
)
from torch import nn

from end2_lightning.acceleration import captured_step
from end2_lightning.data.batch import BatchPlan
from end2_lightning.training import checkpoints
from end2_lightning.training.step_policy import MIN_STEP_COUNT, should_capture_step

pytestmark = pytest.mark.usefixtures("short_detector_training", "without_figures")

GPU = ["trainer=gpu", "trainer.devices=[0]"]
SPIRAL = merge_overrides(*TINY, "ensemble.epochs=12", "model.epochs=4", "control=false")
TABLE = [
    "data=table",
    "data.path=loans.csv",
    "data.target=income",
    "data.task=regression",
    *TINY_HOLDOUT,
]
IMAGES = merge_overrides(
    "data=cifar10",
    *TINY_IMAGES,
    "net.widths=[8]",
    "ensemble.batch_size=16",
    "model.batch_size=16",
    "control=false",
)
FALLBACK_MESSAGE = "runs eagerly"


class SynchronizingNetwork(nn.Linear):
    """Reads a tensor's value in Python, which a graph cannot do."""

    def __init__(self, input_shape, output_size):
        super().__init__(input_shape[0], output_size)

    def forward(self, inputs):
        if inputs.is_cuda:
            inputs = inputs / inputs.abs().max().item()
        return super().forward(inputs)


class StatefulNetwork(SynchronizingNetwork):
    """Changes sign with each training call, which a graph would miss."""

    sign = 1

    def forward(self, inputs):
        if self.training:
            self.sign = -self.sign
        return self.sign * nn.Linear.forward(self, inputs)


def decide_capture(workspace, *overrides, step_count=MIN_STEP_COUNT):
    """Return the decision for the student of a spiral run on a simulated GPU."""
    with FakeGpu():
        plan = workspace.prepare_experiment(*TINY, *GPU, *overrides)
    return should_capture_step(
        plan.students.spec, plan.resources, BatchPlan(1, 0, 1, 1, step_count)
    )


def test_auto_captures_only_long_fits(workspace):
    assert decide_capture(workspace)
    assert not decide_capture(workspace, step_count=MIN_STEP_COUNT - 1)
    assert not decide_capture(workspace, "trainer.cuda_graphs=false")


def test_custom_network_is_captured_only_on_request(workspace):
    custom_network = f"net._target_={__name__}.StatefulNetwork"
    assert not decide_capture(workspace, custom_network)
    assert decide_capture(workspace, custom_network, "trainer.cuda_graphs=true", step_count=1)


@pytest.mark.parametrize(
    "override",
    [
        "+trainer.detect_anomaly=true",
        "+trainer.accumulate_grad_batches=2",
        "+trainer.profiler=simple",
        "trainer.precision=16-mixed",
        "trainer.precision=64-true",
        "model.optimizer=soap",
    ],
)
def test_unsupported_setting_disables_auto_and_rejects_true(workspace, override):
    assert not decide_capture(workspace, override)
    with raises_user_error("unsupported_setting", match=r"trainer\.cuda_graphs"):
        decide_capture(workspace, override, "trainer.cuda_graphs=true")


@pytest.mark.parametrize(
    ("value", "code"), [("true", "unsupported_setting"), ("always", "invalid_choice")]
)
def test_invalid_setting_on_cpu_is_rejected(workspace, value, code):
    result = workspace.run_command(*TINY, f"trainer.cuda_graphs={value}")
    assert "trainer.cuda_graphs" in result.assert_user_error(code)


@pytest.mark.parametrize(("actual", "is_close"), [(2.005, True), (2.02, False), (torch.nan, False)])
def test_update_comparison_is_relative_to_step_length(actual, is_close):
    initial = torch.tensor([1.0, torch.nan])
    expected = torch.tensor([2.0, torch.nan])
    assert (
        captured_step._are_updates_close([initial], [expected], [torch.tensor([actual, torch.nan])])
        == is_close
    )


def test_update_comparison_accepts_boolean_buffers():
    mask = torch.tensor([True, False])
    assert captured_step._are_updates_close([mask], [mask], [mask])
    assert not captured_step._are_updates_close([mask], [mask], [~mask])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "overrides",
    [
        [*SPIRAL, "net.dropout=0.1", "net.batch_norm=true", "model=end2", "temperature=annealed"],
        [*SPIRAL, "model=evidential", "ensemble.adversarial=true"],
        [*SPIRAL, "model=prior_network"],
        [*SPIRAL, "model=multi_head"],
        TABLE,
        IMAGES,
        [*IMAGES, "teacher.sample_size=2", "model.mixup=0.5", "augmentation.cutout=4"],
        [*SPIRAL, "ensemble.optimizer=sgd", "model=end2_direct"],
    ],
)
def test_replayed_training_equals_eager_training(workspace, image_sets, overrides):
    make_loans_table(400).to_csv(workspace.directory / "loans.csv", index=False)
    arguments = [*overrides, *GPU, "trainer.cuda_graphs=true", "refresh=all"]
    with mock.patch.object(
        captured_step, "_replay_graph", wraps=captured_step._replay_graph
    ) as replay:
        replayed = workspace.run_command(*arguments)
    assert replayed.exit_code == 0, replayed.stderr
    assert FALLBACK_MESSAGE not in replayed.stdout
    assert replay.call_count > 4 * captured_step.VERIFIED_STEP_COUNT

    with mock.patch.object(captured_step, "WARMUP_STEP_COUNT", 10**9):
        eager = workspace.run_command(*arguments)
    pd.testing.assert_frame_equal(
        replayed.deterministic_results, eager.deterministic_results, check_exact=True
    )


@pytest.mark.gpu
@pytest.mark.parametrize("network_name", ["SynchronizingNetwork", "StatefulNetwork"])
def test_uncapturable_network_trains_eagerly(workspace, network_name):
    result = workspace.run_command(
        *SPIRAL, *GPU, "trainer.cuda_graphs=true", f"net._target_={__name__}.{network_name}"
    )
    assert result.exit_code == 0, result.stderr
    assert FALLBACK_MESSAGE in result.stdout
    assert torch.rand(
        1, device="cuda"
    ).isfinite()  # A failed capture can leave the generator unusable.


@pytest.mark.gpu
@pytest.mark.parametrize(
    "overrides", [[*SPIRAL, "net.dropout=0.1"], merge_overrides(*IMAGES, "ensemble.epochs=4")]
)
def test_resumed_training_equals_uninterrupted_training(
    workspace, image_sets, monkeypatch, overrides
):
    arguments = [*overrides, *GPU, "trainer.cuda_graphs=true"]
    expected = workspace.run_command(*arguments, "paths.cache=other_cache")

    monkeypatch.setattr(checkpoints, "MIN_CHECKPOINT_INTERVAL_SECONDS", 0)
    original_run = captured_step.CapturedStep.run
    batches = []

    def run_until_interrupted(step, batch):
        batches.append(batch)
        if len(batches) == 20:
            raise KeyboardInterrupt
        return original_run(step, batch)

    monkeypatch.setattr(captured_step.CapturedStep, "run", run_until_interrupted)
    assert workspace.run_command(*arguments).exit_code != 0
    resumed = workspace.run_command(*arguments)
    assert "Resuming" in resumed.stdout
    pd.testing.assert_frame_equal(
        resumed.deterministic_results, expected.deterministic_results, check_exact=True
    )
