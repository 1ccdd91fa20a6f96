"""Callbacks do not change the split, and a pretrained teacher is not evaluated on rows that it may have trained on."""

import numpy as np
import pytest
import torch
from helpers import raises_user_error
from user_pipeline import Net, make_blobs

from end2_lightning import EnD2Warning

CALLBACK_OVERRIDE_PREFIX = "+callbacks.custom._target_=pytorch_lightning.callbacks"


@pytest.fixture
def array_overrides(workspace):
    """The overrides for a file of 60 rows."""
    inputs, labels = make_blobs(60, 0)
    np.savez(workspace.directory / "rows.npz", x_train=inputs.flatten(1), y_train=labels)
    data_overrides = [
        "data=arrays",
        "data.path=rows.npz",
        "data.split=random",
        "data.validation_size=null",
    ]
    return [*data_overrides, "net=mlp", "auxiliary=none", "ensemble.size=1"]


@pytest.mark.parametrize("callback", ["ModelSummary", "Timer"])
def test_callback_does_not_change_split(workspace, array_overrides, callback):
    plan = workspace.prepare_experiment(*array_overrides, f"{CALLBACK_OVERRIDE_PREFIX}.{callback}")
    assert len(plan.data.dataset.train) == 60
    assert plan.splits[0].folds


def test_callback_that_monitors_validation_reserves_validation_rows(workspace, array_overrides):
    with pytest.warns(EnD2Warning, match=r"validation_for_callback: callbacks\.custom"):
        plan = workspace.prepare_experiment(
            *array_overrides,
            f"{CALLBACK_OVERRIDE_PREFIX}.EarlyStopping",
            "+callbacks.custom.monitor=val/nll",
        )
    assert len(plan.data.dataset.validation) > 0


def test_checkpoints_are_in_sample_without_test_file(workspace, array_overrides):
    torch.save(Net().state_dict(), workspace.directory / "member.pt")
    overrides = [
        *array_overrides,
        "teacher=checkpoints",
        "teacher.paths=member.pt",
        "teacher.module=user_pipeline.Net",
    ]
    ensemble = workspace.prepare_experiment(*overrides, "data.validation_size=0.1").ensemble
    assert ensemble.is_in_sample
    assert [finding.code for finding in ensemble.collect_findings()] == ["in_sample_ensemble"]
    with raises_user_error("no_unseen_rows", match=r"gate\.error"):
        workspace.prepare_experiment(*overrides, "gate.error=0.1")

    inputs, labels = make_blobs(30, 1)
    np.savez(workspace.directory / "new.npz", x=inputs.flatten(1), y=labels)
    ensemble = workspace.prepare_experiment(*overrides, "data.test=new.npz").ensemble
    assert not ensemble.is_in_sample
    assert ensemble.has_seen_validation_rows
