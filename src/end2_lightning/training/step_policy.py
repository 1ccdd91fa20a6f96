"""Decide from `trainer.compile` and `trainer.cuda_graphs` whether a fit compiles and captures its step."""

from end2_lightning import registry
from end2_lightning.acceleration.accelerated_step import Acceleration
from end2_lightning.data.batch import BatchPlan
from end2_lightning.losses.method import get_method_spec
from end2_lightning.training.spec import TrainingResources, TrainingSpec
from end2_lightning.utils.errors import UserError

#: With fewer steps, the capture and its verification take longer than the replays save.
MIN_STEP_COUNT = 100
#: By device type, the activations that training must compute before compilation has saved its own duration.
MIN_COMPILED_ACTIVATIONS = {"cuda": 3e12}
#: The networks whose forward pass is known to depend on tensors alone.
CONVOLUTIONAL_NETWORKS = ("convnet", "speedrun", "vgg16", "resnet18")
CAPTURABLE_NETWORKS = ("mlp", "tabular", *CONVOLUTIONAL_NETWORKS)
#: The Trainer options that act inside Lightning's own optimizer step, which a graph replaces.
STEP_OPTIONS = ("accumulate_grad_batches", "detect_anomaly", "profiler")


def choose_acceleration(
    spec: TrainingSpec, resources: TrainingResources, plan: BatchPlan, model_count: int
) -> Acceleration:
    """Return the decisions of `should_compile_step`, which describes the arguments, and of `should_capture_step`."""
    return Acceleration(
        compiles=should_compile_step(spec, resources, plan, model_count),
        captures=should_capture_step(spec, resources, plan),
    )


def should_capture_step(spec: TrainingSpec, resources: TrainingResources, plan: BatchPlan) -> bool:
    """Return whether to train with a CUDA graph.

    A graph repeats the kernels of one step, and so ignores any Python state that changes later. `auto` therefore
    captures only built-in networks and methods.

    Args:
        spec: The network, the method and the optimizer.
        resources: The hardware, the `trainer` config and the callbacks.
        plan: The length of the fit.

    Raises:
        UserError: If `trainer.cuda_graphs=true` cannot be obeyed.
    """
    obstacle = _find_capture_obstacle(spec, resources)
    decision = _apply_setting("cuda_graphs", obstacle, resources)
    if decision is not None:
        return decision
    return plan.total_steps >= MIN_STEP_COUNT and _is_built_in(spec, CAPTURABLE_NETWORKS)


def should_compile_step(
    spec: TrainingSpec, resources: TrainingResources, plan: BatchPlan, model_count: int
) -> bool:
    """Return whether to compile the forward and backward passes.

    Compilation fuses the elementwise operations, so its gain grows with the number of activations.

    Args:
        spec: The network, the method and the optimizer.
        resources: The hardware, the `trainer` config and the callbacks.
        plan: The length of one model's training.
        model_count: The number of models of `spec` in the run, which share the compiled code. Cached ones count too,
            so that a resumed run computes as an uninterrupted one does.

    Raises:
        UserError: If `trainer.compile=true` cannot be obeyed.
    """
    obstacle = _find_compile_obstacle(spec, resources)
    decision = _apply_setting("compile", obstacle, resources)
    if decision is not None:
        return decision
    min_activation_count = MIN_COMPILED_ACTIVATIONS.get(resources.hardware.device.type)
    if min_activation_count is None or not _is_built_in(spec, CONVOLUTIONAL_NETWORKS):
        return False
    row_count = model_count * plan.epoch_count * plan.rows_per_epoch
    activation_count = row_count * spec.architecture.count_activations()
    return spec.relative_step_cost * activation_count >= min_activation_count


def _apply_setting(key: str, obstacle: str | None, resources: TrainingResources) -> bool | None:
    """Return the decision that `trainer.KEY` and `obstacle` force, or None if `auto` is free to choose."""
    setting = resources.hardware.trainer_options.get(key)
    if obstacle is None:
        return setting
    if setting:
        raise UserError(
            f"trainer.{key}=true does not work with {obstacle}. Use trainer.{key}=auto.",
            code="unsupported_setting",
        )
    return False


def _find_capture_obstacle(spec: TrainingSpec, resources: TrainingResources) -> str | None:
    """Return a description of a setting that rules out a graph, or None."""
    hardware = resources.hardware
    if hardware.device.type != "cuda":
        return "training on a CPU"
    precision = hardware.trainer_options["precision"]
    if precision in ("64-true", "16-mixed"):
        return f"trainer.precision={precision}"
    if spec.training.custom_components:
        return "a custom optimizer or schedule"
    if spec.training.optimizer == "soap":
        return f"{spec.config_section}.optimizer=soap"  # Its eigendecompositions run on the CPU.
    for option in STEP_OPTIONS:
        if hardware.trainer_options.get(option):
            return f"trainer.{option}"
    return _find_shared_obstacle(spec, resources)


def _find_compile_obstacle(spec: TrainingSpec, resources: TrainingResources) -> str | None:
    """Return a description of a setting that rules out compilation, or None."""
    if spec.training.adversarial:
        return "adversarial training"
    return _find_shared_obstacle(spec, resources)


def _find_shared_obstacle(spec: TrainingSpec, resources: TrainingResources) -> str | None:
    if resources.hardware.process_count > 1:
        return "several devices"
    if not resources.callbacks.allows_model_batching:
        return "a callback that may change training"
    if not isinstance(spec.architecture.input_kind.input_shape, tuple):
        return "inputs of several tensors"
    return None


def _is_built_in(spec: TrainingSpec, network_names: tuple[str, ...]) -> bool:
    """Return whether the method is built in, and each network that a step runs is one of `network_names`."""
    architectures = [spec.architecture]
    if spec.teacher_sample is not None:
        architectures.append(spec.teacher_sample.architecture)
    for architecture in architectures:
        if registry.get_registered_name(architecture.spec[registry.TARGET]) not in network_names:
            return False
    method_targets = registry.list_targets(get_method_spec(spec.method))
    return all(map(registry.is_built_in, method_targets))
