"""Early stopping and Lightning's own callbacks in the training of ensemble members."""

import pandas as pd
import pytest
from helpers import TINY
from torch.nn import functional
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("short_detector_training", "without_figures")


def make_callback_override(name, class_name):
    return f"+callbacks.{name}._target_=pytorch_lightning.callbacks.{class_name}"


# Every model reaches this threshold in its first epoch.
STOP_OVERRIDES = [
    make_callback_override("stop", "EarlyStopping"),
    "+callbacks.stop.stopping_threshold=99",
]


def test_batched_members_stop_early_independently(workspace):
    overrides = [
        *TINY,
        "callbacks=early_stopping",
        "callbacks.early_stopping.patience=1",
        "ensemble.epochs=30",
        "ensemble.lr=0.2",
        "net.width=8",
        "trainer.precision=64-true",
    ]
    batched_plan = workspace.prepare_trained_experiment(*overrides)
    single_plan = workspace.prepare_trained_experiment(
        *overrides, "ensemble.size=1", "paths.cache=single"
    )

    members = batched_plan.ensemble.members
    epoch_counts = [len(member.curves["loss"]) for member in members]
    assert max(epoch_counts) < 30
    assert len(set(epoch_counts)) > 1
    assert_close(members[0].weights, single_plan.ensemble.members[0].weights)

    # The member has the weights of its best epoch, which is not its last.
    logits = batched_plan.ensemble.get_split_outputs("val").read_member(0)
    nll = functional.cross_entropy(logits, batched_plan.data.dataset.validation.labels)
    nll_by_epoch = members[0].curves["val_nll"]
    best_nll = pytest.approx(min(nll_by_epoch), rel=1e-4)
    assert nll.item() == best_nll
    assert nll_by_epoch[-1] != best_nll


def test_read_only_callback_keeps_member_key(workspace):
    default_plan = workspace.prepare_experiment(*TINY)
    monitored_plan = workspace.prepare_experiment(
        *TINY, make_callback_override("rate", "LearningRateMonitor")
    )
    assert monitored_plan.ensemble.teacher_keys == default_plan.ensemble.teacher_keys


def test_lightning_early_stopping_and_checkpoint_apply_to_each_model(workspace):
    checkpoint_override = make_callback_override("checkpoint", "ModelCheckpoint")

    run = workspace.run_command(
        *TINY,
        *STOP_OVERRIDES,
        "+callbacks.stop.monitor=val/nll",
        checkpoint_override,
        "ensemble.size=2",
    )

    curves = pd.read_csv(run.directory / "curves.csv")
    assert set(curves["epoch"]) == {0}, run.stderr
    assert len(list(run.directory.rglob("*.ckpt"))) == 3


def test_unknown_monitor_error_lists_logged_metrics(workspace):
    run = workspace.run_command(*TINY, *STOP_OVERRIDES, "+callbacks.stop.monitor=nll")
    assert "val/nll" in run.assert_user_error()
