"""Resolve a `_target_`, which is a registered name or an import path, and instantiate it.

A spec is a mapping of `_target_` and the keyword arguments for it, as in `{"_target_": "mlp", "width": 64}`.
"""

import inspect
import pkgutil
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from end2_lightning.utils.errors import UserError, find_closest_match
from end2_lightning.utils.signatures import get_parameters

TARGET = "_target_"
PACKAGE = "end2_lightning"

# For each scalar annotation, the types of the values that it accepts, and their description in errors.
_SCALAR_TYPES: dict[type, tuple[tuple[type, ...], str]] = {
    bool: ((bool,), "true or false"),
    int: ((int,), "an integer"),
    float: ((int, float), "a number"),
}

# The import path of each built-in component, relative to `PACKAGE`. Configs, cache keys and bundles store only the
# names, so a path may change but a name must not.
REGISTERED = {
    # Networks.
    "mlp": "models.mlp.MLP",
    "tabular": "models.tabular_mlp.TabularMLP",
    "graph": "serving.graph.RecordedGraph",
    "convnet": "models.convnet.ConvNet",
    "speedrun": "models.speedrun.SpeedrunNet",
    "vgg16": "models.convnet.VGG16",
    "resnet18": "models.resnet.ResNet18",
    "pretrained": "pretrained.network.PretrainedNetwork",
    "words": "pretrained.static_embedding.StaticEmbeddingNetwork",
    "words_and_characters": "pretrained.static_embedding.CharacterAwareNetwork",
    "lora": "language.lora.LoraSpec",
    # Methods.
    "individual": "losses.categorical.SupervisedLoss",
    "mc_dropout": "losses.categorical.MCDropoutLoss",
    "end": "losses.categorical.DistillationLoss",
    "end_top_k": "losses.top_k.TopKDistillationLoss",
    "end2": "losses.dirichlet.DirichletNLLLoss",
    "end2_proxy": "losses.dirichlet.ProxyDirichletLoss",
    "end2_matched": "losses.dirichlet.MomentMatchingLoss",
    "end2_direct": "losses.direct.DirectLoss",
    "prior_network": "losses.dirichlet.PriorNetworkLoss",
    "for_each": "losses.multioutput.MultiOutputLoss",
    "multi_head": "losses.multi_head.MultiHeadLoss",
    "logit_gaussian": "losses.logit_gaussian.LogitGaussianLoss",
    "laplace": "losses.laplace.LastLayerLaplace",
    "evidential": "losses.evidential.EvidentialLoss",
    "regression/individual": "losses.regression.SupervisedRegressionLoss",
    "regression/mc_dropout": "losses.regression.MCDropoutRegressionLoss",
    "regression/end": "losses.regression.GaussianDistillationLoss",
    "regression/end2": "losses.regression.NormalGammaNLLLoss",
    "regression/end2_matched": "losses.regression.GaussianMomentMatchingLoss",
    "regression/end2_direct": "losses.direct.DirectRegressionLoss",
    # Tasks.
    "task/classification": "tasks.classification.ClassificationTask",
    "task/regression": "tasks.regression.RegressionTask",
    "task/multilabel": "tasks.multilabel.MultilabelTask",
    "task/multi_regression": "tasks.multi_regression.MultiRegressionTask",
    # Teachers.
    "teacher/networks": "teachers.deep_ensemble.DeepEnsembleTeacher",
    "teacher/snapshots": "teachers.deep_ensemble.SnapshotTeacher",
    "teacher/trees": "tabular.gbdt_teacher.GBDTTeacher",
    "teacher/mixed": "tabular.gbdt_teacher.build_mixed_ensemble",
    "teacher/backbones": "pretrained.teacher.build_backbone_ensemble",
    "teacher/checkpoints": "teachers.checkpoint.CheckpointTeacher",
    # Data loaders.
    "data/spiral": "data.benchmarks.toys.load_spiral",
    "data/cubic": "data.benchmarks.toys.load_cubic",
    "data/named_images": "data.benchmarks.images.load_named_images",
    "data/uci": "tabular.uci.load_uci_datasets",
    "data/table": "ingestion.loaders.load_table",
    "data/text": "ingestion.loaders.load_text",
    "data/language": "language.texts.load_texts",
    "data/arrays": "ingestion.loaders.load_arrays",
    "data/images": "ingestion.loaders.load_images",
    "data/datamodule": "data.user_datamodule.load_datamodule",
    "auxiliary/file": "ingestion.auxiliary_inputs.read_auxiliary_inputs",
    # Input kinds.
    "kind/tensors": "data.arrays.TensorKind",
    "kind/rows": "data.arrays.RowKind",
    "kind/table": "tabular.input_kind.TableKind",
    "kind/text": "pretrained.text_input.TextInputKind",
    "kind/images": "data.images.ImageKind",
    "kind/photos": "pretrained.photos.PhotoInputKind",
    # The input readers of saved models.
    "reader/arrays": "tabular.array_reader.ArrayReader",
    "reader/tensors": "tabular.array_reader.TensorReader",
    "reader/table": "tabular.table_reader.TableReader",
    "reader/text": "pretrained.text_reader.TextReader",
    "reader/images": "pretrained.image_reader.ImageReader",
    # Callbacks.
    "callback/early_stopping": "training.callbacks.PerModelEarlyStopping",
}
# The functions of extensions that the core calls. Unlike those in `REGISTERED`, no config or bundle can name them.
EXTENSIONS = {
    "wrap_language_model": "language.model.wrap_language_model",
    "save_language_model": "language.storage.save_language_model",
    "token_batch_provider": "language.loaders.TokenBatchProvider",
    "language_loader_provider": "language.loaders.LanguageLoaderProvider",
    "unpack_ensemble": "integrations.ensembles.unpack_ensemble",
}
_NAME_BY_PATH = {f"{PACKAGE}.{path}": name for name, path in REGISTERED.items()}


