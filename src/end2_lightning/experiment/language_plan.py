"""Validate the config of a run with `data=language`, and load its texts. Nothing is trained here."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatch
from typing import Any

from end2_lightning import registry
from end2_lightning.cache.store import Cache
from end2_lightning.config import (
    ExperimentConfig,
    LoggerConfig,
    TextDataConfig,
    narrow_config,
)
from end2_lightning.language.lora import LoraSpec
from end2_lightning.language.texts import TokenizedTexts, load_texts, tokenize_texts
from end2_lightning.losses.direct import DirectLoss
from end2_lightning.losses.method import build_method, get_method_spec
from end2_lightning.losses.top_k import TopKDistillationLoss
from end2_lightning.pretrained import hub
from end2_lightning.training.hardware import Hardware
from end2_lightning.utils import console, limits
from end2_lightning.utils.errors import UserError, create_invalid_choice_error

#: The value of `teacher.top_k=auto`.
DEFAULT_TOP_K = 256
#: A cached target is 2 · top_k + 2 float32 values, of which memory briefly holds two copies.
BYTES_PER_TOP_K_TOKEN = 16
OBJECTIVES = ("val_nll", "val_error")
TRAINING_KEYS = "epochs steps lr batch_size optimizer* schedule* weight_decay clip"
#: The keys that `data=language` reads, as patterns by config section. Every other key must keep its default.
SUPPORTED_KEYS = {
    "data": "name _target_ seed path test validation ood text sheet encoding train_size validation_size test_size",
    "ensemble": f"size seed bootstrap {TRAINING_KEYS}",
    "model": f"name _target_ warm_start label_weight knowledge_weight {TRAINING_KEYS}",
    "net": "*",
    "student_net": "name rank",
    "teacher": "top_k",
    "trainer": "accelerator devices strategy precision enable_progress_bar jobs_per_device detect_anomaly",
    "paths": "*",
    "": "recipe study variant debug repeats seed threads control objective refresh",
}
#: The keys whose default under `data=language` is not that of the schema.
LANGUAGE_DEFAULTS = {
    "auxiliary.source": "none",
    "teacher._target_": "teacher/networks",
}

type StudentMethod = DirectLoss | TopKDistillationLoss


@dataclass(frozen=True)
class LanguagePlan:
    """All that `run_language_experiment` needs.

    Attributes:
        config: The validated config.
        cache: Stores the adapters, the teacher's targets and the scores.
        hardware: The device and the precision.
        member_spec: The members' network.
        student_spec: The network of the students and the controls.
        method: The students' loss.
        top_k: The number of tokens of the ensemble's mean that are cached for each training token.
        tokenizer: The tokenizer of both networks.
        splits: The texts of `train`, `val`, `test` and, with `data.ood`, `ood`.
        trained_counts: The number of models that were trained and not loaded from the cache, by role.
    """

    config: ExperimentConfig
    cache: Cache
    hardware: Hardware
    member_spec: LoraSpec
    student_spec: LoraSpec
    method: StudentMethod
    top_k: int
    tokenizer: Any
    splits: dict[str, TokenizedTexts]
    trained_counts: Counter[str] = field(default_factory=Counter)


def prepare_language_experiment(config: ExperimentConfig, cache: Cache) -> LanguagePlan:
    """Return the plan of `config`, or raise `UserError` if it cannot run as configured."""
    _check_keys(config)
    hardware = Hardware.from_config(config.trainer)
    if hardware.process_count > 1:
        raise UserError(
            "data=language trains each model on one device. Set trainer.devices=1, or use EnD2Module with your own "
            "Trainer.",
            code="unsupported_setting",
        )
    if hardware.scales_loss and not hardware.gpu_indices:
        raise UserError(
            "data=language needs a GPU for trainer.precision=16-mixed. Use bf16-mixed.",
            code="unsupported_setting",
        )
    hardware.check_kernels()
    top_k = _resolve_top_k(config.teacher.get("top_k", "auto"))
    method = _build_student_method(config, top_k)
    registry.check_arguments(LoraSpec, registry.get_arguments(config.net), "net")
    registry.check_arguments(LoraSpec, config.student_net, "student_net")
    member_spec = registry.instantiate_spec(config.net, "net")
    student_spec = registry.instantiate_spec(config.net | config.student_net, "student_net")
    if config.model.warm_start and student_spec != member_spec:
        raise UserError(
            "student_net differs from net, so a student cannot start from a member. Add model.warm_start=false.",
            code="conflicting_settings",
        )

    texts = load_texts(narrow_config(config.data, TextDataConfig))
    tokenizer = _load_shared_tokenizer(member_spec, student_spec)
    splits = {}
    for name, split_texts in texts.items():
        splits[name] = tokenize_texts(split_texts, tokenizer, member_spec.max_tokens)
    counts = [f"{len(split):,} {name}" for name, split in splits.items()]
    console.print_message(f"Texts: {', '.join(counts)}")
    token_count = len(splits["train"].token_ids)
    limits.check_memory(
        BYTES_PER_TOP_K_TOKEN * top_k * token_count,
        f"The teacher's targets for {token_count:,} tokens",
        "Lower teacher.top_k or data.train_size.",
    )
    return LanguagePlan(
        config, cache, hardware, member_spec, student_spec, method, top_k, tokenizer, splits
    )


def _check_keys(config: ExperimentConfig) -> None:
    """Raise `UserError` for a key that was changed from its default, and that `data=language` does not read."""
    default_config = replace(ExperimentConfig(), logger=LoggerConfig.from_environment())
    defaults = dict(_iterate_values(asdict(default_config))) | LANGUAGE_DEFAULTS
    for key, value in _iterate_values(asdict(config)):
        section, _, name = key.partition(".") if "." in key else ("", "", key)
        patterns = SUPPORTED_KEYS.get(section, "").split()
        if any(fnmatch(name, pattern) for pattern in patterns):
            continue
        is_empty = value in (None, [], "auto") or (key, value) == ("auxiliary.size", 0)
        if not is_empty and value != defaults.get(key):
            raise UserError(
                f"data=language does not support {key}={value}. Omit it.",
                code="unsupported_setting",
            )
    if config.variant and "_aux" in config.variant:
        raise UserError(
            f"data=language has no auxiliary data for variant={config.variant}. Use variant=end2_direct or end.",
            code="unsupported_setting",
        )
    if config.objective not in OBJECTIVES:
        raise create_invalid_choice_error("objective", config.objective, OBJECTIVES)
    if config.ensemble.size < 2:
        raise UserError(
            "ensemble.size=1 has no knowledge uncertainty to distill. Use at least 2 members.",
            code="invalid_value",
        )


def _iterate_values(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, Mapping):
            yield from _iterate_values(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _resolve_top_k(top_k: object) -> int:
    if top_k == "auto":
        return DEFAULT_TOP_K
    if type(top_k) is not int or top_k < 1:
        raise UserError(
            f"teacher.top_k={top_k} is not valid for data=language; expected auto or a count of at least 1.",
            code="invalid_value",
        )
    return top_k


def _build_student_method(config: ExperimentConfig, top_k: int) -> StudentMethod:
    if config.model._target_ == "end":
        return TopKDistillationLoss(top_k)
    if config.model._target_ != "end2_direct":
        raise UserError(
            f"data=language does not support model={config.model.name}. Use model=end2_direct or model=end.",
            code="unsupported_setting",
        )
    spec = get_method_spec(build_method(config.model, "classification"))
    return registry.instantiate_spec(spec | {"top_k": top_k}, "model")


def _load_shared_tokenizer(member_spec: LoraSpec, student_spec: LoraSpec) -> Any:
    """Return the members' tokenizer, after checking that it and `max_tokens` suit both networks."""
    vocabulary_sizes = set()
    for spec in (member_spec, student_spec):
        description = spec.description
        with hub.wrap_library_errors(spec.name, "a causal language model"):
            model_config = hub.build_config(description["config"]).get_text_config()
            vocabulary_sizes.add(model_config.vocab_size)
        context_length = getattr(model_config, "max_position_embeddings", spec.max_tokens)
        if spec.max_tokens > context_length:
            raise UserError(
                f"net.max_tokens={spec.max_tokens} exceeds the {context_length} positions of {spec.name}. Lower it.",
                code="invalid_value",
            )

    tokenizer = hub.load_tokenizer(member_spec.name)
    if student_spec.name == member_spec.name:
        return tokenizer
    student_vocabulary = hub.load_tokenizer(student_spec.name).get_vocab()
    if len(vocabulary_sizes) > 1 or student_vocabulary != tokenizer.get_vocab():
        raise UserError(
            f"student_net.name={student_spec.name} has another vocabulary than {member_spec.name}. "
            "Choose models with the same tokenizer.",
            code="conflicting_settings",
        )
    return tokenizer
