"""Compute the names under which the first two releases cached a result, so that their entries are still reused.

Every string, default and list order here enters a digest that is already on users' disks.
This module imports no torch.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from end2_lightning.cache.keys import SOURCE_KEY, CacheKey, ResolvedSpec, compute_digest
from end2_lightning.registry import PACKAGE, TARGET, get_arguments, is_built_in

# Legacy keys identify these components by their import paths in those releases.
LEGACY_IMPORT_PATHS = {
    "vgg16": "nets.vgg.VGG16",
    "prior_network": "methods.prior_network.PriorNetwork",
    "mlp": "nets.mlp.MLP",
    "tabular": "nets.tabular.Tabular",
    "convnet": "nets.convnet.ConvNet",
    "resnet18": "nets.resnet.ResNet18",
    "pretrained": "nets.pretrained.Pretrained",
    "callback/early_stopping": "training.best.KeepBest",
}
# Legacy keys omit a setting that was at its default. These were the defaults.
TRAINING_DEFAULTS = {
    "epochs": 20,
    "lr": 0.003,
    "batch_size": 128,
    "optimizer": "adamw",
    "schedule": "one_cycle",
    "weight_decay": 0.01,
    "sparsity": 0.0,
    "clip": 5.0,
    "steps": 3000,
    "min_epochs": 20,
    "holdout": 0.0,
    "adversarial": False,
    "epsilon": 0.01,
    "label_smoothing": 0.0,
}
_LAYER_DEFAULTS = {"activation": "relu", "batch_norm": False, "init": "he", "input_gain": 1.0}
COMPONENT_DEFAULTS: dict[str, dict[str, Any]] = {
    "mlp": _LAYER_DEFAULTS | {"width": 64, "depth": 4, "dropout": 0.0},
    "tabular": _LAYER_DEFAULTS
    | {"width": 128, "depth": 3, "dropout": 0.05, "bins": 48, "embedding": 8, "numbers": ()},
    "convnet": {"widths": (64, 128, 128), "dropout": 0.0},
    "vgg16": {"dropout": 0.5},
    "resnet18": {"dropout": 0.0},
    "pretrained": {
        "tune": "all",
        "dropout": 0.0,
        "backbone_rate": None,
        "max_tokens": 128,
        "image_size": None,
    },
    "end2": {"smoothing": 1e-3, "soft_temperature": 0.0},
    "end2_proxy": {
        "smoothing": 1e-3,
        "max_precision": 1e4,
        "predict_with_offset": True,
        "soft_temperature": 0.0,
    },
    "end2_matched": {"knowledge_weight": 4.0, "soft_temperature": 0.0},
    "prior_network": {"target_concentration": 100.0, "auxiliary_weight": 1.0},
    "regression/end2_matched": {"knowledge_weight": 4.0},
}


def compute_first_release_name(key: CacheKey) -> str | None:
    """Return the directory name of `key` in the first release, or None. Only its members can be reused."""
    dependencies = key.dependencies
    if key.stage != "networks" or dependencies["version"] != 1 or dependencies["callbacks"]:
        return None
    numerics = dependencies["numerics"]
    if "step_limit_version" in numerics.values:
        return None
    settings = [*_build_member_settings(dependencies), numerics.explicit_values]
    process_count = numerics.values["processes"]
    if process_count > 1:
        settings.append(process_count)
    network = dependencies["net"]
    data_name = _compute_data_name(dependencies["data"])
    return compute_digest(data_name, _build_spec(network), settings, _get_source_digests(network))


def compute_second_release_names(key: CacheKey) -> Iterator[str]:
    """Yield each directory name that `key` may have had in the second release."""
    dependencies = key.dependencies
    match key.stage:
        case "networks":
            yield compute_digest(
                _compute_data_name(dependencies["data"]),
                _build_spec(dependencies["net"]),
                _build_member_settings(dependencies),
                _get_source_digests(dependencies["net"]),
                _build_conditions(dependencies),
                dependencies["version"],
            )
        case "snapshots":
            for first_member_name in _compute_names(dependencies["first"]):
                yield compute_digest(first_member_name, "snapshots", dependencies["cycle_share"])
        case "cycle":
            for snapshots_name in _compute_names(dependencies["snapshots"]):
                yield compute_digest(snapshots_name, dependencies["start"])
        case "backbone":
            yield compute_digest(
                dependencies["backbone"], dependencies["numerics"], dependencies["version"]
            )
        case "embeddings":
            yield compute_digest(
                "embeddings", *_compute_names(dependencies["backbone"]), dependencies["source"]
            )
        case "heads":
            yield _compute_heads_name(dependencies)
        case "known outputs":
            yield compute_digest(dependencies["outputs"])
        case "outputs" if dependencies["version"] == 1:
            for teacher_name in _compute_names(dependencies["teacher"]):
                yield compute_digest(teacher_name, dependencies["source"], dependencies["edits"])
        case "ensemble":
            yield from _compute_ensemble_names(dependencies)
        case "students":
            yield from _compute_student_names(dependencies)


def _compute_names(key: CacheKey) -> list[str]:
    """Return the names of `key` in both releases, those of the first release first."""
    names = list(compute_second_release_names(key))
    first_release_name = compute_first_release_name(key)
    if first_release_name is not None:
        names.insert(0, first_release_name)
    return names


def _compute_heads_name(dependencies: Mapping[str, Any]) -> str:
    return compute_digest(
        _compute_data_name(dependencies["data"]),
        *_compute_names(dependencies["backbone"]),
        [_build_named_spec(dependencies["net"]), *_build_member_settings(dependencies)],
        _build_callback_specs(dependencies["callbacks"]),
        dependencies["validation"],
        dependencies["version"],
    )


def _compute_ensemble_names(dependencies: Mapping[str, Any]) -> Iterator[str]:
    names_by_teacher = [_compute_names(teacher_key) for teacher_key in dependencies["teachers"]]
    for teacher_names in itertools.product(*names_by_teacher):
        # A mixed teacher's key was a digest of its teachers' keys, even if it had only one.
        yield compute_digest(compute_digest(teacher_names), dependencies["members"])
        if len(teacher_names) == 1:
            yield compute_digest(teacher_names[0], dependencies["members"])


def _compute_student_names(dependencies: Mapping[str, Any]) -> Iterator[str]:
    if not dependencies["ensemble"]:
        yield compute_digest(_compute_student_settings_name(dependencies["settings"]), None)
        return
    for ensemble_name in _compute_names(dependencies["ensemble"]):
        yield compute_digest(
            _compute_student_settings_name(dependencies["settings"]), ensemble_name
        )


def _compute_student_settings_name(key: CacheKey) -> str:
    dependencies = key.dependencies
    if "sample_size" in dependencies or "top_k" in dependencies:
        return key.name  # No earlier release had a sampled teacher or top-k outputs.
    method = dependencies["method"]
    network = dependencies["net"]
    data_name = _compute_data_name(dependencies["data"])
    components = [
        [
            data_name,
            dependencies["auxiliary"],
            dependencies["augmentation"],
            dependencies["data_seed"],
        ],
        [
            dependencies["role"],
            _build_named_spec(method),
            _build_spec(network),
            dependencies["is_warm"],
        ],
        [_build_training_settings(dependencies), dependencies["temperature"], dependencies["seed"]],
        _build_conditions(dependencies),
        _get_source_digests(method) | _get_source_digests(network),
        dependencies["versions"],
    ]
    if dependencies["label_weight"]:
        components.append(dependencies["label_weight"])
    return compute_digest(*components)


def _compute_data_name(key: CacheKey) -> str:
    """Return the legacy name of the data `key`, or else its current name, which matches no legacy key."""
    dependencies = key.dependencies
    if dependencies["ties"] or dependencies["whole"] or dependencies["weights"] is not None:
        return key.name
    if not is_built_in(dependencies["kind"]):
        return key.name
    # Earlier releases fitted these two scalings to single rows' values, so their networks expect other inputs.
    if dependencies["scaling"] in ("quantile", "range"):
        return key.name
    augmentation = dependencies["edits"]
    if "cutout" in augmentation:
        return key.name
    settings = [
        dependencies["task"],
        dependencies["scaling"],
        augmentation["flip"],
        augmentation["shift"],
        augmentation["rotation"],
        dependencies["split"],
    ]
    if augmentation["zoom"] > 1:
        settings.append(augmentation["zoom"])
    return compute_digest(
        dependencies["inputs"], dependencies["labels"], dependencies["classes"], settings
    )


def _build_member_settings(dependencies: Mapping[str, Any]) -> list[Any]:
    return [_build_training_settings(dependencies), dependencies["loss"], dependencies["seed"]]


def _build_training_settings(dependencies: Mapping[str, Any]) -> dict[str, Any]:
    return _drop_defaults(dependencies["training"].fingerprint(), TRAINING_DEFAULTS)


def _build_conditions(dependencies: Mapping[str, Any]) -> list[Any]:
    return [
        dependencies["numerics"],
        _build_callback_specs(dependencies["callbacks"]),
        dependencies["validation"],
    ]


def _build_callback_specs(callbacks: list[ResolvedSpec]) -> list[Any]:
    return [[_build_spec(callback), _get_source_digests(callback)] for callback in callbacks]


def _build_named_spec(component: ResolvedSpec) -> dict[str, Any]:
    """Return `component` in the legacy format, under its registered name.

    A default that has changed since is set explicitly, so that no legacy key matches.
    """
    name = component.values[TARGET]
    legacy_values = {"rule": None, "patience": None, SOURCE_KEY: _get_source_digests(component)}
    legacy_values |= COMPONENT_DEFAULTS.get(name, {})
    legacy_values |= dict(component.explicit_values)
    changed_values = _drop_defaults(get_arguments(component.values), legacy_values)
    spec = {**component.explicit_values, **changed_values, TARGET: name}
    if name == "tabular":
        # Legacy bin edges revealed the values of single rows. This entry prevents a match with those models.
        spec["edges"] = "pooled"
    return spec


def _build_spec(component: ResolvedSpec) -> dict[str, Any]:
    """Return `component` in the legacy format, under its import path if it is in `LEGACY_IMPORT_PATHS`."""
    spec = _build_named_spec(component)
    if spec[TARGET] in LEGACY_IMPORT_PATHS:
        spec[TARGET] = f"{PACKAGE}.{LEGACY_IMPORT_PATHS[spec[TARGET]]}"
    return spec


def _drop_defaults(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in values.items()
        if name not in defaults or value != defaults[name]
    }


def _get_source_digests(component: ResolvedSpec) -> dict[str, str]:
    return component.values.get(SOURCE_KEY, {})
