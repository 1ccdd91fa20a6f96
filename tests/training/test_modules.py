"""The public LightningModules and DataModule, in a user's Trainer."""

import lightning
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from helpers import raises_user_error
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss
from torch import nn
from torch.distributions import Categorical, Normal
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, TensorDataset

from end2_lightning import (
    DirichletMethod,
    EnD2Module,
    EnDModule,
    IndividualModule,
    PriorNetworkModule,
    TransferDataModule,
    load,
)
from end2_lightning.losses.dirichlet import ProxyDirichletLoss
from end2_lightning.serving.graph import RecordedGraph, record_graph

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
X = torch.randn(300, 4, generator=torch.Generator().manual_seed(0))
LABELS = {
    "classification": X[:, :3].argmax(1),
    "regression": 1e6 + 100 * X[:, 0].double(),
}
CLASS_COUNTS = {"classification": 3, "regression": None}
TRAIN_ROWS = slice(0, 193)
VALIDATION_ROWS = slice(193, 243)
TEST_ROWS = slice(243, 300)
AUXILIARY_INPUTS = 3 * X[:32]
TRANSFER_ROW_COUNT = len(X[TRAIN_ROWS]) + len(AUXILIARY_INPUTS)
HOOK_POSITIONS = ("before_transfer", "before_teacher", "after_teacher")


def build_network(output_size, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, output_size)
    )


def build_members(task="classification"):
    if task == "regression":
        targets = LABELS[task] + 10 * X[:, 1] ** 2
        return [LinearRegression().fit(X[start::3], targets[start::3]) for start in range(3)]
    torch.manual_seed(0)
    layers = [nn.Linear(4, 3) for _ in range(3)]
    for layer in layers:
        layer.weight.data += 4 * torch.eye(3, 4)
    return layers


def build_datamodule(task="classification", **options):
    labels = LABELS[task]
    defaults = {
        "teacher": build_members(task),
        "auxiliary": TensorDataset(AUXILIARY_INPUTS),
        "val": TensorDataset(X[VALIDATION_ROWS], labels[VALIDATION_ROWS]),
        "test": TensorDataset(X[TEST_ROWS], labels[TEST_ROWS]),
        "batch_size": 32,
    }
    train_set = TensorDataset(X[TRAIN_ROWS], labels[TRAIN_ROWS])
    return TransferDataModule(train_set, **(defaults | options))


def build_trainer(**options):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 4,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return pl.Trainer(**(defaults | options))


def fit_module(module, data, **trainer_options):
    build_trainer(**trainer_options).fit(module, data)
    return module.eval()


def build_student(**options):
    return EnD2Module(build_network(4), classes=3, **options)


