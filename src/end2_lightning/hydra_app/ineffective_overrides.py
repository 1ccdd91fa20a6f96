"""Find the command-line overrides that have no effect on a run, such as a temperature for a method without one."""

from collections.abc import Iterable, Iterator

from end2_lightning.data.preparation import PreparedData, select_loader_config
from end2_lightning.experiment.plan import ExperimentPlan
from end2_lightning.hydra_app.overrides import get_override_key
from end2_lightning.losses.method import SHARED_METHOD_SETTINGS, get_method_spec
from end2_lightning.training.spec import TrainingSpec
from end2_lightning.utils.diagnostics import Finding, Severity

#: These overrides disable a feature, so they need no warning if it is unused.
DISABLING_OVERRIDES = ("auxiliary=none", "control=false", "teacher.sample_size=null")
#: The config groups that a variant selects.
VARIANT_GROUPS = ("model", "temperature", "auxiliary")
#: These overrides change the source of the auxiliary rows, but not how many a variant uses.
AUXILIARY_SOURCE_OVERRIDES = ("auxiliary=synthetic", "auxiliary=file")
STUDENT_KEYS = ("temperature.*", "auxiliary.*", "student_net.*", "repeats", "seed", "control")
ANNEALING_KEYS = (
    "temperature.annealed_initial",
    "temperature.hold_until",
    "temperature.reach_one_at",
)

#: Some unused keys, and the reason. `group.*` matches a config group and all its keys.
type UnusedKeys = tuple[Iterable[str], str]


def find_ineffective_overrides(plan: ExperimentPlan, overrides: list[str]) -> Iterator[Finding]:
    """Yield a warning for each of the `overrides` that `plan` does not use, or that contradicts its variant."""
    reasons = _collect_reasons(plan)
    for override in overrides:
        key = get_override_key(override)
        group = key.partition(".")[0]
        reason = reasons.get(key)
        if not reason:
            reason = reasons.get(f"{group}.*")
        if reason and override not in DISABLING_OVERRIDES:
            yield Finding("no_effect", Severity.WARNING, f"{override} has no effect: {reason}.")

        is_variant_choice = key in VARIANT_GROUPS and override not in AUXILIARY_SOURCE_OVERRIDES
        if plan.config.variant and is_variant_choice:
            message = (
                f"{override} replaces that choice in every variant, so their names may mislead."
            )
            yield Finding("variant_overruled", Severity.WARNING, message)


def _collect_reasons(plan: ExperimentPlan) -> dict[str, str]:
    """Return the reason for each key that `plan` does not use. If a key has multiple reasons, the last is kept."""
    unused_keys = [
        *_find_unused_data_keys(plan),
        *_find_unused_ensemble_keys(plan),
        *_find_unused_student_keys(plan),
    ]
    if "wandb" not in plan.config.logger.names:
        unused_keys.append((["logger.tags"], "it needs logger=wandb"))
    reasons: dict[str, str] = {}
    for keys, reason in unused_keys:
        reasons.update(dict.fromkeys(keys, reason))
    return reasons


def _find_unused_data_keys(plan: ExperimentPlan) -> Iterator[UnusedKeys]:
    data_config = plan.config.data
    loader_keys = vars(select_loader_config(data_config))
    for key in vars(data_config):
        if key not in loader_keys:
            yield [f"data.{key}"], f"data={data_config.name} does not read it"

    if not plan.splits[0].folds:
        yield (
            ["data.folds", "evaluation.fold_members", "evaluation.fold_steps"],
            "it needs data.validation_size=null",
        )
    if not plan.data.dataset.is_user_data and not plan.config.decision.max_error:
        yield ["decision.confidence", "decision.tolerance"], "it needs decision.max_error"
    yield plan.data.task.ignored_keys, "it is for classes"


def _find_unused_ensemble_keys(plan: ExperimentPlan) -> Iterator[UnusedKeys]:
    ensemble_values = vars(plan.config.ensemble)
    teachers = plan.ensemble.teachers
    if not teachers:
        training_keys = [
            f"ensemble.{key}" for key in ensemble_values if key not in ("outputs", "kind", "seed")
        ]
        yield ["teacher.*", *training_keys], "the ensemble is your own"
        return

    teacher_values = [vars(teacher.config) for teacher in teachers]
    for key, value in ensemble_values.items():
        if key in ("size", "backbones"):
            continue
        is_used = any(key in values and values[key] == value for values in teacher_values)
        if not is_used:
            yield [f"ensemble.{key}"], teachers[0].unused_config_reason

    yield ["ensemble.kind"], "it needs ensemble.outputs"
    if "default_backbones" not in plan.config.teacher:
        yield ["ensemble.backbones"], "it needs net=pretrained"
    for teacher in teachers:
        if teacher.spec:
            yield from _find_unused_training_keys(teacher.spec, plan.data)
            break


