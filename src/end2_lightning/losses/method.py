"""`Method`, the base class of every loss, and the functions that build one from a config or a checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from end2_lightning import registry
from end2_lightning.config import ModelConfig
from end2_lightning.losses.prediction import Prediction
from end2_lightning.utils.errors import UserError, create_invalid_choice_error
from end2_lightning.utils.signatures import get_parameters

TASK_NAMES = ("classification", "regression")
# A method receives each of these `model` keys if its constructor has a parameter of that name.
SHARED_METHOD_SETTINGS = ("knowledge_weight", "smoothing")


class Method(ABC):
    """A loss, the targets that it needs, and the interpretation of the network's outputs.

    A subclass defines `targets`, `loss` and `predict`. Each must be a pure function that treats the rows
    independently, which `check_method` tests. Their tensor arguments are float64, unless `supports_float32` is true.
    """

    #: "classification" or "regression".
    task: ClassVar[str] = "classification"
    #: Selects the LightningModule: "individual", "end", "end2" or "prior_network".
    family: ClassVar[str] = "end"
    #: Whether `targets` receives the ensemble's outputs. Otherwise it receives the labels.
    uses_teacher: ClassVar[bool] = True
    #: Whether the `temperature` config applies. Otherwise the temperature is always 1.
    uses_temperature: ClassVar[bool] = False
    #: Whether the training set includes the auxiliary inputs.
    uses_auxiliary: ClassVar[bool] = True
    #: Whether training without auxiliary inputs is an error.
    needs_auxiliary: ClassVar[bool] = False
    #: Whether the model predicts as an ensemble of forward passes with dropout enabled.
    samples_dropout: ClassVar[bool] = False
    #: Whether `regulariser` is added to the loss.
    uses_progress: ClassVar[bool] = False
    #: Whether `finish` runs after training, and `predict_finished` then replaces `predict`.
    uses_features: ClassVar[bool] = False
    #: Whether `loss` is accurate in float32, in which it then runs. A subclass does not inherit this.
    supports_float32: ClassVar[bool] = False
    #: Whether `sampled_loss` is valid, as `teacher.sample_size` requires. A subclass does not inherit this.
    supports_sampling: ClassVar[bool] = False

    _arguments: dict[str, Any]

    def __init_subclass__(cls) -> None:
        """Reset the properties of a parent's loss that the subclass does not declare for its own."""
        super().__init_subclass__()
        cls.supports_float32 = vars(cls).get("supports_float32", False)
        cls.supports_sampling = vars(cls).get("supports_sampling", False)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Record the constructor's arguments, from which a checkpoint or a bundle rebuilds the method."""
        method = super().__new__(cls)
        parameter_names = list(get_parameters(cls.__init__))[1:]  # Skip `self`.
        positional_arguments = dict(zip(parameter_names, args, strict=False))
        method._arguments = positional_arguments | kwargs
        return method

    @property
    def min_dtype(self) -> torch.dtype:
        """The least precise dtype in which `loss` may run."""
        return torch.float32 if self.supports_float32 else torch.float64

    def output_size(self, classes: int) -> int:
        """Return O, the number of network outputs for `classes` classes. For regression, `classes` is 0."""
        return classes

    @abstractmethod
    def targets(self, teacher: Tensor, temperature: float) -> Tensor:
        """Reduce the teacher's outputs to the statistics that `loss` needs.

        Args:
            teacher: The members' logits [N, M, K] for a chunk of rows, or for regression their standardized means and
                variances [N, M, 2]. If `uses_teacher` is false, it holds one-hot labels [N, K], which are all zero in
                auxiliary rows, or standardized regression targets [N, 1].
            temperature: The softmax temperature.

        Returns:
            The targets [N, T], for any T.
        """

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """Compute the loss of each row, without reduction.

        Args:
            outputs: The network's outputs [..., O].
            targets: The result of `targets` for the same rows, [..., T].
            temperature: The temperature at which `targets` was computed.

        Returns:
            The losses [...].
        """

    @abstractmethod
    def predict(self, outputs: Tensor) -> Prediction:
        """Convert `outputs` [..., O] to a prediction at temperature 1."""

    def sampled_targets(self, teacher: Tensor, temperature: float, member_count: int) -> Tensor:
        """Return the targets [N, T] for `sampled_loss`, from the logits `teacher` [N, m, K] of m random members.

        The default suits targets that are a mean over the members. The ensemble has `member_count` of them.
        """
        return self.targets(teacher, temperature)

    def sampled_loss(self, outputs: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """Compute the losses [...] for the noisy `targets` from `sampled_targets`. The arguments are those of `loss`.

        The gradient must be linear in `targets`, or their noise biases the student.
        """
        return self.loss(outputs, targets, temperature)

    def regulariser(self, outputs: Tensor, targets: Tensor, progress: float | Tensor) -> Tensor:
        """Compute an additional loss that changes during training. It is required if `uses_progress` is true.

        Args:
            outputs: The network's outputs [..., O].
            targets: The result of `targets` for the same rows, [..., T].
            progress: The completed fraction of training, from 0 to 1, as a float or a 0-d tensor.

        Returns:
            The losses [...].
        """
        raise NotImplementedError

    def finish(self, batches: Iterable[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
        """Fit tensors to the trained network. It is required if `uses_features` is true.

        Args:
            batches: Pairs of the last layer's input [B, E] and output [B, O], which cover the training rows once.

        Returns:
            The `fitted` argument of `predict_finished`. It is saved with the model.
        """
        raise NotImplementedError

    def predict_finished(
        self, outputs: Tensor, features: Tensor, fitted: Mapping[str, Tensor]
    ) -> Prediction:
        """Predict from the last layer's `outputs` [B, O], its input `features` [B, E] and `fitted` from `finish`."""
        raise NotImplementedError


def get_task_variant(target: str, task_name: str) -> str:
    """Return the registered name of the variant of the method `target` for `task_name`, or else `target`.

    >>> get_task_variant("end2", "regression")
    'regression/end2'
    """
    variant_name = f"{task_name}/{registry.get_registered_name(target)}"
    if variant_name in registry.REGISTERED:
        return variant_name
    return target


def build_method(config: ModelConfig, task_name: str) -> Method:
    """Build the method of an experiment.

    Args:
        config: The `model` config. `_target_` names the class, and `options` holds its arguments.
        task_name: One of `TASK_NAMES`.

    Raises:
        UserError: If `_target_` is not a `Method` for that task, or if it rejects the options.
    """
    target = get_task_variant(str(config._target_), task_name)
    method_class = registry.import_target(target, "model")
    if not (isinstance(method_class, type) and issubclass(method_class, Method)):
        raise UserError(
            f"model._target_={target} is not a method. Subclass end2_lightning.Method.",
            code="invalid_plugin",
        )
    if method_class.task != task_name:
        raise UserError(
            f"model={config.name} is for {method_class.task}. For {task_name}, use model=end2_matched, end2 or end.",
            code="task_mismatch",
        )

    options = dict(config.options)
    if target in ("regression/end2_matched", "regression/end2_direct"):
        # A recipe may set this option for every task, but it applies only to class probabilities.
        options.pop("soft_temperature", None)
    registry.check_arguments(method_class, options, "model.options")

    parameter_names = [parameter.name for parameter in registry.list_parameters(method_class)]
    spec: dict[str, Any] = {registry.TARGET: target}
    for name in SHARED_METHOD_SETTINGS:
        if name in parameter_names:
            spec[name] = getattr(config, name)
    spec.update(options)
    return registry.instantiate_spec(spec, "model")


def get_method_spec(method: Method) -> dict[str, Any]:
    """Return the `_target_` and the constructor arguments of `method`, as cache keys and bundles store them."""
    target = registry.get_registered_name(type(method))
    return {registry.TARGET: target, **method._arguments}


def resolve_method(
    method: Method | Mapping[str, Any] | str, task_name: str | None, module_name: str
) -> Method:
    """Convert the `method` argument of a LightningModule to an instance.

    Args:
        method: An instance, the registered name of a built-in method, or the spec from a checkpoint.
        task_name: The module's `task` argument. With None, a name refers to the classification variant.
        module_name: The module's class name, for error messages.

    Raises:
        UserError: If a name or a spec is not built in, or if the method is for another task.
    """
    if task_name is not None and task_name not in TASK_NAMES:
        raise create_invalid_choice_error("task", task_name, TASK_NAMES)

    instance: object = method
    if not isinstance(method, Method):
        instance = _instantiate_built_in(method, task_name)
    if isinstance(instance, Method) and task_name in (None, instance.task):
        return instance
    raise UserError(
        f"{module_name} cannot use {type(instance).__name__} for {task_name}. Choose another module or method.",
        code="task_mismatch",
    )


def _instantiate_built_in(name_or_spec: Mapping[str, Any] | str, task_name: str | None) -> object:
    """Instantiate a registered class. Other import paths are rejected, because a checkpoint must not run code."""
    spec: dict[str, Any] = {registry.TARGET: name_or_spec}
    if isinstance(name_or_spec, Mapping):
        spec = dict(name_or_spec)

    target = str(spec.get(registry.TARGET))
    if not registry.is_built_in(target):
        raise UserError(
            f"{target} is not a built-in method. Pass an instance of it as method=…, also to load_from_checkpoint.",
            code="invalid_plugin",
        )
    if task_name is None:
        task_name = "classification"
    spec[registry.TARGET] = get_task_variant(target, task_name)
    return registry.instantiate_spec(spec, "method")
