"""Check that the packages of an optional extra, or of the full distribution, are installed."""

import sys
from importlib.util import find_spec

from end2_lightning.utils.errors import UserError

# The newest Python for which each of these packages has wheels. pyproject.toml has the same limits as markers.
MAX_PYTHON_VERSIONS = {"onnxruntime": (3, 14), "ray": (3, 14)}
FULL_DISTRIBUTION = "end2-lightning"
SERVING_DISTRIBUTION = "end2-lightning-serving"
# The extra of packaging/serving/pyproject.toml that installs each package.
SERVING_EXTRAS = {
    "tokenizers": "text",
    "PIL": "images",
    "openpyxl": "excel",
    "pyarrow": "parquet",
}


def require_extra(extra: str, feature: str, *packages: str) -> None:
    """Raise `UserError` if one of `packages` is missing.

    Args:
        extra: The extra of end2-lightning that installs `packages`.
        feature: What needs them, as the subject of the message.
        packages: Top-level import names.
    """
    _check_installed(f"{FULL_DISTRIBUTION}[{extra}]", feature, packages)


def require_packages(feature: str, *packages: str) -> None:
    """Call `require_extra` for `packages` that the full distribution always has, and the serving one may lack."""
    _check_installed(FULL_DISTRIBUTION, feature, packages)


def _check_installed(requirement: str, feature: str, packages: tuple[str, ...]) -> None:
    """Raise `UserError` if `feature` lacks one of `packages`, which `requirement` installs."""
    missing = [package for package in packages if not _is_installed(package)]
    if not missing:
        return

    is_serving_distribution = _has_distribution(SERVING_DISTRIBUTION)
    if is_serving_distribution:
        requirement = SERVING_DISTRIBUTION

    running_version = sys.version_info[:2]
    for package in missing:
        max_version = MAX_PYTHON_VERSIONS.get(package, running_version)
        if running_version > max_version:
            raise UserError(
                f"{feature} needs {package}, which has no build for Python {_format_version(running_version)}. "
                f"Install {requirement} on Python {_format_version(max_version)}.",
                code="missing_dependency",
            )

    message = f"{feature} needs {missing[0]}. Install {requirement}."
    if is_serving_distribution:
        message = _describe_serving_limitation(feature, missing[0])
    raise UserError(message, code="missing_dependency")


def _describe_serving_limitation(feature: str, package: str) -> str:
    if package in SERVING_EXTRAS:
        return (
            f"{feature} needs {package}. Install {SERVING_DISTRIBUTION}[{SERVING_EXTRAS[package]}]."
        )
    return (
        f"{feature} needs the full package. {SERVING_DISTRIBUTION} has only `end2 serve` and `end2 predict`, "
        f"for exported .onnx files. Install {FULL_DISTRIBUTION} in another environment."
    )


def _has_distribution(name: str) -> bool:
    from importlib import metadata  # slow to import

    return any(metadata.distributions(name=name))


def _is_installed(package: str) -> bool:
    return sys.modules.get(package) is not None or find_spec(package) is not None


def _format_version(version: tuple[int, int]) -> str:
    major, minor = version
    return f"{major}.{minor}"
