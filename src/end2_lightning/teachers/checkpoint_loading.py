"""Load a user's members from Lightning checkpoints or state dicts. Only tensors and plain values are deserialized."""

import argparse
import copy
import glob
import io
import os
import pickle
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from end2_lightning import registry
from end2_lightning.teachers.checkpoint_imports import CLASS_PATH, iterate_strings, restrict_imports
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.process_state import GLOBAL_STATE_LOCK

PathPattern = str | os.PathLike[str]
#: `torch.compile` inserts this into the names of a network's weights.
COMPILED_PREFIX = "_orig_mod."
#: Lightning merges these entries of a checkpoint, in this order, into the constructor's arguments.
HYPERPARAMETER_KEYS = ("hparams", "module_arguments", "hyper_parameters")


def load_checkpoints(
    paths: PathPattern | Iterable[PathPattern], module: Callable[..., nn.Module], **options: Any
) -> list[nn.Module]:
    """Load an ensemble member from each Lightning checkpoint, state dict or .safetensors file.

    A LightningModule's checkpoint is loaded by `module.load_from_checkpoint(path, **options)`. Any other member is
    built as `module(**options)`, and a checkpoint's own hyperparameters supply the remaining arguments.

    Args:
        paths: One or several paths or glob patterns.
        module: The members' class, or a function that builds one member.
        **options: Arguments of `module`, which override those in a checkpoint.

    Returns:
        The members in evaluation mode, in the order of `paths`.
    """
    return [load_member(path, module, options) for path in find_checkpoint_files(paths)]


def find_checkpoint_files(patterns: PathPattern | Iterable[PathPattern]) -> list[Path]:
    """Return the distinct files that `patterns` match, in order. The matches of one pattern with * or ** are sorted."""
    if isinstance(patterns, str | os.PathLike):
        patterns = [patterns]
    files: list[Path] = []
    for pattern in patterns:
        matching_files = [path for path in _expand_pattern(pattern) if path.is_file()]
        if not matching_files:
            raise UserError(
                f"{pattern} names no file. Pass the paths of checkpoints, as in runs/*/last.ckpt.",
                code="file_not_found",
            )
        files += matching_files
    return list(dict.fromkeys(files))


def _expand_pattern(pattern: PathPattern) -> list[Path]:
    path = Path(pattern).expanduser()
    if path.exists():  # A literal name may contain glob characters.
        return [path]
    matches = glob.glob(str(path), recursive=True)  # noqa: PTH207
    return sorted(map(Path, matches))


def load_member(
    path: Path, module: Callable[..., nn.Module], options: Mapping[str, Any]
) -> nn.Module:
    """Return `module`, built with `options` and the weights in `path`, in evaluation mode."""
    checkpoint = _read_checkpoint(path)
    is_lightning_checkpoint = "pytorch-lightning_version" in checkpoint
    is_lightning = is_lightning_checkpoint and hasattr(module, "load_from_checkpoint")
    load_checkpoint = _load_with_lightning if is_lightning else _load_with_torch
    try:
        with GLOBAL_STATE_LOCK, torch.random.fork_rng(devices=[]):
            return load_checkpoint(path, checkpoint, module, options).eval()
    except (
        TypeError,
        ValueError,
        RuntimeError,
        KeyError,
        ImportError,
        argparse.ArgumentError,
    ) as error:
        module_name = getattr(module, "__name__", "the module")
        reason = " ".join(str(error).split())
        raise UserError(
            f"{path} does not fit {module_name} ({reason:.200}). "
            "Name the class that saved it, and pass the arguments that it lacks.",
            code="invalid_checkpoint",
        ) from error


def _read_checkpoint(path: Path) -> Mapping[str, Any]:
    """Return the checkpoint or the bare state dict in `path`, without unpickling any object."""
    try:
        checkpoint = _deserialize_file(path)
    except (
        pickle.UnpicklingError,
        SafetensorError,
        RuntimeError,
        EOFError,
        LookupError,
        ValueError,
    ) as error:
        raise UserError(
            f"{path} is damaged, or holds objects besides weights and plain values, which would run code. "
            "Save only its state_dict, with torch.save.",
            code="invalid_checkpoint",
        ) from error
    if not _has_state_dict(checkpoint):
        raise UserError(
            f"{path} holds no state dict. Pass a Lightning checkpoint, or save module.state_dict().",
            code="invalid_checkpoint",
        )
    return checkpoint


