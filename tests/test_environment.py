"""Behavior that depends on the Python version, on optional packages, or on process-wide settings."""

import ast
import pickle
import sys
import tomllib
from unittest import mock

import pytest
import torch
from fake_gpu import FakeGpu
from helpers import ROOT, raises_user_error
from packaging.requirements import Requirement

from end2_lightning import registry
from end2_lightning.cache import keys
from end2_lightning.pretrained import hub
from end2_lightning.training.hardware import Hardware
from end2_lightning.utils import extras
from end2_lightning.utils.errors import UserError


def list_user_error_calls(source):
    if "UserError(" not in source:
        return []
    calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    return [call for call in calls if getattr(call.func, "id", None) == "UserError"]


def test_every_user_error_has_code():
    for path in (ROOT / "src").rglob("*.py"):
        for call in list_user_error_calls(path.read_text("utf-8")):
            keyword_names = [keyword.arg for keyword in call.keywords]
            assert "code" in keyword_names, f"{path}:{call.lineno}"


def test_user_error_pickles_with_code():
    error = UserError("data.path is missing.", code="missing_setting")

    restored = pickle.loads(pickle.dumps(error))

    assert str(restored) == "data.path is missing."
    assert restored.code == "missing_setting"


def test_get_default_arguments_ignores_undefined_annotation():
    class Network:
        def __init__(self, width: Undefined = 3):  # noqa: F821
            pass

    assert registry.get_default_arguments(Network) == {"width": 3}


def test_source_key_ignores_lazy_import_flag():
    node = ast.parse("import os").body[0]
    # From Python 3.15 on, an import node has the field `is_lazy`.
    import_class = type("Import", (ast.AST,), {"_fields": ("names", "is_lazy")})
    import_node = import_class(names=node.names, is_lazy=0)

    normalized = keys._normalize_node(import_node)

    assert normalized == ["Import", {"names": [["alias", {"name": "'os'"}]]}]


@pytest.mark.parametrize(
    ("version", "expected_pattern"),
    [
        ((3, 14), r"\[ray\]\.$"),
        ((3, 15), r"3\.15.*\[ray\] on Python 3\.14"),
    ],
)
def test_missing_extra_names_supported_python_version(monkeypatch, version, expected_pattern):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(extras, "sys", mock.Mock(version_info=version, modules=sys.modules))
    with raises_user_error("missing_dependency", match=expected_pattern):
        extras.require_extra("ray", "launcher=ray", "ray")


def test_max_python_versions_match_dependency_markers():
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    markers = {}
    for specifiers in pyproject["project"]["optional-dependencies"].values():
        for requirement in map(Requirement, specifiers):
            markers[requirement.name] = requirement.marker

    for package, (major, minor) in extras.MAX_PYTHON_VERSIONS.items():
        assert markers[package].evaluate({"python_version": f"{major}.{minor}"})
        assert not markers[package].evaluate({"python_version": f"{major}.{minor + 1}"})


@pytest.mark.parametrize(
    ("override", "package"), [("launcher=ray", "ray"), ("hydra/sweeper=optuna", "optuna")]
)
def test_sweep_names_missing_extra(workspace, monkeypatch, override, package):
    monkeypatch.setitem(sys.modules, package, None)

    result = workspace.run_command("-m", override)

    assert f"end2-lightning[{package}]" in result.assert_user_error("missing_dependency")


def test_configure_kernels_restores_matmul_precision(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("medium")
    with FakeGpu(), Hardware.from_config({"accelerator": "cuda"}).configure_kernels():
        assert torch.get_float32_matmul_precision() == "high"
    assert torch.get_float32_matmul_precision() == "medium"


@pytest.fixture
def offline_hub_cache(monkeypatch, tmp_path):
    """Make every request to the hub raise `ProxyError`, and return the hub's cache directory."""
    from huggingface_hub import HfApi, constants
    from huggingface_hub.utils import httpx

    monkeypatch.setattr(
        HfApi, "repo_info", mock.Mock(side_effect=httpx.ProxyError("403 Forbidden"))
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    return tmp_path


def test_proxy_error_raises_for_uncached_model(offline_hub_cache):
    from huggingface_hub import constants

    with raises_user_error("hub_unreachable", match="owner/absent"):
        hub.resolve_model_directory("owner/absent")
    assert constants.HF_HUB_ETAG_TIMEOUT == hub.MAX_METADATA_TIMEOUT


def test_proxy_error_falls_back_to_cached_model(offline_hub_cache):
    repository = offline_hub_cache / "models--owner--cached"
    snapshot = repository / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    for name in ("config.json", "model.safetensors"):
        (snapshot / name).touch()

    assert hub.resolve_model_directory("owner/cached") == snapshot
