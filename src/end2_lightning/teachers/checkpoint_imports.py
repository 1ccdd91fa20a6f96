"""Limit the code that a LightningCLI checkpoint can name. jsonargparse imports and calls its `class_path` values."""

import argparse
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from torch import nn

from end2_lightning.utils.errors import UserError

TRUSTED_PACKAGES = ("torch.nn", "torch.optim", "torchmetrics")
CLASS_PATH = "class_path"


def iterate_strings(value: Any, key: object = None) -> Iterator[tuple[object, str]]:
    """Yield each string nested in `value`, with the key under which it is stored.

    >>> list(iterate_strings({"layers": [{"class_path": "torch.nn.ReLU"}], "width": 8}))
    [('class_path', 'torch.nn.ReLU')]
    """
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, Mapping):
        for inner_key, item in value.items():
            yield from iterate_strings(item, inner_key)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from iterate_strings(item, key)


@contextmanager
def restrict_imports(
    path: Path, module: type, hyperparameters: Mapping[str, Any]
) -> Iterator[None]:
    """Let jsonargparse import only trusted code inside the block, and raise `UserError` for any other import.

    Trusted code is `TRUSTED_PACKAGES`, the package that defines `module`, and any `nn.Module` that is already imported.

    Args:
        path: The checkpoint, for the error message.
        module: The class that the user asked to load.
        hyperparameters: The checkpoint's values that will be passed to `module`.
    """
    from jsonargparse import _common, set_parsing_settings

    allowlist = _build_allowlist(module, hyperparameters)
    # For a parameter without a type, jsonargparse would pass a denied class on as a dict.
    for key, value in iterate_strings(hyperparameters):
        if key == CLASS_PATH and not _is_allowed(value, allowlist):
            raise _make_untrusted_error(path, value)
    # The policy is process-wide, and jsonargparse has no public way to restore it.
    with mock.patch.dict(_common.parsing_settings):
        set_parsing_settings(import_path_denylist=["*"], import_path_allowlist=allowlist)
        try:
            yield
        except argparse.ArgumentError as error:
            for _, value in iterate_strings(hyperparameters):
                if f"Importing '{value}' is not allowed" in str(error):
                    raise _make_untrusted_error(path, value) from error
            raise


def _build_allowlist(module: type, hyperparameters: Mapping[str, Any]) -> list[str]:
    """Return the trusted import paths. Each also covers the names below it. Nothing is imported."""
    allowlist = [*TRUSTED_PACKAGES, module.__module__.partition(".")[0]]
    for _, value in iterate_strings(hyperparameters):
        module_name, _, class_name = value.rpartition(".")
        namespace = getattr(sys.modules.get(module_name), "__dict__", {})
        candidate = namespace.get(class_name)
        if isinstance(candidate, type) and issubclass(candidate, nn.Module):
            allowlist += [value, f"{candidate.__module__}.{candidate.__name__}"]
    return allowlist


def _is_allowed(import_path: str, allowlist: list[str]) -> bool:
    """Return whether `import_path` is an entry of `allowlist`, or a dotted name below one."""
    return any(f"{import_path}.".startswith(f"{entry}.") for entry in allowlist)


def _make_untrusted_error(path: Path, import_path: str) -> UserError:
    return UserError(
        f"{path} would import and run {import_path:.200}. If you trust that code, pass the hyperparameter yourself, "
        "or, for an nn.Module, import its class before loading.",
        code="untrusted_code",
    )
