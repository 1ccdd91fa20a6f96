"""Distillation with a user's loaders, batch formats, optimizers and checkpoints, from Python and in a sweep."""

import shutil
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from helpers import raises_user_error
from pytorch_lightning import Trainer
from pytorch_lightning.cli import LightningCLI
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from user_pipeline import (
    BlobDataModule,
    Classifier,
    Net,
    corrupt_checkpoint,
    make_blobs,
    train_members,
    unpack_batch,
)

from end2_lightning import (
    EnD2Module,
    IndividualModule,
    PriorNetworkModule,
    TransferDataModule,
    load,
    load_checkpoints,
)

OOD_IMAGES = 8 * torch.randn(200, 2, 2, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def checkpoint_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("members")
    train_members(directory)
    return directory


@pytest.fixture
def members(checkpoint_directory):
    torch.manual_seed(0)
    return load_checkpoints(checkpoint_directory / "*.ckpt", Classifier)


def build_trainer(**options):
    return Trainer(
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def make_dataset(row_count, seed=0):
    return TensorDataset(*make_blobs(row_count, seed))


def make_dict_items():
    return [{"image": image, "label": label} for image, label in make_dataset(60)]


def compute_accuracy(scores, labels):
    return (scores.argmax(1) == labels).double().mean()


def test_distillation_uses_custom_datamodule_optimizer_and_scheduler(members, tmp_path):
    ood_sets = {
        "far": TensorDataset(OOD_IMAGES[100:]),
        "same": DataLoader(make_dataset(100, seed=9), batch_size=40),
    }
    datamodule = TransferDataModule(
        BlobDataModule(),
        teacher=members,
        auxiliary=OOD_IMAGES[:100],
        ood=ood_sets,
        unpack=unpack_batch,
    )
    module = EnD2Module(
        Net(4),
        classes=3,
        optimizer=partial(torch.optim.RMSprop, lr=0.01),
        schedule=partial(torch.optim.lr_scheduler.StepLR, step_size=10, gamma=0.5),
    )
    trainer = build_trainer(max_epochs=20, check_val_every_n_epoch=20)
    trainer.fit(module, datamodule)
    optimizer = trainer.optimizers[0]
    (parameter_group,) = optimizer.param_groups
    assert type(optimizer) is torch.optim.RMSprop
    assert parameter_group["lr"] == 0.01 / 4
    assert parameter_group["weight_decay"] == 0

    metrics = trainer.test(module, datamodule, verbose=False)[0]
    assert metrics["test/error"] < 0.1
    assert metrics["test/agreement"] > 0.95
    assert 0.4 < metrics["test/ood_auroc_knowledge/same"] < 0.6
    mean_auroc = (metrics["test/ood_auroc_total/far"] + metrics["test/ood_auroc_total/same"]) / 2
    assert metrics["test/ood_auroc_total"] == pytest.approx(mean_auroc, abs=1e-6)
    assert sum(len(prediction.total) for prediction in trainer.predict(module, datamodule)) == 300

    images, _ = make_blobs(50, seed=7)
    expected_mean = module(images).mean
    module.save(tmp_path / "bundle")
    assert (
        load(tmp_path / "bundle").predict(images)["prediction"].tolist()
        == expected_mean.argmax(1).tolist()
    )

    trainer.save_checkpoint(tmp_path / "student.ckpt")
    restored_module = EnD2Module.load_from_checkpoint(
        tmp_path / "student.ckpt", net=Net(4), weights_only=True
    )
    assert torch.equal(restored_module(images).mean, expected_mean)
    with raises_user_error("missing_checkpoint_argument", "optimizer="):
        build_trainer(max_epochs=1).fit(restored_module, datamodule)


def test_overwritten_checkpoint_invalidates_sweep_cache(
    checkpoint_directory, workspace, without_figures
):
    shutil.copytree(checkpoint_directory, workspace.directory / "members")
    overrides = [
        "data=datamodule",
        "data.module=user_pipeline.BlobDataModule",
        "data.unpack=[image,label]",
        "teacher=checkpoints",
        "teacher.paths=members/*.ckpt",
        "teacher.module=user_pipeline.Classifier",
        "model.epochs=8",
        "model.optimizer=user_pipeline.Optimizer",
        "model.schedule={_target_:user_pipeline.Schedule,step_size:4}",
    ]
    sweep_command = ["-m", "model=end,end2_matched", *overrides]
    first_sweep = workspace.run_command(*sweep_command)
    assert first_sweep.exit_code == 0, first_sweep.stderr
    assert first_sweep.trained_counts == (0, 2)
    assert len(first_sweep.get_method_rows("individual")) == 5
    assert first_sweep.results["error"].max() < 0.15
    assert workspace.run_command(*sweep_command).trained_counts == (0, 0)

    corrupt_checkpoint(workspace.directory / "members" / "member2.ckpt")
    second_sweep = workspace.run_command(*sweep_command)
    member_errors = second_sweep.get_method_rows("individual")["error"].tolist()
    corrupted_member_error = member_errors.pop(2)
    assert second_sweep.trained_counts == (0, 2)
    assert corrupted_member_error > 0.85
    assert max(member_errors) < 0.15

    oversized_run = workspace.run_command(*overrides, "ensemble.size=6")
    assert "ensemble.size=5" in oversized_run.assert_user_error("conflicting_settings")


def test_load_checkpoints_rejects_pickled_object(tmp_path):
    torch.save({"state_dict": Net().state_dict(), "module": Net()}, tmp_path / "a.ckpt")
    with raises_user_error("invalid_checkpoint", "a.ckpt.* would run code"):
        load_checkpoints(tmp_path / "a.ckpt", Net)


def test_load_checkpoints_forwards_constructor_arguments(tmp_path):
    network = Net(5)
    torch.save(network.state_dict(), tmp_path / "a.pt")
    with raises_user_error("invalid_checkpoint", "a.pt does not fit Net"):
        load_checkpoints(tmp_path / "a.pt", Net)
    (member,) = load_checkpoints(tmp_path / "a.pt", Net, output_size=5)
    assert torch.equal(member(OOD_IMAGES), network(OOD_IMAGES))


class InfiniteDataset(IterableDataset):
    def __iter__(self):
        while True:
            seed = int(torch.randint(1000, ()))
            yield from make_dataset(90, seed)


def test_infinite_dataset_trains_student_and_prior_network(members):
    images, labels = make_blobs(200, seed=1)
    student = EnD2Module(Net(4), classes=3, lr=0.03)
    prior_network = PriorNetworkModule(Net(), classes=3, lr=0.03)
    for module in (student, prior_network):
        auxiliary_loader = DataLoader(OOD_IMAGES, batch_size=16)
        datamodule = TransferDataModule(
            InfiniteDataset(), members, auxiliary=auxiliary_loader, batch_size=32
        )
        build_trainer(max_steps=100).fit(module, datamodule)
        assert compute_accuracy(module(images).mean, labels) > 0.85


def test_dataloader_rejects_stored_teacher_outputs(members, tmp_path):
    loader = DataLoader(make_dataset(60), batch_size=30, shuffle=True)
    cached_datamodule = TransferDataModule(loader, members, cache=tmp_path)
    precomputed_datamodule = TransferDataModule(loader, torch.zeros(60, 2, 3))
    for datamodule in (cached_datamodule, precomputed_datamodule):
        with raises_user_error("teacher_outputs_unavailable", "stored outputs"):
            build_trainer(max_epochs=1).fit(EnD2Module(Net(4), classes=3), datamodule)


def test_dict_batches_require_unpack():
    module = IndividualModule(Net(), classes=3)
    with raises_user_error("invalid_batch", "unpack"):
        build_trainer(max_epochs=1).fit(module, TransferDataModule(BlobDataModule()))


def test_dataset_of_dicts_is_cached(members, tmp_path):
    datamodule = TransferDataModule(make_dict_items(), members, unpack=unpack_batch, cache=tmp_path)
    build_trainer(max_epochs=1).fit(EnD2Module(Net(4), classes=3), datamodule)
    assert list(tmp_path.rglob("members*"))


class DictInputNetwork(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, inputs):
        return self.network(dict(**inputs)["pixels"])


def test_network_inputs_may_be_dict(members):
    def unpack_to_dict(batch):
        return {"pixels": batch["image"]}, batch["label"]

    loader = DataLoader(make_dict_items(), batch_size=20)
    teacher = [DictInputNetwork(member) for member in members]
    datamodule = TransferDataModule(loader, teacher, unpack=unpack_to_dict)
    network = Net(4)
    module = EnD2Module(DictInputNetwork(network), classes=3, lr=0.05)
    build_trainer(max_epochs=15).fit(module, datamodule)
    images, labels = make_blobs(60, seed=0)
    assert compute_accuracy(network(images)[:, :3], labels) > 0.85


def test_gradient_accumulation_and_compilation_preserve_results(members, tmp_path):
    def train_student(batch_size, is_compiled=False, **trainer_options):
        torch.manual_seed(0)
        network = Net(4)
        if is_compiled:
            network = torch.compile(network, backend="eager")
        module = EnD2Module(network, classes=3, lr=0.01)
        datamodule = TransferDataModule(DataLoader(make_dataset(80), batch_size), members)
        build_trainer(max_epochs=3, **trainer_options).fit(module, datamodule)
        return module

    expected_mean = train_student(batch_size=40)(OOD_IMAGES).mean
    accumulating_module = train_student(batch_size=10, accumulate_grad_batches=4)
    assert torch.allclose(accumulating_module(OOD_IMAGES).mean, expected_mean, atol=1e-4)

    compiled_module = train_student(batch_size=40, is_compiled=True)
    compiled_module.trainer.save_checkpoint(tmp_path / "compiled.ckpt")
    compiled_module.save(tmp_path / "bundle")
    restored_module = EnD2Module.load_from_checkpoint(tmp_path / "compiled.ckpt", net=Net(4))
    assert torch.allclose(restored_module(OOD_IMAGES).mean, expected_mean)
    predictions = load(tmp_path / "bundle").predict(OOD_IMAGES)
    assert predictions["p_0"].tolist() == pytest.approx(expected_mean[:, 0].tolist(), abs=1e-4)


class CheckpointTransferDataModule(TransferDataModule):
    def __init__(self, checkpoint_pattern: str):
        members = load_checkpoints(checkpoint_pattern, Classifier)
        super().__init__(BlobDataModule(), members, unpack=unpack_batch)


def test_lightning_cli_trains_and_reloads_module(checkpoint_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = {
        "model": {
            "net": {"class_path": "user_pipeline.Net", "init_args": {"output_size": 4}},
            "classes": 3,
            "optimizer": {"class_path": "torch.optim.RMSprop", "init_args": {"lr": 0.02}},
            "schedule": {
                "class_path": "torch.optim.lr_scheduler.ExponentialLR",
                "init_args": {"gamma": 0.5},
            },
        },
        "data": {"checkpoint_pattern": f"{checkpoint_directory}/*.ckpt"},
        "trainer": {"max_epochs": 2},
    }
    arguments = {"fit": config, "subcommand": "fit"}
    with mock.patch.object(sys, "argv", ["train"]):
        cli = LightningCLI(
            EnD2Module, CheckpointTransferDataModule, args=arguments, seed_everything_default=0
        )
    assert cli.trainer.optimizers[0].param_groups[0]["lr"] == 0.005
    assert cli.trainer.callback_metrics["val/error"] < 0.2
    restored_module = EnD2Module.load_from_checkpoint(
        cli.trainer.checkpoint_callback.best_model_path, net=Net(4)
    )
    assert torch.equal(restored_module(OOD_IMAGES).mean, cli.model(OOD_IMAGES).mean)


def test_laplace_posterior_is_fitted_in_module_and_bundle(tmp_path):
    torch.manual_seed(0)
    module = IndividualModule(Net(), classes=3, method="laplace", lr=0.03)
    build_trainer(max_epochs=10).fit(module, TransferDataModule(make_dataset(200), batch_size=40))
    module.save(tmp_path)

    images, _ = make_blobs(200, seed=1)
    ood_knowledge = module(OOD_IMAGES).knowledge
    assert ood_knowledge.mean() > 2 * module(images).knowledge.mean()
    bundle_knowledge = load(tmp_path).predict(OOD_IMAGES)["knowledge_uncertainty"]
    assert bundle_knowledge.tolist() == pytest.approx(ood_knowledge.tolist(), abs=0.03)
