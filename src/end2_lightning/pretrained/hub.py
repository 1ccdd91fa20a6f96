"""Locate or download a pretrained model's files, and describe the model so that it can be rebuilt without them."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from end2_lightning.utils import console
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.extras import require_extra

WEIGHTS_PATTERN = "model*.safetensors"
DENSE_WEIGHTS_PATTERN = "*Dense/model.safetensors"
# Neither code nor pickled weights are downloaded.
DOWNLOAD_PATTERNS = ("*.json", "*.txt", "*.model", WEIGHTS_PATTERN, DENSE_WEIGHTS_PATTERN)
TOKENIZER_PATTERNS = ("tokenizer.json", "vocab.*", "*.model")
TIMM_CONFIG_KEYS = ("architecture", "model_args", "pretrained_cfg")
# A tokenizer without a length limit reports a `model_max_length` above this.
UNLIMITED_TOKEN_COUNT = 10**9
# In seconds. The hub client overflows on much longer timeouts, which users set to mean "never".
MAX_METADATA_TIMEOUT = 86_400
# The hub responds with one of these to a repository that is missing or private.
NOT_FOUND_STATUS_CODES = (401, 403, 404)
# The number of characters of a library's exception that a `UserError` quotes.
MAX_REASON_LENGTH = 200
# The size of the solid-color images from which an image processor's normalization is inferred.
PROBE_IMAGE_SIZE = (64, 64)

#: JSON values from which a backbone is built. They are stored in bundles and hashed into cache keys.
BackboneDescription = dict[str, Any]


def resolve_model_directory(name: str) -> Path:
    """Return the directory with a model's files, and download them if necessary.

    Args:
        name: A local directory, or `REPOSITORY` or `REPOSITORY@REVISION` on the Hugging Face hub.

    Raises:
        UserError: If the model is unavailable, or lacks config.json or safetensors weights.
    """
    require_extra("pretrained", "A pretrained network", "huggingface_hub", "transformers", "timm")
    directory = Path(name).expanduser()
    if not directory.is_dir():
        directory = _download_model(name)

    has_config = (directory / "config.json").is_file()
    if not has_config or not _has_matching_file(directory, WEIGHTS_PATTERN):
        raise UserError(
            f"{name} lacks config.json or model.safetensors. Other weight formats can execute code, so they are not "
            "loaded. Choose another model, or save this one with save_pretrained.",
            code="unsupported_pretrained_model",
        )
    return directory


def _has_matching_file(directory: Path, pattern: str) -> bool:
    return any(directory.glob(pattern))


@cache
def _download_model(name: str) -> Path:
    from huggingface_hub import errors, try_to_load_from_cache, utils

    had_progress_bars = not utils.are_progress_bars_disabled()
    repository, _, requested_revision = name.partition("@")
    revision = requested_revision if requested_revision else None
    try:
        if try_to_load_from_cache(repository, "config.json", revision=revision) is None:
            console.print_message(f"Downloading {name}")
        utils.disable_progress_bars()
        return _fetch_snapshot(repository, revision)
    except (
        errors.HFValidationError,
        errors.HfHubHTTPError,
        errors.LocalEntryNotFoundError,
    ) as error:
        raise _create_download_error(name, error) from error
    finally:
        if had_progress_bars:
            utils.enable_progress_bars()


def _create_download_error(name: str, error: Exception) -> UserError:
    """Translate the hub client's `error` for the model `name`."""
    from huggingface_hub import errors

    repository, _, revision = name.partition("@")
    cause = error.__cause__
    if isinstance(error, errors.GatedRepoError) or isinstance(cause, errors.GatedRepoError):
        return UserError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{repository}, and run `hf auth login`.",
            code="gated_model",
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return UserError(
            f"{repository} has no revision {revision}. Name a commit, a tag or a branch.",
            code="model_not_found",
        )

    response = getattr(error, "response", None)
    if response is None:
        response = getattr(cause, "response", None)
    status_code = getattr(response, "status_code", None)
    if isinstance(error, errors.HFValidationError) or status_code in NOT_FOUND_STATUS_CODES:
        return UserError(
            f"{name} is neither a directory nor an accessible model on the Hugging Face hub. Check the name, which "
            "has the form timm/resnet18.a1_in1k; a private model needs `hf auth login`.",
            code="model_not_found",
        )
    return UserError(
        f"{name} has not been downloaded, and the Hugging Face hub cannot be reached. Connect to the network, or "
        "name a directory that contains the model.",
        code="hub_unreachable",
    )


def _fetch_snapshot(repository: str, revision: str | None) -> Path:
    """Download `revision` of `repository`. If a proxy refuses the connection, return the cached snapshot."""
    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.utils import httpx

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_METADATA_TIMEOUT)
    patterns = list(DOWNLOAD_PATTERNS)
    try:
        directory = snapshot_download(repository, revision=revision, allow_patterns=patterns)
    except httpx.ProxyError:
        directory = snapshot_download(
            repository, revision=revision, allow_patterns=patterns, local_files_only=True
        )
    return Path(directory)


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Disable the warnings and the progress bars of transformers inside the block."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()


@contextmanager
def wrap_library_errors(
    name: str, expected: str = "an encoder that is built into timm or transformers"
) -> Iterator[None]:
    """Silence transformers, and convert any failure to a `UserError` that the model `name` is not as `expected`."""
    require_extra("pretrained", "A pretrained network", "transformers", "timm")
    try:
        with silence_transformers():
            yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # the libraries' exceptions have no common base class
        reason = " ".join(str(error).split())
        raise UserError(
            f"{name} cannot be used ({reason[:MAX_REASON_LENGTH]}). Choose {expected}.",
            code="unsupported_pretrained_model",
        ) from error


