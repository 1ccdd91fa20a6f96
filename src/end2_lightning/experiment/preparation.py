"""Prepare each split and fold of the data, and create its untrained ensemble."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from end2_lightning import registry
from end2_lightning.config import ExperimentConfig
from end2_lightning.data import preparation as data_preparation
from end2_lightning.data.dataset import Dataset
from end2_lightning.data.numpy_files import read_arrays
from end2_lightning.data.preparation import PreparedData
from end2_lightning.experiment.cross_validation import Split
from end2_lightning.experiment.top_k import resolve_top_k
from end2_lightning.experiment.validation import check_training_row_count
from end2_lightning.integrations.precomputed_ensemble import PrecomputedEnsemble, PrecomputedOutputs
from end2_lightning.losses.method import Method
from end2_lightning.teachers.base import Teacher, TeacherSetup
from end2_lightning.teachers.ensemble import Ensemble
from end2_lightning.training.callback_specs import CallbackSpecs
from end2_lightning.training.spec import TrainingResources
from end2_lightning.utils import diagnostics
from end2_lightning.utils.errors import UserError

MIN_FOLD_MEMBER_COUNT = 2

EnsembleConstructor = Callable[[TeacherSetup], Ensemble]


@dataclass(frozen=True)
class EnsembleFactory:
    """Creates the untrained ensemble of each split.

    Attributes:
        constructor: The result of `resolve_ensemble_constructor`.
        config: Supplies the sections `ensemble`, `teacher` and `net`.
        resources: Where the members are trained and cached.
        max_ensemble_size: In a sweep, the largest `ensemble.size` of any job. Otherwise 0.
        top_k: The result of `resolve_top_k`.
    """

    constructor: EnsembleConstructor
    config: ExperimentConfig
    resources: TrainingResources
    max_ensemble_size: int
    top_k: int | None = None

    def create_ensemble(self, data: PreparedData, member_fraction: float = 1.0) -> Ensemble:
        """Return an ensemble for `data` with `member_fraction` of `ensemble.size` members."""
        config = self.config
        size = _scale_member_count(config.ensemble.size, member_fraction)
        max_size = _scale_member_count(self.max_ensemble_size, member_fraction)
        ensemble_config = replace(config.ensemble, size=size)
        setup = TeacherSetup(
            ensemble_config,
            config.get_teacher_spec(),
            config.net,
            data,
            self.resources,
            max_size,
            self.top_k,
        )
        return self.constructor(setup)


def _scale_member_count(member_count: int, fraction: float) -> int:
    scaled_count = max(MIN_FOLD_MEMBER_COUNT, round(fraction * member_count))
    return min(member_count, scaled_count)


def prepare_data(
    config: ExperimentConfig,
    datasets: Sequence[Dataset],
    method: Method | None,
    ensemble_factory: EnsembleFactory,
    precomputed_outputs: PrecomputedOutputs | None,
) -> list[Split]:
    """Return a `Split` for each of `datasets`, with its auxiliary rows and its cross-validation folds.

    Args:
        config: The configuration.
        datasets: One for each train/test split.
        method: The student's loss, which decides whether auxiliary rows and every member's logits are needed.
        ensemble_factory: Creates the ensemble of each split and fold.
        precomputed_outputs: If given, the teacher has no outputs for other rows or augmented views.
    """
    uses_auxiliary = method is not None and method.uses_auxiliary
    has_auxiliary = True
    if precomputed_outputs is not None:
        array_names = [name.lower() for name in precomputed_outputs.arrays]
        has_auxiliary = "auxiliary" in array_names and config.auxiliary.source != "none"
        config = replace(config, augmentation=replace(config.augmentation, targets="clean"))

    splits = []
    for dataset in datasets:
        check_training_row_count(dataset)
        data = data_preparation.prepare_split(config, dataset, uses_auxiliary, has_auxiliary)
        top_k = resolve_top_k(config, method, data.task, precomputed_outputs is not None)
        split_factory = replace(ensemble_factory, top_k=top_k)
        ensemble = split_factory.create_ensemble(data)
        folds = _prepare_folds(config, data, dataset.folds, split_factory)
        splits.append(Split(data, ensemble, folds))
    return splits


def _prepare_folds(
    config: ExperimentConfig,
    data: PreparedData,
    fold_datasets: Sequence[Dataset],
    ensemble_factory: EnsembleFactory,
) -> list[Split]:
    folds = []
    with diagnostics.suppress_findings():  # the full split has reported the same findings
        for index, dataset in enumerate(fold_datasets):
            fold_slice = slice(index, None, len(fold_datasets))
            fold_data = data_preparation.prepare_fold(config, data, dataset, fold_slice)
            ensemble = ensemble_factory.create_ensemble(fold_data, config.evaluation.fold_members)
            folds.append(Split(fold_data, ensemble))
    return folds


def prepare_random_split(
    config: ExperimentConfig, split: Split, ensemble_factory: EnsembleFactory
) -> Split | None:
    """Return a random split of the rows of `split`, whose error shows the effect of ignoring groups and time.

    `ensemble_factory` creates its ensemble, which is the single-model baseline of `config.teacher`. Return None if the
    rows are independent, or there is no such baseline.
    """
    dataset = split.data.dataset.random_split
    if dataset is None or split.ensemble.baseline_index is None:
        return None
    with diagnostics.suppress_findings():
        data = data_preparation.prepare_split(
            config, dataset, uses_auxiliary=False, has_auxiliary=False
        )
        ensemble = ensemble_factory.create_ensemble(data, member_fraction=0)
        return Split(data, ensemble.build_baseline_ensemble())


def resolve_ensemble_constructor(
    config: ExperimentConfig, precomputed_outputs: PrecomputedOutputs | None
) -> EnsembleConstructor:
    """Return the function that builds an ensemble from `precomputed_outputs`, or else from `teacher._target_`.

    That target is a `Teacher` subclass, or a built-in function that combines several teachers.
    """
    if precomputed_outputs is not None:
        return lambda setup: PrecomputedEnsemble(setup, precomputed_outputs)

    target = str(config.teacher.get(registry.TARGET))
    options = registry.get_arguments(config.get_teacher_spec())
    constructor = registry.import_target(target, "teacher")
    is_teacher_class = isinstance(constructor, type) and issubclass(constructor, Teacher)
    if not is_teacher_class and not registry.get_registered_name(target).startswith("teacher/"):
        raise UserError(
            f"teacher._target_ names {constructor.__name__}; expected a subclass of end2_lightning.Teacher.",
            code="invalid_plugin",
        )
    registry.check_arguments(constructor, options, "teacher", supplied=1)
    if not is_teacher_class:
        return partial(constructor, **options)

    def create_ensemble(setup: TeacherSetup) -> Ensemble:
        return Ensemble(setup, [constructor(setup, **options)])

    return create_ensemble


def read_precomputed_outputs(config: ExperimentConfig) -> PrecomputedOutputs | None:
    """Read the file that `ensemble.outputs` names, if it is set."""
    path = config.ensemble.outputs
    if not path:
        return None
    return PrecomputedOutputs(read_arrays(Path(path)), path, config.ensemble.kind)


def reserve_validation_rows(config: ExperimentConfig) -> ExperimentConfig:
    """Return `config` with validation rows in place of folds, if the teacher or a callback cannot work with folds.

    Members that are already trained have seen every fold. A callback that monitors a validation metric needs rows that
    the saved model does not train on. No other callback changes the split.
    """
    reserved_config = replace(config, data=config.data.with_validation_split())
    teacher_target = str(config.teacher.get(registry.TARGET))
    teacher = registry.import_target(teacher_target, "teacher")
    if config.ensemble.outputs or getattr(teacher, "is_pretrained", False):
        return reserved_config
    monitors = CallbackSpecs.from_config(config.callbacks).find_validation_monitors()
    if not monitors:
        return config
    if reserved_config.data is not config.data and not config.data.validation:
        diagnostics.emit_note(
            "validation_for_callback",
            f"callbacks.{monitors[0]} monitors validation rows, so the run has "
            f"data.validation_size={reserved_config.data.validation_size} in place of folds.",
            "Set data.validation_size to choose their number.",
        )
    return reserved_config
