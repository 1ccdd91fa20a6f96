"""`teacher.sample_size`: random members label the very views that the student sees. Also mixup and cutout."""

import pytest
import torch
from fake_gpu import FakeGpu
from helpers import TINY, TINY_IMAGES, merge_overrides, raises_user_error
from torch.testing import assert_close

from end2_lightning.cache.legacy_keys import compute_second_release_names
from end2_lightning.config import AugmentationConfig, TemperatureConfig, TrainingConfig
from end2_lightning.data.augmentation import ImageAugmentation
from end2_lightning.data.batched_loader import BatchedLoader, TransferSet
from end2_lightning.experiment.students import compute_teacher_outputs, train_students
from end2_lightning.hydra_app.ineffective_overrides import find_ineffective_overrides
from end2_lightning.losses.categorical import DistillationLoss, SupervisedLoss
from end2_lightning.teachers.sampled import SampledTeacher

pytestmark = pytest.mark.usefixtures("short_detector_training", "without_figures")

IMAGES = merge_overrides(
    "data=cifar10", *TINY_IMAGES, "net.widths=[4]", "trainer.precision=32", "ensemble.size=5"
)
SAMPLING = ["teacher.sample_size=2", "model.mixup=0.5"]


def build_loader(plan, method, teacher=None):
    architecture = plan.ensemble.teachers[0].spec.architecture
    training_config = TrainingConfig(epochs=4, batch_size=40, mixup=0.5)
    transfer_set = TransferSet(plan.data, sampled_teacher=teacher)
    return BatchedLoader(
        [transfer_set], [1], architecture, method, training_config, TemperatureConfig()
    )


def test_sampled_members_label_student_inputs(workspace, image_sets):
    plan = workspace.prepare_trained_experiment(*IMAGES, "augmentation.cutout=3")
    teacher = SampledTeacher.from_ensemble(plan.ensemble, 2, plan.resources.hardware)
    loader = build_loader(plan, DistillationLoss(), teacher)
    architecture = plan.ensemble.teachers[0].spec.architecture
    networks = [architecture.restore_network(member.weights) for member in plan.ensemble.members]

    used_indices = set()
    for epoch in range(4):
        for batch in loader.iterate_epoch(epoch):
            member_indices = batch.member_indices.tolist()
            used_indices.update(member_indices)
            logits = torch.stack([networks[index](batch.inputs[0]) for index in member_indices], 1)
            assert len(set(member_indices)) == 2
            assert_close(batch.targets[0], logits.softmax(-1).mean(1))
            assert batch.is_auxiliary[batch.mixup_weights > 0].all()
    assert used_indices == set(range(5))


def test_mixup_interpolates_images_and_labels_alike(workspace, image_sets):
    loader = build_loader(workspace.prepare_experiment(*IMAGES), SupervisedLoss())
    raw_batch = next(loader.iterate_raw_epoch(0))

    mixed = loader.transform(raw_batch)
    plain = loader.transform(raw_batch._replace(mixup_weights=None))

    weights = raw_batch.mixup_weights[0]
    assert 0.2 < (weights > 0).double().mean() < 0.8
    mixing_matrix = torch.diag(1 - weights) + torch.diag(weights).roll(-1, dims=1)
    assert_close(mixed.targets[0].float(), mixing_matrix @ plain.targets[0].float())
    assert_close(mixed.inputs[0].flatten(1), mixing_matrix @ plain.inputs[0].flatten(1))


def test_cutout_fills_one_square_with_mean_color():
    augmentation = ImageAugmentation(AugmentationConfig(cutout=4), view_count=1)
    images = torch.rand(50, 12, 10, 3, generator=torch.Generator().manual_seed(0))
    params = augmentation.upload_params(augmentation.draw_params(50, 0, 0), torch.device("cpu"))

    views = augmentation.apply_params(images, params)

    is_masked = (views != images).any(-1)
    heights = is_masked.any(2).sum(1)
    widths = is_masked.any(1).sum(1)
    assert is_masked.sum((1, 2)).equal(heights * widths)
    assert set(heights.tolist()) == set(widths.tolist()) == {2, 3, 4}
    mean_colors = images.mean((1, 2), keepdim=True).expand_as(images)
    assert_close(views[is_masked], mean_colors[is_masked])