def _find_unused_training_keys(spec: TrainingSpec, data: PreparedData) -> Iterator[UnusedKeys]:
    """Yield the unused keys among those that the `ensemble` and `model` sections have in common."""
    section = spec.config_section
    training = spec.training
    batch_plan = data.plan_batches(training, spec.method)
    step_count = batch_plan.total_steps
    steps_key = f"{section}.steps"

    if step_count >= training.steps + batch_plan.steps_per_epoch:
        yield (
            [steps_key],
            f"{section}.min_epochs={training.min_epochs} takes {step_count:,} steps; lower that too",
        )
    if training.epochs:
        yield (
            [steps_key, f"{section}.min_epochs", f"{section}.max_epochs"],
            f"it needs {section}.epochs=null",
        )
    elif step_count < training.steps:
        yield (
            [steps_key],
            f"{section}.max_epochs={training.max_epochs} allows {step_count:,} steps; raise that too",
        )

    if not hasattr(spec.architecture.meta_model, "compute_penalty"):
        yield [f"{section}.sparsity"], "it needs net=tabular"
    if not training.adversarial:
        yield [f"{section}.epsilon"], f"it needs {section}.adversarial=true"


def _find_unused_student_keys(plan: ExperimentPlan) -> Iterator[UnusedKeys]:
    if plan.students is None:
        model_keys = [f"model.{key}" for key in vars(plan.config.model)]
        yield [*STUDENT_KEYS, *model_keys], f"model={plan.config.model.name} trains no student"
        return
    spec = plan.students.spec
    yield from _find_unused_training_keys(spec, plan.data)
    yield from _find_unused_transfer_set_keys(plan, spec)
    yield from _find_unused_temperature_keys(plan, spec)
    yield from _find_unused_method_keys(plan, spec)


def _find_unused_transfer_set_keys(
    plan: ExperimentPlan, spec: TrainingSpec
) -> Iterator[UnusedKeys]:
    model = f"model={plan.config.model.name}"
    auxiliary_source = plan.config.auxiliary.source
    if not plan.data.teacher_view_count:
        yield ["augmentation.views"], "the ensemble labels no views"
    if spec.teacher_sample is not None:
        yield ["augmentation.views"], "with teacher.sample_size, every step has new views"
    if not spec.method.uses_teacher:
        teacher_keys = ["augmentation.views", "augmentation.targets", "teacher.sample_size"]
        yield teacher_keys, f"{model} has no teacher"

    if not spec.method.uses_auxiliary:
        yield ["auxiliary.*"], f"{model} learns from labelled rows only"
    elif auxiliary_source == "none":
        yield ["auxiliary.size"], "auxiliary=none has no rows"
    if auxiliary_source != "file":
        yield ["auxiliary.path"], "it needs auxiliary=file"
    if not plan.data.input_kind.uses_near_share or plan.data.auxiliary_name != "synthetic":
        yield ["auxiliary.near_share"], "it is for synthetic rows"


def _find_unused_temperature_keys(plan: ExperimentPlan, spec: TrainingSpec) -> Iterator[UnusedKeys]:
    temperature = plan.config.temperature
    if not spec.method.uses_temperature:
        yield ["temperature.*"], f"model={plan.config.model.name} uses no temperature"
    elif temperature.schedule == "constant":
        yield ANNEALING_KEYS, "it needs temperature=annealed"
    elif temperature.initial == 1:
        yield ["temperature.schedule"], "it anneals from temperature.initial=1"


def _find_unused_method_keys(plan: ExperimentPlan, spec: TrainingSpec) -> Iterator[UnusedKeys]:
    model = f"model={plan.config.model.name}"
    method = spec.method
    method_arguments = get_method_spec(method)
    for name in SHARED_METHOD_SETTINGS:
        if name not in method_arguments:
            yield [f"model.{name}"], f"{model} lacks it"
    if "soft_temperature" not in method_arguments:
        yield ["model.options.soft_temperature"], "it is for classes"
    if method.family != "individual":
        yield ["model.adversarial", "model.epsilon"], "it is for models that learn from labels"
    if not method.samples_dropout:
        yield ["model.passes"], "it needs model=mc_dropout"

    if not method.uses_teacher:
        yield ["control", "model.label_weight"], f"{model} learns from the labels itself"
    elif not plan.config.control:
        yield (
            ["model.holdout", "model.label_smoothing", "model.bootstrap"],
            f"{model} learns from the ensemble",
        )
    if not plan.ensemble.find_warm_start_teachers(spec.architecture):
        yield ["model.warm_start"], "the student's network is not the members'"