def get_registered_name(target: str | type) -> str:
    """Return the registered name of `target`, a `_target_` or a class, or its import path if it is not built in."""
    if not isinstance(target, str):
        target = f"{target.__module__}.{target.__qualname__}"
    return _NAME_BY_PATH.get(target, target)


def is_built_in(target: str) -> bool:
    """Return whether `target` is the name or the import path of a component in `REGISTERED`."""
    return get_registered_name(target) in REGISTERED


def load_extension(name: str) -> Any:
    """Import and return the function that `EXTENSIONS` lists under `name`."""
    return pkgutil.resolve_name(f"{PACKAGE}.{EXTENSIONS[name]}")


def import_target(target: str, key: str) -> Any:
    """Import a class or a function.

    Args:
        target: A registered name or an import path.
        key: The config key of the spec, for error messages.

    Raises:
        UserError: If `target` cannot be imported, or is not callable.
    """
    path = target
    if target in REGISTERED:
        path = f"{PACKAGE}.{REGISTERED[target]}"
    try:
        component = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        hint = "Check the name, and install its package."
        if target.startswith(f"{PACKAGE}."):
            hint = (
                f"Refer to a built-in component by its name, which `end2 --cfg job {key}=…` shows."
            )
        raise UserError(
            f"{key}.{TARGET}={target} cannot be imported ({error}). {hint}",
            code="import_failed",
        ) from error
    if not callable(component):
        raise UserError(
            f"{key}.{TARGET}={target} is not a class or function. Name one, as package.module.Name.",
            code="invalid_plugin",
        )
    return component


def instantiate_spec(spec: Mapping[str, Any], key: str) -> Any:
    """Call the `_target_` of `spec` with its other items. `key` is the config key, for error messages."""
    try:
        constructor = import_target(spec[TARGET], key)
        return constructor(**get_arguments(spec))
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{key} ({spec[TARGET]}) rejected its arguments: {error}.",
            code="invalid_value",
        ) from error


def list_targets(spec: Mapping[str, Any]) -> list[Any]:
    """Return the `_target_` of `spec`, and recursively those of the specs among its arguments."""
    targets = [spec[TARGET]]
    for value in spec.values():
        if isinstance(value, Mapping) and TARGET in value:
            targets.extend(list_targets(value))
    return targets


def check_trusted(targets: Iterable[str], source_name: object) -> None:
    """Raise `UserError` if any of `targets`, which were read from the saved model `source_name`, is not built in."""
    for target in targets:
        if not isinstance(target, str):
            raise TypeError(target)
        if not is_built_in(target):
            raise UserError(
                f"{source_name} would import and run {target}, which is not part of end2_lightning. "
                "If you trust that code, add trust=True (on the command line, trust=true).",
                code="untrusted_code",
            )


def get_arguments(spec: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items of `spec` other than `_target_`."""
    return {name: value for name, value in spec.items() if name != TARGET}


def get_default_arguments(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the default value of each parameter of `function` that has one, by name."""
    defaults = {}
    for parameter in list_parameters(function):
        if parameter.default is not parameter.empty:
            defaults[parameter.name] = parameter.default
    return defaults


def list_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return the parameters of `function`. For a class, they are those of `__init__` without `self`."""
    if not isinstance(function, type):
        return list(get_parameters(function).values())
    # The signature of the class itself would be that of `__new__`, which `Method` overrides.
    initializer = inspect.getattr_static(function, "__init__")
    if initializer is object.__init__:
        return []
    parameters = list(get_parameters(initializer).values())
    return parameters[1:]


def check_arguments(
    function: Callable[..., Any],
    values: Mapping[str, Any],
    key: str,
    supplied: int | Collection[str] = 0,
) -> None:
    """Validate keyword arguments from the config against a signature.

    Args:
        function: The class or function that will receive the arguments. If it takes `**kwargs`, nothing is checked.
        values: The keyword arguments.
        key: Their config key, for error messages.
        supplied: The parameters that the caller fills itself: their names, or the number of leading parameters.

    Raises:
        UserError: If a name is unknown, or a value does not match a `bool`, `int` or `float` annotation.
    """
    parameters = list_parameters(function)
    if isinstance(supplied, int):
        parameters = parameters[supplied:]
    else:
        parameters = [parameter for parameter in parameters if parameter.name not in supplied]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return

    annotations = {parameter.name: parameter.annotation for parameter in parameters}
    for name, value in values.items():
        if name not in annotations:
            hint = "It takes none: remove the key."
            if annotations:
                hint = f"Did you mean {key}.{find_closest_match(name, annotations)}?"
            raise UserError(
                f"{key}.{name} is not a setting of {function.__name__}. {hint}",
                code="unknown_setting",
            )
        _check_scalar_type(f"{key}.{name}", value, annotations[name])


def _check_scalar_type(key: str, value: object, annotation: object) -> None:
    for scalar_type, (accepted_types, description) in _SCALAR_TYPES.items():
        if annotation is scalar_type and type(value) not in accepted_types:
            raise UserError(
                f"{key}={value} is not valid; expected {description}.", code="invalid_value"
            )