def load_tokenizer(name: str) -> Any:
    """Return the transformers tokenizer of the model `name`, or raise `UserError` if it has none."""
    directory = resolve_model_directory(name)
    if not any(_has_matching_file(directory, pattern) for pattern in TOKENIZER_PATTERNS):
        raise UserError(
            f"{name} has no tokenizer, and the data is text. Name a text model, or save its tokenizer too.",
            code="missing_tokenizer",
        )

    with wrap_library_errors(name):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(directory, trust_remote_code=False)


def build_config(model_config: Mapping[str, Any]) -> Any:
    """Build a transformers config from `model_config`, the content of a config.json. It names no remote code."""
    from transformers import AutoConfig

    return AutoConfig.for_model(**_remove_remote_code_keys(model_config))


def build_model_from_config(model_config: Mapping[str, Any]) -> Any:
    """Build a transformers model with random weights from `model_config`, the content of its config.json."""
    from transformers import AutoModel

    config = build_config(model_config)
    # On a CPU in bf16, torch's fused attention nearly doubles the time of a training step.
    return AutoModel.from_config(
        config,
        trust_remote_code=False,
        dtype="float32",
        attn_implementation="eager",
    )


def _remove_remote_code_keys(model_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `model_config` without the keys that would make transformers fetch kernels or other models."""
    safe_config = {}
    for key, value in model_config.items():
        if key.startswith("_") or key.endswith("_implementation"):
            continue
        if key in ("auto_map", "quantization_config"):
            continue
        if isinstance(value, dict):
            safe_config[key] = _remove_remote_code_keys(value)
        else:
            safe_config[key] = value
    return safe_config


def get_max_tokens(model: Any, tokenizer: Any) -> int | None:
    """Return the maximum sequence length of a transformers `model` and its `tokenizer`, or None if there is none."""
    text_config = model.config.get_text_config()
    limits = [
        tokenizer.model_max_length,
        getattr(text_config, "max_position_embeddings", 0),
    ]
    for module_name, module in model.named_modules():
        if not module_name.endswith("position_embeddings"):
            continue
        # Models of the RoBERTa family start their position IDs after the padding index.
        padding_index = getattr(module, "padding_idx", None)
        if padding_index is not None:
            limits.append(len(module.weight) - padding_index - 1)

    finite_limits = [limit for limit in limits if limit and 0 < limit < UNLIMITED_TOKEN_COUNT]
    return min(finite_limits, default=None)


def describe_image_model(name: str) -> BackboneDescription:
    """Return `describe_model(name)` with the `side`, `mean` and `std` of the model's input images."""
    directory = resolve_model_directory(name)
    with wrap_library_errors(name):
        description = describe_model(name)
        model_config = description["config"]
        if description["library"] == "timm":
            preprocessing = model_config["pretrained_cfg"]
            description["side"] = preprocessing["input_size"][-1]
            description["mean"] = preprocessing["mean"]
            description["std"] = preprocessing["std"]
            return description

        if not _has_matching_file(directory, "*processor_config.json"):
            raise UserError(
                f"{name} has no image processor, and the data is images. Name an image model.",
                code="unsupported_pretrained_model",
            )
        from transformers import AutoImageProcessor

        if model_config.get("mask_ratio"):
            # A masked autoencoder would otherwise drop random patches of each image.
            model_config["mask_ratio"] = 0.0
        processor = AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)
        return description | _probe_image_processor(processor)


def _probe_image_processor(processor: Any) -> BackboneDescription:
    """Infer the size, normalization and channel order of `processor` from solid colors. Its config may omit them."""
    from PIL import Image

    images = [Image.new("RGB", PROBE_IMAGE_SIZE, color) for color in ("black", "white", "red")]
    outputs = processor(images, return_tensors="pt")
    pixels = np.asarray(outputs["pixel_values"], float)
    if pixels.ndim != 4 or pixels.shape[1] != 3:
        raise ValueError(
            f"its processor returns the shape {pixels.shape}; expected images of three channels"
        )

    _, _, height, width = pixels.shape
    black, white, red = pixels[:, :, height // 2, width // 2]
    std = 1 / (white - black)
    mean = -black * std
    preprocessing = {
        "side": height,
        "mean": mean.round(6).tolist(),
        "std": std.round(6).tolist(),
    }
    is_red_channel_last = red[2] > black[2]
    if is_red_channel_last:
        preprocessing["is_bgr"] = True
    return preprocessing


def describe_model(name: str) -> BackboneDescription:
    """Return the `library`, `revision` and `config` of the model `name`."""
    directory = resolve_model_directory(name)
    model_config = json.loads((directory / "config.json").read_bytes())
    library = "transformers"
    if "pretrained_cfg" in model_config:
        library = "timm"
        model_config = {key: model_config[key] for key in TIMM_CONFIG_KEYS if key in model_config}

    return {
        "library": library,
        "revision": _compute_revision(name, directory),
        "config": model_config,
    }


def _compute_revision(name: str, directory: Path) -> str:
    """Return the commit hash of the hub model `name`, or the SHA-256 of the weights in a local `directory`."""
    is_local = Path(name).expanduser().is_dir()
    if not is_local:
        return directory.name

    weight_paths = [*directory.glob(WEIGHTS_PATTERN), *directory.glob(DENSE_WEIGHTS_PATTERN)]
    hasher = hashlib.sha256()
    for path in sorted(weight_paths):
        with path.open("rb") as file:
            file_hash = hashlib.file_digest(file, "sha256")
        hasher.update(file_hash.digest())
    return hasher.hexdigest()
