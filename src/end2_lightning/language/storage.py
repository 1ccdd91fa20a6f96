"""Save and load a language model with its extra head, as JSON and safetensors.

The directory is also a checkpoint of Transformers, so `AutoModelForCausalLM.from_pretrained` opens it without the head.
"""

import copy
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import pydantic
import safetensors.torch
import torch
from torch import nn

from end2_lightning import registry
from end2_lightning.artifacts.language_files import LANGUAGE_MODEL_FILE
from end2_lightning.artifacts.manifest import open_staging_directory
from end2_lightning.language.forward import CausalModel
from end2_lightning.language.model import LanguageModel
from end2_lightning.losses.method import Method, get_method_spec
from end2_lightning.pretrained import hub
from end2_lightning.utils.errors import UserError

LANGUAGE_MODEL_FORMAT = 1
HEAD_FILE = "extra_head.safetensors"
#: Transformers would apply the adapter that this file describes, and download its base model.
ADAPTER_CONFIG_FILE = "adapter_config.json"


class LanguageModelRecord(pydantic.BaseModel):
    """The content of language_model.json. The field names are stored, and must not change.

    Attributes:
        format: The version of the format.
        method: The `_target_` and the arguments of the `Method`.
        checksums: The SHA-256 of each safetensors file, by file name.
    """

    format: int
    method: dict[str, Any]
    checksums: dict[str, str]


def save_language_model(model: LanguageModel, directory: Path, tokenizer: Any = None) -> None:
    """Write `model`, with any adapter merged into its weights, and `tokenizer` if it is given.

    Raises:
        UserError: If a file would replace one that an earlier call did not write.
    """
    with open_staging_directory(directory, ".save", LANGUAGE_MODEL_FILE) as staging_directory:
        write_language_model(model, staging_directory, tokenizer)


def write_language_model(model: LanguageModel, directory: Path, tokenizer: Any = None) -> None:
    """Write the files of `save_language_model` into the empty `directory`."""
    with hub.silence_transformers():
        _merge_adapter(model.model).save_pretrained(directory)
        if tokenizer is not None:
            tokenizer.save_pretrained(directory)
    if model.head is not None:
        safetensors.torch.save_file(model.head.state_dict(), directory / HEAD_FILE)
    record = LanguageModelRecord(
        format=LANGUAGE_MODEL_FORMAT,
        method=get_method_spec(model.method),
        checksums={path.name: _hash_file(path) for path in directory.glob("*.safetensors")},
    )
    (directory / LANGUAGE_MODEL_FILE).write_text(record.model_dump_json(indent=2) + "\n", "utf-8")


def load_language_model(directory: str | os.PathLike[str], trust: bool = False) -> LanguageModel:
    """Open the `directory` that `save_language_model` wrote, in evaluation mode.

    Args:
        directory: Contains language_model.json.
        trust: Whether to import a method from outside this package, if the model names one.
    """
    directory = Path(directory)
    record = _read_record(directory / LANGUAGE_MODEL_FILE)
    checksums = {path.name: _hash_file(path) for path in directory.glob("*.safetensors")}
    for name, checksum in record.checksums.items():
        if checksums.get(name) != checksum:
            raise _create_corrupt_model_error(directory / name, "it does not match its checksum")
    if not trust:
        registry.check_trusted(registry.list_targets(record.method), directory)
    method_class = registry.import_target(record.method[registry.TARGET], "method")
    if not (isinstance(method_class, type) and issubclass(method_class, Method)):
        raise _create_corrupt_model_error(directory / LANGUAGE_MODEL_FILE, "it names no method")

    method = registry.instantiate_spec(record.method, "method")
    with torch.random.fork_rng(devices=[]):
        model = LanguageModel(load_causal_model(str(directory), "auto"), method)
    if model.head is not None:
        if HEAD_FILE not in record.checksums:
            raise _create_corrupt_model_error(directory / HEAD_FILE, "it has no checksum")
        model.head.load_state_dict(safetensors.torch.load_file(directory / HEAD_FILE))
    return model.eval()


def load_causal_model(name: str, dtype: torch.dtype | str) -> CausalModel:
    """Load the causal model `name`, a directory or a hub repository, from safetensors and without its own code."""
    directory = hub.resolve_model_directory(name)
    if (directory / ADAPTER_CONFIG_FILE).exists():
        raise UserError(
            f"{name} contains {ADAPTER_CONFIG_FILE}. Merge the adapter into its model, or move it.",
            code="unsupported_pretrained_model",
        )
    with hub.wrap_library_errors(name, "a causal language model that is built into transformers"):
        from transformers import AutoModelForCausalLM

        config = hub.build_config(json.loads((directory / "config.json").read_bytes()))
        model, loading_info = AutoModelForCausalLM.from_pretrained(
            directory,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if loading_info["missing_keys"]:
            raise ValueError(f"it lacks the weight {min(loading_info['missing_keys'])}")
        if not _is_causal(model):
            raise ValueError("its output for a token depends on later tokens")
    return model


@torch.no_grad()
def _is_causal(model: CausalModel) -> bool:
    """Return False for an encoder such as BERT, which Transformers also loads as a causal model."""
    logits = model(input_ids=torch.tensor([[5, 6], [5, 7]])).logits[:, 0].float()
    return torch.allclose(logits[0], logits[1], rtol=1e-3, atol=1e-5)


def _merge_adapter(model: CausalModel) -> CausalModel:
    """Return a stock model with the outputs of `model`. A PEFT model is first copied to the CPU."""
    if not hasattr(model, "peft_config"):
        return model
    if not hasattr(model, "merge_and_unload") or model.active_peft_config.is_prompt_learning:
        raise UserError(
            "The student's adapter cannot be merged into its weights. Use a LoRA model from peft.get_peft_model, "
            "or save a checkpoint with trainer.save_checkpoint.",
            code="unsupported_setting",
        )
    copied_weights: dict[int, Any] = {}
    for weight in model.parameters():
        copied_weights[id(weight)] = nn.Parameter(weight.detach().to("cpu", copy=True))
    return copy.deepcopy(model, copied_weights).merge_and_unload()


def _read_record(path: Path) -> LanguageModelRecord:
    try:
        record = LanguageModelRecord.model_validate_json(path.read_bytes())
    except (OSError, pydantic.ValidationError) as error:
        raise _create_corrupt_model_error(path, "it is not a valid record") from error
    if record.format > LANGUAGE_MODEL_FORMAT:
        raise UserError(
            f"{path} has format {record.format}, which is newer than {LANGUAGE_MODEL_FORMAT}. Upgrade end2-lightning.",
            code="newer_format",
        )
    if not isinstance(record.method.get(registry.TARGET), str):
        raise _create_corrupt_model_error(path, "it names no method")
    return record


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _create_corrupt_model_error(path: Path, reason: str) -> UserError:
    return UserError(
        f"{path} is missing or corrupt ({reason}). Save or copy the model again.",
        code="corrupt_bundle",
    )
