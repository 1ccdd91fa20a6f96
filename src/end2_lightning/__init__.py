"""Ensemble Distribution Distillation: one network that keeps an ensemble's accuracy and uncertainty.

This module exports the public API. To follow one run, read train.py, then modules.py, datamodule.py and losses/.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from end2_lightning.utils.extras import require_packages
from end2_lightning.utils.version import __version__ as __version__

if TYPE_CHECKING:
    from end2_lightning.api.distillation import distill
    from end2_lightning.api.estimators import EnD2Classifier, EnD2Regressor
    from end2_lightning.data.dataset import Dataset, Labelled
    from end2_lightning.data.input_kind import InputKind
    from end2_lightning.data.joint_members import split_members
    from end2_lightning.data.sources import Source
    from end2_lightning.datamodule import TransferDataModule
    from end2_lightning.losses.checks import check_method
    from end2_lightning.losses.dirichlet import DirichletMethod
    from end2_lightning.losses.method import Method
    from end2_lightning.losses.prediction import Prediction
    from end2_lightning.modules import EnD2Module, EnDModule, IndividualModule, PriorNetworkModule
    from end2_lightning.pretrained.image_dataset import ImageDirectory
    from end2_lightning.serving.loading import load
    from end2_lightning.teachers.base import Teacher
    from end2_lightning.teachers.checkpoint_loading import load_checkpoints
    from end2_lightning.utils.diagnostics import EnD2Warning
    from end2_lightning.utils.errors import UserError
    from end2_lightning.utils.named_inputs import Named


__all__ = [
    "Dataset",
    "DirichletMethod",
    "EnD2Classifier",
    "EnD2Module",
    "EnD2Regressor",
    "EnD2Warning",
    "EnDModule",
    "ImageDirectory",
    "IndividualModule",
    "InputKind",
    "Labelled",
    "Method",
    "Named",
    "Prediction",
    "PriorNetworkModule",
    "Source",
    "Teacher",
    "TransferDataModule",
    "UserError",
    "check_method",
    "distill",
    "load",
    "load_checkpoints",
    "split_members",
]

# The module that defines each public name. It is imported on first access, so that `end2 --help` does not import torch.
_MODULE_BY_NAME = {
    "Dataset": "data.dataset",
    "DirichletMethod": "losses.dirichlet",
    "EnD2Classifier": "api.estimators",
    "EnD2Module": "modules",
    "EnD2Regressor": "api.estimators",
    "EnD2Warning": "utils.diagnostics",
    "EnDModule": "modules",
    "ImageDirectory": "pretrained.image_dataset",
    "IndividualModule": "modules",
    "InputKind": "data.input_kind",
    "Labelled": "data.dataset",
    "Method": "losses.method",
    "Named": "utils.named_inputs",
    "Prediction": "losses.prediction",
    "PriorNetworkModule": "modules",
    "Source": "data.sources",
    "Teacher": "teachers.base",
    "TransferDataModule": "datamodule",
    "UserError": "utils.errors",
    "check_method": "losses.checks",
    "distill": "api.distillation",
    "load": "serving.loading",
    "load_checkpoints": "teachers.checkpoint_loading",
    "split_members": "data.joint_members",
}
# The public names that the serving distribution supports.
_TORCH_FREE_NAMES = ("EnD2Warning", "Named", "UserError", "load")


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name not in _TORCH_FREE_NAMES:
        require_packages(f"{__name__}.{name}", "torch")
    module = import_module(f"{__name__}.{_MODULE_BY_NAME[name]}")
    return getattr(module, name)