def _deserialize_file(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return load_file(path)
    return torch.load(path, "cpu", weights_only=True)


def _has_state_dict(checkpoint: object) -> bool:
    if not isinstance(checkpoint, Mapping):
        return False
    state_dict = checkpoint.get("state_dict", checkpoint)
    if not isinstance(state_dict, Mapping):
        return False
    return any(isinstance(value, Tensor) for value in state_dict.values())


def _load_with_lightning(
    path: Path, checkpoint: Mapping[str, Any], module: Any, options: Mapping[str, Any]
) -> nn.Module:
    """Call `module.load_from_checkpoint`, which runs the class's hooks and instantiates LightningCLI's arguments."""
    hyperparameters = {}
    for key in HYPERPARAMETER_KEYS:
        hyperparameters.update(checkpoint.get(key, {}).items())
    for name in options:
        hyperparameters.pop(name, None)

    def load_from(source: Path | io.BytesIO) -> nn.Module:
        with ExitStack() as exit_stack:
            if "_instantiator" in hyperparameters:
                exit_stack.enter_context(restrict_imports(path, module, hyperparameters))
            arguments = copy.deepcopy(dict(options))
            return module.load_from_checkpoint(
                source, map_location="cpu", weights_only=True, **arguments
            )

    state_dict = checkpoint["state_dict"]
    if not _is_compiled(state_dict):
        return load_from(path)
    # Only an instance shows whether the class compiles its network, or whether the training script did.
    with suppress(RuntimeError):
        member = load_from(path)
        if _is_compiled(member.state_dict()):
            return member

    uncompiled_state_dict = {
        _strip_compiled_prefix(name): value for name, value in state_dict.items()
    }
    buffer = io.BytesIO()
    torch.save({**checkpoint, "state_dict": uncompiled_state_dict}, buffer)
    buffer.seek(0)
    return load_from(buffer)


def _load_with_torch(
    path: Path,
    checkpoint: Mapping[str, Any],
    module: Callable[..., Any],
    options: Mapping[str, Any],
) -> nn.Module:
    """Call `module`, and then `load_state_dict`. If a factory returns a LightningModule, its hooks run in between."""
    parameter_names = {parameter.name for parameter in registry.list_parameters(module)}
    hyperparameters = {}
    for name, value in checkpoint.get("hyper_parameters", {}).items():
        if name not in parameter_names or name in options:
            continue
        if any(key == CLASS_PATH for key, _ in iterate_strings(value)):
            raise UserError(
                f"{path} stores {name} as a LightningCLI class_path. Name the LightningModule that saved it, "
                f"or pass {name} yourself.",
                code="invalid_checkpoint",
            )
        hyperparameters[name] = value

    arguments = copy.deepcopy(dict(options))
    member = module(**hyperparameters, **arguments)
    if hasattr(member, "on_load_checkpoint"):
        member.configure_model()
        if "state_dict" in checkpoint:
            member.on_load_checkpoint(checkpoint)

    # Either the member or the checkpoint may be compiled, so their names are matched without the prefix.
    member_names = {_strip_compiled_prefix(name): name for name in member.state_dict()}
    state_dict = {}
    for name, value in checkpoint.get("state_dict", checkpoint).items():
        uncompiled_name = _strip_compiled_prefix(name)
        state_dict[member_names.get(uncompiled_name, uncompiled_name)] = value
    member.load_state_dict(state_dict)
    return member


def _is_compiled(state_dict: Mapping[str, object]) -> bool:
    return any(COMPILED_PREFIX in name for name in state_dict)


def _strip_compiled_prefix(name: str) -> str:
    return name.replace(COMPILED_PREFIX, "")
