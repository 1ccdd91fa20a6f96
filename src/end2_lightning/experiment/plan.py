"""The validated components of an experiment, before any training."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from end2_lightning.cache.store import Cache
from end2_lightning.config import ExperimentConfig
from end2_lightning.data.preparation import PreparedData
from end2_lightning.experiment.cross_validation import Split
from end2_lightning.experiment.students import StudentPlan
from end2_lightning.losses.method import Method
from end2_lightning.tasks.base import get_task_class
from end2_lightning.teachers.ensemble import Ensemble
from end2_lightning.training.callback_specs import CallbackSpecs
from end2_lightning.training.hardware import Hardware
from end2_lightning.training.spec import TrainingResources
from end2_lightning.training.trainer_options import check_callback_options
from end2_lightning.utils.diagnostics import Finding

# These config keys affect where results are written, but not the results themselves.
BOOKKEEPING_KEYS = ("paths", "logger", "report", "refresh", "study", "threads", "gate", "objective")


@dataclass(frozen=True)
class ExperimentPlan:
    """The data, the untrained ensembles and the students' specifications of one experiment.

    Attributes:
        config: The configuration, with the values that the ensemble determined, such as a precomputed one's size.
        resources: The devices, the cache and the callbacks.
        splits: The train/test splits of the data. Only a benchmark has several. The first one's model is saved.
        random_split: If rows are held out by group or time, a random split with one member, for comparison.
        students: None for `model=ensemble`.
        controls: The student's network, trained on the labels. None without `control=true`.
        findings: The notes and warnings from loading the data.
    """

    config: ExperimentConfig
    resources: TrainingResources
    splits: list[Split]
    random_split: Split | None
    students: StudentPlan | None
    controls: StudentPlan | None
    findings: list[Finding]

    @property
    def data(self) -> PreparedData:
        """The data of the first split."""
        return self.splits[0].data

    @property
    def ensemble(self) -> Ensemble:
        """The ensemble of the first split."""
        return self.splits[0].ensemble

    @property
    def ensembles(self) -> list[Ensemble]:
        """All ensembles to train: those of the splits, of their folds, and of the random split."""
        splits: list[Split] = []
        for split in self.splits:
            splits += split.self_and_folds
        if self.random_split is not None:
            splits.append(self.random_split)
        return [split.ensemble for split in splits]

    @property
    def trained_counts(self) -> Counter[str]:
        """The number of models, by role, that this run has trained and not loaded from the cache."""
        return self.resources.trained_counts

    def get_scientific_config(self) -> dict[str, Any]:
        """Return the config as nested dicts, without `BOOKKEEPING_KEYS`."""
        return {
            key: value for key, value in asdict(self.config).items() if key not in BOOKKEEPING_KEYS
        }


def create_training_resources(config: ExperimentConfig, cache: Cache) -> TrainingResources:
    """Resolve and validate `config.trainer` and `config.callbacks`, and return them with `cache`."""
    hardware = Hardware.from_config(config.trainer)
    callbacks = CallbackSpecs.from_config(config.callbacks)
    check_callback_options(config.trainer, bool(callbacks.specs), callbacks.has_early_stopping)
    hardware.check_kernels()
    return TrainingResources(hardware, cache, callbacks)


def resolve_student_method(config: ExperimentConfig) -> Method | None:
    """Return the loss that `config.model` names, or None for `model=ensemble`, which has no student."""
    if not config.model._target_:
        return None
    return get_task_class(config.data.task).build_method(config.model)