def test_sampled_run_shares_members_but_not_students(workspace, image_sets):
    overrides = [*IMAGES, "control=true"]
    sampled = workspace.run_command(*overrides, *SAMPLING)
    repeated = workspace.run_command(*overrides, *SAMPLING)
    cached = workspace.run_command(*overrides)

    assert sampled.trained_counts == (5, 1)
    assert repeated.trained_counts == (0, 0)
    assert cached.trained_counts == (0, 1)


@pytest.mark.parametrize("override", ["teacher.sample_size=2", "augmentation.cutout=3"])
def test_new_settings_match_no_legacy_cache_entry(workspace, image_sets, override):
    names = []
    for overrides in ([], [override]):
        plan = workspace.prepare_trained_experiment(*IMAGES, "ensemble.size=2", *overrides)
        key = plan.students.make_cache_key(plan.splits[0])
        names.append(set(compute_second_release_names(key)))
    assert names[0].isdisjoint(names[1])


def test_sampled_step_neither_waits_nor_uploads(workspace, image_sets):
    overrides = [*IMAGES, *SAMPLING, "ensemble.size=3", "model.batch_size=20", "trainer=gpu"]
    with FakeGpu() as gpu:
        plan = workspace.prepare_trained_experiment(*overrides, "augmentation.cutout=3")
        first_step_index = gpu.step_count
        train_students(plan.students, compute_teacher_outputs(plan.students))

    assert gpu.step_count > first_step_index + 3
    assert not gpu.step_synchronizations
    # The first step of the epoch uploads all of its random draws.
    assert [
        event for event in gpu.uploads if event.is_in_step and event.step_index > first_step_index
    ] == []


@pytest.mark.parametrize(
    ("overrides", "code", "pattern"),
    [
        (["teacher.sample_size=1"], "invalid_value", "sample_size=1"),
        (["teacher.sample_size=2", "model=end2_proxy"], "unsupported_setting", "end2_proxy"),
        (["teacher.sample_size=2", "augmentation.targets=clean"], "unsupported_setting", "clean"),
        (["model.mixup=0.5"], "unsupported_setting", r"model\.mixup.*teacher\.sample_size"),
    ],
)
def test_invalid_sampling_is_rejected(workspace, image_sets, overrides, code, pattern):
    with raises_user_error(code, match=pattern):
        workspace.prepare_experiment(*IMAGES, *overrides)


def test_mixup_without_images_is_rejected(workspace):
    with raises_user_error("unsupported_setting", match=r"ensemble\.mixup.*image"):
        workspace.prepare_experiment(*TINY, "ensemble.mixup=0.5")


@pytest.mark.parametrize("recipe", ["gpu", "gpu_large"])
@pytest.mark.parametrize("data_name", ["cifar10", "cifar100"])
def test_gpu_recipe_mixes_only_with_sampled_teacher(workspace, recipe, data_name):
    overrides = [f"recipe={recipe}", f"data={data_name}"]
    sampled = workspace.compose_config(*overrides)
    cached = workspace.compose_config(*overrides, "teacher.sample_size=null")

    assert sampled.net["_target_"] == "speedrun"
    assert sampled.teacher["sample_size"] > 1
    assert sampled.model.mixup > 0
    assert cached.model.mixup == 0


def test_gpu_recipe_for_other_data_is_rejected(workspace):
    with raises_user_error("unsupported_recipe", match="data=spiral"):
        workspace.compose_config("recipe=gpu")


@pytest.mark.parametrize(
    ("model", "override", "reason"),
    [
        ("end", "augmentation.views=3", "every step has new views"),
        ("individual", "teacher.sample_size=2", "has no teacher"),
    ],
)
def test_override_that_sampling_leaves_unused_warns(workspace, model, override, reason):
    plan = workspace.prepare_experiment(*TINY, f"model={model}", "teacher.sample_size=2")
    (finding,) = find_ineffective_overrides(plan, [override])
    assert reason in finding.sentence
