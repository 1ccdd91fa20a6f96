"""`load_checkpoints` restores what Lightning restores, and runs no code that a checkpoint names without trust."""

import sys
from typing import Any
from unittest import mock

import pytest
import pytorch_lightning as pl
import torch
from helpers import raises_user_error
from pytorch_lightning.cli import LightningCLI
from torch import nn

from end2_lightning import load_checkpoints

INPUTS = torch.randn(120, 4, generator=torch.Generator().manual_seed(0))


class LinearModule(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 3)

    def forward(self, inputs):
        return self.net(inputs)


class WeightAveragingModule(LinearModule):
    """Loads the checkpoint's averaged weights in place of its `state_dict`."""

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = checkpoint["averaged"]


class CompiledModule(LinearModule):
    """Has the prefix that `torch.compile` adds in its `state_dict` keys."""

    def __init__(self):
        super().__init__()
        self.net = torch.compile(self.net, backend="eager")


class ConfigurableModule(LinearModule):
    """Has arguments that LightningCLI stores as import paths."""

    def __init__(self, activation: nn.Module, extra: Any = None, dtype_factory: type | None = None):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(self.net, activation)


def save_checkpoint(module, path, **entries):
    """Save a minimal Lightning checkpoint of `module`, with additional or replaced `entries`."""
    checkpoint = {
        "state_dict": module.state_dict(),
        "pytorch-lightning_version": pl.__version__,
        "hyper_parameters": dict(module.hparams),
        **entries,
    }
    torch.save(checkpoint, path)
    return path


@pytest.fixture(scope="module")
def cli_module():
    """A `ConfigurableModule` that LightningCLI instantiated from a `class_path`."""
    activation = {"class_path": "torch.nn.LeakyReLU", "init_args": {"negative_slope": 0.3}}
    arguments = {"model": {"activation": activation}, "trainer": {"logger": False}}
    with mock.patch.object(sys, "argv", ["train"]):
        cli = LightningCLI(
            ConfigurableModule, args=arguments, run=False, seed_everything_default=False
        )
    return cli.model


@pytest.mark.parametrize(
    "factory",
    [WeightAveragingModule, lambda: WeightAveragingModule()],
    ids=["class", "function"],
)
def test_on_load_checkpoint_restores_averaged_weights(tmp_path, factory):
    averaged_module = LinearModule()
    path = save_checkpoint(
        WeightAveragingModule(), tmp_path / "a.ckpt", averaged=averaged_module.state_dict()
    )

    (member,) = load_checkpoints(path, factory)

    assert torch.equal(member(INPUTS), averaged_module(INPUTS))


@pytest.mark.parametrize("module_class", [CompiledModule, LinearModule])
def test_load_checkpoints_accepts_compiled_weights(tmp_path, module_class):
    saved_module = CompiledModule()
    torch.save(saved_module.state_dict(), tmp_path / "weights.pt")
    save_checkpoint(saved_module, tmp_path / "module.ckpt")

    members = load_checkpoints(tmp_path / "*", module_class)

    assert len(members) == 2
    for member in members:
        assert torch.equal(member.net.weight, saved_module.net.weight)


def test_load_checkpoints_instantiates_class_path(tmp_path, cli_module):
    path = save_checkpoint(cli_module, tmp_path / "a.ckpt")

    (member,) = load_checkpoints(path, ConfigurableModule)

    assert torch.equal(member(INPUTS), cli_module(INPUTS))


@pytest.mark.parametrize(
    "hyperparameters",
    [
        {"activation": {"class_path": "not_imported.Layer"}},
        {"activation": "not_imported.Layer"},
        {"dtype_factory": "not_imported.Layer"},
        {"extra": {"class_path": "collections.Counter"}},
    ],
)
def test_load_checkpoints_raises_on_untrusted_code(
    tmp_path, monkeypatch, cli_module, hyperparameters
):
    (tmp_path / "not_imported.py").write_text("from torch import nn\nclass Layer(nn.ReLU): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    path = save_checkpoint(
        cli_module, tmp_path / "a.ckpt", hyper_parameters={**cli_module.hparams, **hyperparameters}
    )

    with raises_user_error("untrusted_code", r"a\.ckpt"):
        load_checkpoints(path, ConfigurableModule)

    assert "not_imported" not in sys.modules
