"""Cache keys. A key covers all that a result depends on, so no result is stale and none is computed twice.

A built-in component enters a key by its registered name and all its arguments, including defaults. So moving its file
keeps its entries, and changing a default invalidates them. A user's component also enters by its source code.
This module imports no torch.
"""

import ast
import functools
import hashlib
import json
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.util import resolve_name
from pathlib import Path
from typing import TYPE_CHECKING, Any

from end2_lightning import registry
from end2_lightning.registry import PACKAGE, TARGET

if TYPE_CHECKING:
    from torch import Tensor

#: The entry of a resolved spec that holds the digests of a user's source code.
SOURCE_KEY = "_source_"
INSTALLATION_DIRECTORIES = {
    Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")
}
DIGEST_LENGTH = 24

# Increment a version when a code change alters that stage's results, which tests/cache/test_stage_versions.py detects.
# `evaluation` covers the ensemble's metrics.
STAGE_VERSIONS = {"members": 1, "trees": 2, "outputs": 1, "students": 2, "evaluation": 13}


def compute_tensor_fingerprint(tensor: Tensor) -> list[object]:
    """Return the dtype, the shape and the SHA-256 digest of `tensor`."""
    array = tensor.detach().cpu().contiguous().numpy()
    return [array.dtype.name, tensor.shape, hashlib.sha256(array.data).hexdigest()]


def compute_digest(*values: object) -> str:
    """Return a hex digest of `values`, which may nest JSON values, tensors and objects with a `fingerprint()`."""
    text = json.dumps(values, sort_keys=True, default=_get_fingerprint)
    return hashlib.sha256(text.encode()).hexdigest()[:DIGEST_LENGTH]


def _get_fingerprint(value: Any) -> object:
    if hasattr(value, "fingerprint"):
        return value.fingerprint()
    return compute_tensor_fingerprint(value)


class CacheKey:
    """Identifies a result. Both the names and the values of the arguments are hashed, so neither may be renamed.

    Args:
        stage: The name of the computation.
        **dependencies: All that the result depends on, as values that `compute_digest` accepts, including other keys.
    """

    def __init__(self, stage: str, **dependencies: Any) -> None:
        self.stage = stage
        self.dependencies = dependencies

    @functools.cached_property
    def name(self) -> str:
        """The key's digest, which names its directory."""
        return compute_digest(self.stage, self.dependencies)

    def fingerprint(self) -> str:
        """Return the value that `compute_digest` hashes for this key."""
        return self.name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CacheKey) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)


@dataclass(frozen=True)
class ResolvedSpec:
    """A component's settings before and after resolution.

    Attributes:
        explicit_values: The settings as they were configured. Only legacy keys read them.
        values: The settings with their defaults filled in, which enter a key.
    """

    explicit_values: Mapping[str, Any]
    values: Mapping[str, Any]

    def fingerprint(self) -> Mapping[str, Any]:
        """Return the value that `compute_digest` hashes for this spec."""
        return self.values


def resolve_spec(spec: Mapping[str, Any], component: Any = None) -> ResolvedSpec:
    """Add the defaults of a built-in component to its spec, or the source digests of a user's component.

    Args:
        spec: A `_target_` and its arguments. Nested specs are resolved too.
        component: The class that the `_target_` names. By default it is imported.
    """
    name = registry.get_registered_name(spec[TARGET])
    if component is None:
        component = registry.import_target(name, "the cache's key")
    values: dict[str, Any]
    if registry.is_built_in(name):
        values = dict(registry.get_default_arguments(component))
    else:
        values = {SOURCE_KEY: compute_code_digests(component)}
    for key, value in spec.items():
        is_nested_spec = isinstance(value, Mapping) and TARGET in value
        values[key] = resolve_spec(value) if is_nested_spec else value
    values[TARGET] = name
    return ResolvedSpec(spec, values)


def compute_code_digests(*objects: Any) -> dict[str, str]:
    """Return a digest by name of each module that defines one of `objects`, and of the user's modules that it imports.

    This package's own modules are excluded, as `STAGE_VERSIONS` tracks them.
    """
    digests: dict[str, str] = {}
    module_names = [value.__module__ for value in objects]
    pending_names = [name for name in module_names if _get_top_level_package(name) != PACKAGE]
    while pending_names:
        module_name = pending_names.pop()
        if module_name in digests:
            continue
        path = _find_source_file(module_name)
        if path is None:
            continue
        package = sys.modules[module_name].__package__
        if not package:
            package = module_name
        digest, imported_names = _read_module(path, package)
        digests[module_name] = digest
        pending_names += [name for name in imported_names if _is_tracked_import(name, module_name)]
    return digests


def is_user_module(module_name: str) -> bool:
    """Return whether `module_name` is a file outside this package, the standard library and the installed packages."""
    path = _find_source_file(module_name)
    if path is None or _get_top_level_package(module_name) == PACKAGE:
        return False
    if "site-packages" in path.parts:
        return False
    return not any(path.is_relative_to(directory) for directory in INSTALLATION_DIRECTORIES)


def _get_top_level_package(module_name: str) -> str:
    return module_name.partition(".")[0]


def _find_source_file(module_name: str) -> Path | None:
    """Return the .py file of an imported module, or None."""
    file_name = getattr(sys.modules.get(module_name), "__file__", None)
    if not file_name or not file_name.endswith(".py"):
        return None
    return Path(file_name)


def _is_tracked_import(module_name: str, importer_name: str) -> bool:
    is_same_package = _get_top_level_package(module_name) == _get_top_level_package(importer_name)
    return is_same_package or is_user_module(module_name)


# A module is imported once, so a later edit of its file must not change its digest.
@functools.cache
def _read_module(path: Path, package: str | None) -> tuple[str, tuple[str, ...]]:
    """Return a digest of the file `path` that ignores comments and formatting, and the names that it imports."""
    tree = ast.parse(path.read_bytes())
    digest = compute_digest(_normalize_node(tree))
    imported_names = tuple(_iterate_imports(tree, package))
    return digest, imported_names


def _iterate_imports(tree: ast.AST, package: str | None) -> Iterator[str]:
    """Yield the absolute name of everything that `tree` imports. Relative imports are resolved in `package`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.name
        elif isinstance(node, ast.ImportFrom):
            relative_name = "." * node.level
            if node.module is not None:
                relative_name += node.module
            module_name = resolve_name(relative_name, package)
            yield module_name
            for alias in node.names:
                yield f"{module_name}.{alias.name}"


def _normalize_node(node: object) -> object:
    """Convert a syntax tree to JSON values, without docstrings or the empty fields in which Python versions differ."""
    if isinstance(node, list):
        return [_normalize_node(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {}
    for name, value in ast.iter_fields(node):
        # Python 3.15 adds `is_lazy` to imports, and it changes no result.
        if name != "is_lazy" and value not in (None, []):
            fields[name] = _normalize_node(value)
    return [type(node).__name__, fields]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
