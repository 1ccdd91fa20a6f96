"""The LightningModules with networks that return one output per pixel or token."""

import pytest
import torch
from helpers import raises_user_error
from pytorch_lightning import Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from end2_lightning import (
    EnD2Module,
    IndividualModule,
    PriorNetworkModule,
    TransferDataModule,
    distill,
)

QUIET_OPTIONS = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
IGNORE_INDEX = 255
GENERATOR = torch.Generator().manual_seed(0)
TOKENS = torch.randn(12, 5, 4, generator=GENERATOR)
LABELS = torch.randint(3, (12, 5), generator=GENERATOR)
LABELS[torch.rand(12, 5, generator=GENERATOR) < 0.3] = IGNORE_INDEX


class PerPixel(nn.Module):
    """Applies `layer` to each pixel, and returns a dict as torchvision's segmentation models do."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, images):
        outputs = self.layer(images.movedim(1, -1))
        return {"out": outputs.movedim(-1, 1)}


def train_linear_student(inputs, labels, wrap=lambda layer: layer, use_loader=False, cache=None):
    """Train one linear layer in full batches. Return the module, the layer's weights and the test metrics."""
    torch.manual_seed(0)
    members = [wrap(nn.Linear(4, 3)) for _ in range(3)]
    layer = nn.Linear(4, 4)
    dataset = TensorDataset(inputs, labels)
    if use_loader:
        dataset = DataLoader(dataset, batch_size=100)

    module = EnD2Module(
        wrap(layer), classes=3, lr=0.05, label_weight=1.0, ignore_index=IGNORE_INDEX
    )
    datamodule = TransferDataModule(dataset, members, test=dataset, cache=cache)
    trainer = Trainer(max_epochs=5, **QUIET_OPTIONS)
    trainer.fit(module, datamodule)
    (metrics,) = trainer.test(module, datamodule, verbose=False)
    return module, layer.weight.detach(), metrics


def test_tokens_and_pixels_train_like_flattened_rows(tmp_path):
    is_labeled = LABELS != IGNORE_INDEX
    _, expected_weights, expected_metrics = train_linear_student(
        TOKENS[is_labeled], LABELS[is_labeled]
    )
    layouts = [
        (TOKENS, LABELS, {"use_loader": True}),
        (TOKENS.mT[..., None], LABELS[..., None], {"wrap": PerPixel, "cache": tmp_path}),
    ]
    for inputs, labels, options in layouts:
        module, weights, metrics = train_linear_student(inputs, labels, **options)
        assert torch.allclose(weights, expected_weights, atol=1e-4)
        assert metrics == pytest.approx(expected_metrics, abs=2e-3)
        prediction = module(inputs)
        assert prediction.knowledge.shape == labels.shape
        assert prediction.data.shape == labels.shape
        assert prediction.mean.shape[:-1] == labels.shape

    with raises_user_error("unsupported_bundle", "pixel or token"):
        module.save(tmp_path / "bundle")


@pytest.mark.parametrize(
    ("output_size", "labels", "pattern"),
    [
        (3, LABELS[:, 0], "5 positions per input.* labels .*one position per input"),
        (2, LABELS, r"\[B, T, 3\] for tokens"),
    ],
)
def test_mismatched_output_shape_raises(output_size, labels, pattern):
    module = IndividualModule(nn.Linear(4, output_size), classes=3)
    loader = DataLoader(TensorDataset(TOKENS, labels % 3), batch_size=4)
    with raises_user_error("output_shape_mismatch", pattern):
        Trainer(max_epochs=1, **QUIET_OPTIONS).fit(module, loader)


def test_prior_network_trains_on_batches_of_only_auxiliary_rows():
    module = PriorNetworkModule(nn.Linear(4, 3), classes=3, ignore_index=IGNORE_INDEX)
    datamodule = TransferDataModule(
        TensorDataset(TOKENS, LABELS), auxiliary=TensorDataset(-TOKENS), batch_size=1
    )
    trainer = Trainer(max_epochs=1, **QUIET_OPTIONS)
    trainer.fit(module, datamodule)
    assert trainer.global_step == 2 * len(TOKENS)
    assert trainer.callback_metrics["train/loss"].isfinite()


def test_distill_rejects_per_token_members():
    with raises_user_error("unsupported_member", "pixel or token"):
        distill([nn.Linear(4, 3)], TOKENS, LABELS[:, 0] % 3)