class StopAfterSecondEpoch(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = trainer.current_epoch == 1


def assert_test_metrics_match(metrics, prediction, task):
    labels = LABELS[task][TEST_ROWS]
    if task == "classification":
        assert metrics["test/nll"] == pytest.approx(
            log_loss(labels, prediction.mean.detach()), rel=1e-5
        )
        assert metrics["test/agreement"] > 0.75
    else:
        rmse = (prediction.mean[:, 0] - labels).square().mean().sqrt()
        assert metrics["test/rmse"] == pytest.approx(rmse.item(), rel=1e-5)
        assert metrics["test/rmse"] < 50


def fit_with_interruption(build_module, task, directory):
    """Train for two epochs, resume from the checkpoint for two more, and return the path of the final checkpoint."""
    checkpoint = pl.callbacks.ModelCheckpoint(directory)
    first_trainer = build_trainer(
        callbacks=[StopAfterSecondEpoch(), checkpoint], enable_checkpointing=True
    )
    first_trainer.fit(build_module(), build_datamodule(task))
    assert (
        torch.load(checkpoint.best_model_path, weights_only=True)["hyper_parameters"]["lr"] == 0.05
    )

    second_trainer = build_trainer()
    second_trainer.fit(build_module(), build_datamodule(task), ckpt_path=checkpoint.best_model_path)
    second_trainer.save_checkpoint(directory / "last.ckpt")
    return directory / "last.ckpt"


@pytest.mark.parametrize(
    ("module_class", "task", "output_size"),
    [
        (IndividualModule, "classification", 3),
        (EnDModule, "classification", 3),
        (EnD2Module, "classification", 4),
        (PriorNetworkModule, "classification", 3),
        (IndividualModule, "regression", 2),
        (EnD2Module, "regression", 3),
    ],
)
def test_module_supports_trainer_lifecycle(tmp_path, module_class, task, output_size):
    def build_module():
        return module_class(build_network(output_size), CLASS_COUNTS[task], task=task, lr=0.05)

    module = build_module()
    logger = pl.loggers.CSVLogger(tmp_path)
    trainer = build_trainer(
        logger=logger, log_every_n_steps=1, callbacks=[pl.callbacks.EarlyStopping("val/nll")]
    )
    trainer.fit(module, build_datamodule(task))
    assert {"train/loss", "val/nll", "val/total_mae"} <= set(trainer.callback_metrics)
    assert "val/nll" in trainer.validate(module, build_datamodule(task), verbose=False)[0]

    inputs = X[TEST_ROWS]
    (metrics,) = trainer.test(module, build_datamodule(task), verbose=False)
    prediction = module.eval()(inputs)
    assert_test_metrics_match(metrics, prediction, task)
    assert (prediction.knowledge is not None) == (module_class in (EnD2Module, PriorNetworkModule))
    batch_predictions = trainer.predict(module, build_datamodule(task))
    assert_close(torch.cat([batch.mean for batch in batch_predictions]), prediction.mean)

    checkpoint_path = fit_with_interruption(build_module, task, tmp_path)
    resumed_module = module_class.load_from_checkpoint(
        checkpoint_path, net=build_network(output_size, seed=1)
    )
    assert_close(resumed_module.eval()(inputs).get_tensors(), prediction.get_tensors())

    # After `ddp_spawn`, the main process receives only the state dict.
    copied_module = build_module()
    copied_module.load_state_dict(module.state_dict())
    assert_close(copied_module.eval()(inputs).mean, prediction.mean)

    module.save(tmp_path / "bundle")
    predictor = load(tmp_path / "bundle")
    column_pattern = "^p_" if task == "classification" else "prediction"
    mean_columns = predictor.predict(inputs).filter(regex=column_pattern)
    np.testing.assert_allclose(mean_columns, prediction.mean.detach(), rtol=1e-7, atol=1e-4)
    assert predictor.predict(100 * inputs)["is_ood"].all()


def test_live_cached_and_precomputed_teachers_are_equivalent(tmp_path):
    transfer_inputs = torch.cat([X[TRAIN_ROWS], AUXILIARY_INPUTS])
    teacher_outputs = torch.stack([member(transfer_inputs) for member in build_members()], 1)

    def distill_and_predict(**options):
        module = fit_module(build_student(), build_datamodule(**options), max_epochs=1)
        return module(X).get_tensors()

    expected = distill_and_predict()
    for options in (
        {"cache": tmp_path},
        {"teacher": teacher_outputs},
        {"cache": tmp_path, "num_workers": 1},
    ):
        assert_close(distill_and_predict(**options), expected, rtol=1e-4, atol=1e-5)
    assert len(list(tmp_path.rglob("*.safetensors"))) == 3

    modified_members = build_members()
    modified_members[0].bias.data[0] += 1
    distill_and_predict(cache=tmp_path, teacher=modified_members)
    assert len(list(tmp_path.rglob("*.safetensors"))) == 6


class AugmentingDataset(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return (X[index] + torch.randn(4)).numpy()


def assert_teacher_matches_inputs(batch):
    expected = build_members()[1](batch.inputs).log_softmax(1)
    assert_close(batch.teacher[:, 1].float(), expected)


def test_teacher_runs_on_augmented_inputs():
    batches = []

    class StepRecordingModule(EnDModule):
        def training_step(self, batch, batch_index):
            batches.append(batch)
            return super().training_step(batch, batch_index)

    module = StepRecordingModule(build_network(3), classes=3)
    fit_module(module, TransferDataModule(AugmentingDataset(), build_members()), max_epochs=1)
    assert_teacher_matches_inputs(batches[0])


def test_cache_rejects_augmenting_dataset(tmp_path):
    with raises_user_error("nondeterministic_dataset", "cache=None"):
        datamodule = TransferDataModule(AugmentingDataset(), build_members(), cache=tmp_path)
        fit_module(EnDModule(build_network(3), classes=3), datamodule)


def apply_mixup(batch):
    return batch._replace(inputs=(batch.inputs + batch.inputs.flip(0)) / 2)


def apply_mixup_in_place(batch):
    batch.inputs.add_(batch.inputs.flip(0)).div_(2)
    return batch


def add_batch_hook(datamodule, position, transform):
    """Make `datamodule` apply `transform` to each batch, at one of `HOOK_POSITIONS`."""

    class HookedDataModule(TransferDataModule):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            if position == "before_transfer":
                return transform(batch)
            return super().on_before_batch_transfer(batch, dataloader_idx)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            if position == "before_teacher":
                batch = transform(batch)
            batch = super().on_after_batch_transfer(batch, dataloader_idx)
            if position == "after_teacher":
                batch = transform(batch)
            return batch

    datamodule.__class__ = HookedDataModule
    return datamodule


class BatchRecordingModule(EnDModule):
    def compute_row_losses(self, outputs, batch):
        self.last_batch = batch
        return super().compute_row_losses(outputs, batch)


def get_hooked_batch(position, transform, **datamodule_options):
    """Train for two steps with `transform` as a batch hook, and return the last batch that reached the loss."""
    datamodule = add_batch_hook(build_datamodule(**datamodule_options), position, transform)
    module = BatchRecordingModule(build_network(3), classes=3)
    fit_module(module, datamodule, max_steps=2, num_sanity_val_steps=0)
    return module.last_batch


@pytest.mark.parametrize("transform", [apply_mixup, apply_mixup_in_place])
@pytest.mark.parametrize("position", HOOK_POSITIONS)
def test_teacher_runs_on_inputs_modified_by_hook(tmp_path, position, transform):
    for cache in (tmp_path, None):
        batch = get_hooked_batch(position, transform, cache=cache)
        assert_close(batch.inputs, batch.inputs.flip(0))
        assert_teacher_matches_inputs(batch)
    with raises_user_error("teacher_outputs_unavailable", "hook"):
        get_hooked_batch(position, transform, teacher=torch.randn(TRANSFER_ROW_COUNT, 2, 3))


@pytest.mark.parametrize("position", HOOK_POSITIONS)
def test_hook_may_clone_inputs(position):
    def clone_inputs(batch):
        return batch._replace(inputs=batch.inputs.clone())

    teacher_outputs = torch.randn(TRANSFER_ROW_COUNT, 2, 3).log_softmax(2)
    batch = get_hooked_batch(position, clone_inputs, teacher=teacher_outputs)
    assert_close(batch.teacher.float(), teacher_outputs[batch.indices])


def test_hook_may_replace_teacher_outputs():
    def replace_teacher_outputs(batch):
        return apply_mixup(batch)._replace(teacher=0 * batch.teacher)

    teacher_outputs = torch.randn(TRANSFER_ROW_COUNT, 2, 3).log_softmax(2)
    batch = get_hooked_batch("after_teacher", replace_teacher_outputs, teacher=teacher_outputs)
    assert not batch.teacher.any()


def test_annealing_works_with_overridden_configure_optimizers():
    temperatures = []

    class CustomOptimizerModule(EnDModule):
        def configure_optimizers(self):
            return torch.optim.RMSprop(self.parameters())

        def compute_row_losses(self, outputs, batch):
            temperatures.append(batch.temperature)
            return super().compute_row_losses(outputs, batch)

    module = CustomOptimizerModule(build_network(3), classes=3, temperature=3.0, anneal=True)
    fit_module(module, build_datamodule(), max_steps=10)
    assert temperatures == pytest.approx([3, 3, 3, 3, 3, 2.5, 2, 1.5, 1, 1])


@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
def test_module_trains_with_trainer_precision_and_clipping(precision):
    module = fit_module(
        build_student(lr=0.05), build_datamodule(), precision=precision, gradient_clip_val=1.0
    )
    is_correct = module(X).mean.argmax(1) == LABELS["classification"]
    assert is_correct.double().mean() > 0.75


def test_members_trained_on_plain_loader_serve_as_teacher():
    class_names = ["a", "b", "c"]
    loader = DataLoader(TensorDataset(X, LABELS["classification"]), batch_size=50)
    members = []
    for seed in (0, 1):
        member = IndividualModule(build_network(3, seed), class_names, lr=0.05)
        members.append(fit_module(member, loader))

    student = EnD2Module(
        build_network(3), class_names, method=ProxyDirichletLoss(max_precision=50.0), lr=0.05
    )
    fit_module(student, build_datamodule(teacher=members))
    assert student.trainer.callback_metrics["val/agreement"] > 0.75
    assert student.hparams["method"] == {"_target_": "end2_proxy", "max_precision": 50.0}


def test_saved_convolutional_module_exports_to_onnx(tmp_path):
    images = X.view(-1, 1, 2, 2).repeat(1, 1, 3, 3)
    dataset = TensorDataset(images, LABELS["classification"])
    network = nn.Sequential(
        nn.Conv2d(1, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(64, 3),
    )
    module = IndividualModule(network, ["a", "b", "c"])
    fit_module(module, TransferDataModule(dataset, val=dataset), max_epochs=1)
    module.save(tmp_path / "bundle")
    load(tmp_path / "bundle").export(tmp_path / "model.onnx")
    predictions = load(tmp_path / "model.onnx").predict(images[:9].numpy())
    np.testing.assert_allclose(
        predictions.filter(regex="^p_"), module(images[:9]).mean.detach(), atol=1e-4
    )


class CustomLoss(DirichletMethod):
    def targets(self, teacher, temperature):
        return teacher.softmax(-1).mean(1)

    def loss(self, outputs, targets, temperature):
        return (self.predict(outputs).mean - targets).square().sum(-1)


def test_checkpoint_does_not_import_custom_method(tmp_path):
    path = tmp_path / "custom.ckpt"
    module = EnD2Module(build_network(3), classes=3, method=CustomLoss())
    fit_module(module, build_datamodule(), max_epochs=1)
    module.trainer.save_checkpoint(path)
    with raises_user_error("invalid_plugin", "method="):
        EnD2Module.load_from_checkpoint(path, net=build_network(3))
    restored_module = EnD2Module.load_from_checkpoint(
        path, net=build_network(3), method=CustomLoss()
    )
    assert isinstance(restored_module.method, CustomLoss)


class CustomLossWithPrior(CustomLoss):
    def __init__(self, prior=(0, 0, 0)):
        self.prior = prior

    def predict(self, outputs):
        return super().predict(outputs + outputs.new_tensor(self.prior))


def test_bundle_stores_list_arguments_of_method(tmp_path):
    module = EnD2Module(build_network(3), classes=3, method=CustomLossWithPrior(prior=[3, 0, 0]))
    fit_module(module, build_datamodule(), max_epochs=1)
    module.save(tmp_path / "bundle")
    predictor = load(tmp_path / "bundle", trust=True)
    assert predictor.model.method.prior == [3, 0, 0]
    np.testing.assert_allclose(
        predictor.predict(X).filter(regex="^p_"), module(X).mean.detach(), atol=1e-4
    )


@pytest.mark.parametrize(
    ("module_class", "output_size", "class_count", "options", "code", "pattern"),
    [
        (EnD2Module, 3, 3, {}, "output_shape_mismatch", "last layer to 4 outputs"),
        (EnD2Module, 4, 3, {"teacher": None}, "missing_teacher", "a teacher"),
        (EnD2Module, 5, 4, {}, "output_shape_mismatch", "4 classes"),
        (
            EnD2Module,
            4,
            3,
            {"teacher": torch.randn(193, 2, 3)},
            "teacher_outputs_unavailable",
            "rows for auxiliary",
        ),
        (PriorNetworkModule, 3, 3, {"auxiliary": None}, "missing_auxiliary_data", "auxiliary"),
        (IndividualModule, 2, 2, {"teacher": None}, "invalid_label", "the label 2"),
    ],
)
def test_fit_raises_on_mismatched_module_and_data(
    module_class, output_size, class_count, options, code, pattern
):
    module = module_class(build_network(output_size), class_count)
    with raises_user_error(code, pattern):
        fit_module(module, build_datamodule(**options))


def test_supervised_fit_raises_without_labels():
    module = IndividualModule(build_network(3), classes=3)
    with raises_user_error("missing_labels", "pairs"):
        fit_module(module, TransferDataModule(TensorDataset(X)))


def test_prior_network_rejects_regression():
    with raises_user_error("task_mismatch", "cannot use PriorNetworkLoss"):
        PriorNetworkModule(build_network(3), task="regression")


def test_classification_module_requires_classes():
    with raises_user_error("invalid_value", "task='regression'"):
        EnD2Module(build_network(4))


def test_datamodule_rejects_dict_items_without_unpack():
    with raises_user_error("invalid_batch", "a dict"):
        TransferDataModule([({"x": 1}, 0)])


def test_save_raises_without_data(tmp_path):
    with raises_user_error("missing_data", "data="):
        build_student().save(tmp_path / "bundle")


def test_annealing_rejects_unbounded_run():
    module = EnDModule(build_network(3), classes=3, temperature=3.0, anneal=True)
    with raises_user_error("invalid_trainer", "max_steps"):
        fit_module(module, build_datamodule(), max_epochs=-1, max_time="00:00:00:01")


def test_trainer_of_lightning_package_raises_documented_type_error():
    with pytest.raises(TypeError, match="`model` must be a `LightningModule`"):
        lightning.Trainer(barebones=True).fit(build_student(), build_datamodule())


def test_batch_size_can_change_after_construction():
    datamodule = build_datamodule()
    datamodule.batch_size = 7
    batch = next(iter(datamodule.train_dataloader()))
    assert len(batch.inputs) == 7


class TokenClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 8)
        self.head = nn.Linear(8, 3)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

    def forward(self, tokens):
        embeddings = self.embedding(tokens).view(tokens.shape[0], -1, 8)
        positions = torch.arange(5.0)[:, None]
        return self.head(self.encoder(embeddings + positions).mean(1))


def test_recorded_graph_allows_only_tensor_operators():
    network = TokenClassifier().eval()
    tokens = torch.randint(9, (7, 5))
    arguments, weights = record_graph(network, tokens[:2], (5,))
    del arguments["_target_"]
    graph = RecordedGraph((5,), 3, **arguments)
    graph.load_state_dict(weights)
    assert_close(graph(tokens.float()), network(tokens))

    for operator_name in (
        "aten.from_file.default",
        "aten.linear.__class__",
        "builtins.eval",
        "eval",
    ):
        arguments["steps"] = [[operator_name, [], {}]]
        with pytest.raises(ValueError, match=operator_name):
            RecordedGraph((5,), 3, **arguments)


@pytest.mark.parametrize(("task", "output_size"), [("classification", 4), ("regression", 3)])
def test_label_weight_adds_nll_of_labeled_rows(task, output_size):
    losses = []
    for label_weight in (0.0, 2.0):
        linear_layers = build_network(output_size)[::3]
        module = EnD2Module(
            linear_layers, CLASS_COUNTS[task], task=task, lr=0.0, label_weight=label_weight
        )
        trainer = build_trainer(max_epochs=1)
        trainer.fit(module, build_datamodule(task, batch_size=TRANSFER_ROW_COUNT))
        losses.append(trainer.callback_metrics["train/loss"].item())

    prediction = module(X[TRAIN_ROWS])
    labels = LABELS[task][TRAIN_ROWS]
    if task == "classification":
        nll = -Categorical(prediction.mean).log_prob(labels)
    else:
        scale = module.task.scale  # The loss is in standardized units.
        distribution = Normal(prediction.mean[:, 0] / scale, prediction.total.sqrt() / scale)
        nll = -distribution.log_prob(labels / scale)
    expected_difference = 2 * nll.sum().item() / TRANSFER_ROW_COUNT
    assert losses[1] - losses[0] == pytest.approx(expected_difference, rel=1e-4)


def test_label_weight_requires_method_with_teacher():
    with raises_user_error("invalid_value", "label_weight=1.0.* no teacher"):
        IndividualModule(build_network(3), classes=3, label_weight=1.0)


def test_label_weight_requires_labels():
    with raises_user_error("missing_labels", "train has none"):
        fit_module(
            build_student(label_weight=1.0), TransferDataModule(TensorDataset(X), build_members())
        )
