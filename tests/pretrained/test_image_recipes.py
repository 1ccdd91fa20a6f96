"""Image experiments: the published CIFAR-10 recipe, the large networks, the MNIST study and CIFAR-100."""

import os

import numpy as np
import pytest
from helpers import TINY_IMAGES
from torch import nn

from end2_lightning import load
from end2_lightning.experiment import serving_costs
from end2_lightning.models.convnet import VGG16
from end2_lightning.optimizers import compute_triangle_factor
from end2_lightning.training import time_estimation

PAPER_OVERRIDES = ["data=cifar10", "net=vgg16", "recipe=paper"]


def test_paper_recipe_matches_published_hyperparameters(workspace):
    config = workspace.compose_config(*PAPER_OVERRIDES, "model=end2")

    assert config.ensemble.size == 100
    assert config.ensemble.epochs == 45
    assert config.ensemble.batch_size == 128
    assert config.ensemble.optimizer == "adam"
    assert config.net["dropout"] == 0.5

    assert config.model.epochs == 90
    assert config.model.warm_start is False
    assert config.temperature.schedule == "annealed"
    assert config.temperature.initial == 10
    assert config.get_student_network_spec()["dropout"] == 0.3

    assert config.augmentation.flip is True
    assert config.augmentation.shift == 4
    assert config.augmentation.rotation == 15
    assert config.augmentation.targets == "clean"

    factors = [compute_triangle_factor(epoch / 45) for epoch in (0, 15, 30, 45)]
    learning_rates = [config.ensemble.lr * factor for factor in factors]
    assert learning_rates == pytest.approx([1e-3, 1e-2, 1e-3, 1e-6])


def test_paper_recipe_sets_end_temperature(workspace):
    config = workspace.compose_config(*PAPER_OVERRIDES, "model=end")
    assert config.temperature.initial == 2.5


def test_vgg16_has_13_convolutions():
    network = VGG16((3, 32, 32), 10)
    convolutions = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
    assert len(convolutions) == 13


@pytest.mark.parametrize(
    "overrides",
    [[*PAPER_OVERRIDES, "model=end2"], ["data=cifar10", "net=resnet18"]],
    ids=["vgg", "resnet"],
)
@pytest.mark.usefixtures("tables_only")
def test_large_network_trains_and_loads(workspace, image_sets, monkeypatch, overrides):
    monkeypatch.setattr(serving_costs, "BATCH_SIZES", (1,))
    size_overrides = [
        "ensemble.size=1",
        "data.train_size=24",
        "data.test_size=10",
        "auxiliary.size=4",
    ]

    run = workspace.run_command(*overrides, *TINY_IMAGES, *size_overrides)

    assert run.results["diverged"].tolist() == [0, 0, 0], run.stderr
    images = np.load(image_sets / "cifar10.npz")["x_test"][:3]
    probabilities = load(run.directory).predict(images).filter(regex="^p_")
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)


def test_resnet18_recipe_applies_to_array_data(workspace):
    config = workspace.compose_config("data=arrays", "net=resnet18")

    assert config.ensemble.optimizer == "sgd"
    assert config.ensemble.weight_decay == 5e-4
    assert config.ensemble.holdout == 0


def test_time_estimate_is_printed_first_and_excludes_cached_members(
    workspace, image_sets, monkeypatch
):
    def estimate_one_second_per_row(spec, data, _, model_count):
        return model_count * time_estimation.count_trained_rows(spec, data)

    monkeypatch.setattr(time_estimation, "MIN_MULTIPLICATIONS_FOR_ESTIMATE", 0)
    monkeypatch.setattr(time_estimation, "estimate_training_seconds", estimate_one_second_per_row)
    monkeypatch.setattr(time_estimation, "estimate_inference_seconds", lambda *_: 0.0)
    overrides = ["data=cifar10", *TINY_IMAGES, "net.widths=[4]", "auxiliary=none"]

    first_run = workspace.run_command(*overrides)
    second_run = workspace.run_command(*overrides, "ensemble.size=3")

    # Each model trains on 180 rows, which takes 3 minutes.
    assert first_run.stdout.startswith("Expect about 9 min (members 6, students 3)")
    assert second_run.stdout.startswith("Expect about 6 min (members 3, students 3)")


def test_mnist_study_compares_ensembles_with_dropout(workspace, image_sets):
    (image_sets / "cifar10.npz").rename(image_sets / "mnist.npz")
    (image_sets / "tinyimagenet.npz").rename(image_sets / "notmnist.npz")

    run = workspace.run_command(
        "+experiment=mnist", *TINY_IMAGES[:3], "ensemble.size=1,3", "net.width=8"
    )

    assert run.trained_counts == (6, 1), run.stderr
    ensemble_results = run.get_method_rows("ensemble")
    assert ensemble_results["variant"].tolist() == [
        "ensemble",
        "ensemble",
        "adversarial",
        "adversarial",
    ]
    assert ensemble_results["nll"].nunique() == 4
    assert run.get_method_rows("mc_dropout")["nll"].nunique() == 2

    figure_names = {path.name for path in run.directory.glob("figures/*")}
    assert figure_names >= {"against_ensemble_size.pdf", "entropy_and_confidence.pdf"}


@pytest.mark.real_data
@pytest.mark.usefixtures("tables_only")
def test_cifar100_student_beats_chance(workspace):
    run = workspace.run_command(
        "data=cifar100",
        "data.train_size=3000",
        "data.test_size=500",
        "data.validation_size=20",
        "auxiliary=none",
        "net.widths=[16,32]",
        "ensemble.size=2",
        "ensemble.epochs=3",
        "ensemble.batch_size=100",
        "model.epochs=4",
        "model.batch_size=50",
        "model.warm_start=false",
        "augmentation.views=1",
        f"paths.data={os.environ['END2_TEST_DATA']}",
    )

    metrics = run.get_method_rows("end2_matched").iloc[0]
    # Chance has an error of 0.99 and an NLL of 4.6. Across seeds and CPUs, the error is about 0.92 ± 0.01.
    assert metrics["error"] < 0.96
    assert metrics["nll"] < 4.1
    assert metrics["agreement"] > 0.45
