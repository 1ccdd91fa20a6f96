"""`teacher.top_k`: what the cache stores, and which experiments use it."""

import numpy as np
import pytest
import torch
from helpers import TINY, TINY_IMAGES, raises_user_error
from torch.testing import assert_close

from end2_lightning import load
from end2_lightning.experiment import top_k
from end2_lightning.losses.categorical import predict_ensemble
from end2_lightning.teachers import ensemble

IMAGES = [*TINY_IMAGES, "data=cifar10", "net.widths=[4,4]", "augmentation.views=2"]


def test_summary_of_each_view_equals_that_of_cached_logits(workspace, image_sets, monkeypatch):
    monkeypatch.setattr(ensemble, "VALUES_PER_UNCACHED_CHUNK", 1000)
    top_k_plan = workspace.prepare_trained_experiment(*IMAGES, "teacher.top_k=3")
    summaries = top_k_plan.ensemble.get_transfer_outputs(view_count=2)
    cached_paths = list(workspace.directory.glob("cache/*/outputs/*/*.safetensors"))
    assert len(cached_paths) == 2 * len(top_k_plan.data.transfer_inputs)

    dense_plan = workspace.prepare_trained_experiment(*IMAGES, "teacher.top_k=null")
    assert dense_plan.trained_counts.total() == 0
    dense_outputs = dense_plan.ensemble.get_transfer_outputs(view_count=2)
    for view_summaries, view_outputs in zip(summaries, dense_outputs, strict=True):
        for actual, outputs in zip(view_summaries, view_outputs, strict=True):
            summary = actual.summary
            expected = predict_ensemble(torch.cat(list(outputs.iterate_chunks()))).map(
                torch.Tensor.float
            )
            assert_close(summary.probabilities[:, :3], expected.mean.topk(3).values)
            assert_close(
                summary.probabilities[:, :3], expected.mean.gather(1, summary.class_indices)
            )
            assert_close(summary.total, expected.total)
            assert_close(summary.knowledge, expected.knowledge)


def test_uncached_outputs_keep_member_order_of_mixed_teachers(workspace):
    overrides = [*TINY, "teacher=mixed", "teacher.max_trees=2"]
    outputs = []
    for value in ("1", "null"):
        plan = workspace.prepare_trained_experiment(*overrides, f"teacher.top_k={value}")
        outputs.append(plan.ensemble.get_split_outputs("test"))
    uncached, cached = outputs
    assert_close(list(uncached.iterate_chunks()), list(cached.iterate_chunks()))
    assert_close(uncached.read_member(1), cached.read_member(1))


@pytest.mark.parametrize("model", ["end2_matched", "end2_direct", "end"])
def test_top_k_of_all_but_one_class_equals_dense_run(shared_workspace, tables_only, model):
    runs = []
    for value in ("null", "2"):
        runs.append(shared_workspace.run_command(*TINY, f"model={model}", f"teacher.top_k={value}"))
    dense_run, top_k_run = runs
    assert top_k_run.trained_counts == (0, 1), top_k_run.stderr
    for column in ("nll", "mean_kl", "knowledge_uncertainty"):
        np.testing.assert_allclose(top_k_run.results[column], dense_run.results[column], rtol=1e-3)
    assert len(load(top_k_run.directory).predict(np.zeros((4, 2)))) == 4


def test_top_k_run_stores_no_member_outputs_and_reuses_summary(workspace, tables_only):
    command = [*TINY, "teacher.top_k=1", "auxiliary=none"]
    first_run = workspace.run_command(*command)
    (path,) = workspace.directory.glob("cache/*/outputs/*/*.safetensors")
    content = path.read_bytes()

    second_run = workspace.run_command(*command, "refresh=student")
    assert path.read_bytes() == content
    assert second_run.deterministic_results.equals(first_run.deterministic_results)


@pytest.mark.parametrize(
    ("max_dense_count", "model", "expected"),
    [(3, "end2_matched", None), (2, "end2_matched", top_k.AUTO_TOP_K), (2, "end2", None)],
)
def test_auto_needs_many_classes_and_suitable_loss(
    workspace, monkeypatch, max_dense_count, model, expected
):
    monkeypatch.setattr(top_k, "MAX_DENSE_CLASS_COUNT", max_dense_count)
    assert workspace.prepare_experiment(*TINY, f"model={model}").ensemble.top_k == expected


@pytest.mark.parametrize(
    ("overrides", "code", "match"),
    [
        ("teacher.top_k=0", "invalid_value", "at least 1"),
        ("teacher.top_k=true", "invalid_value", "at least 1"),
        ("teacher.top_k=2 model=end2", "unsupported_setting", "every member's logits"),
        ("teacher.top_k=2 model=end temperature.initial=2", "unsupported_setting", "temperature"),
        ("teacher.top_k=2 teacher.sample_size=2", "unsupported_setting", "sample_size"),
        ("teacher.top_k=2 data=cubic", "unsupported_setting", "regression"),
    ],
)
def test_unusable_top_k_raises(workspace, overrides, code, match):
    with raises_user_error(code, match):
        workspace.prepare_experiment(*overrides.split())
