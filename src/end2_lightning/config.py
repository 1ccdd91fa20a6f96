"""The typed schema of an experiment's config. docs/reference.md explains each key, and conf/ holds the tuned values.

`ExperimentConfig`, at the end of this file, is the root. Each data loader and each teacher has its own config class,
and receives only those keys. `DataConfig` and `EnsembleConfig` merge them into the sections `data` and `ensemble`.

Field names are config keys and are hashed into cache keys, so they must not be renamed. A field that is typed `Any`
accepts several types, which OmegaConf cannot express.
"""

import math
import os
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from end2_lightning import registry

# Annealing is quantized to this many stages, because each new temperature needs a pass over the teacher's outputs.
TEMPERATURE_STAGE_COUNT = 100
DEFAULT_VALIDATION_FRACTION = 0.1
#: The task that replaces `data.task` if `data.target` lists several columns.
MULTI_TARGET_TASKS = {"regression": "multi_regression"}
#: The keys under `teacher` that set how a student reads any teacher. They do not affect the members.
TEACHER_USAGE_KEYS = ("sample_size", "top_k")
#: The maximum length of a W&B tag.
MAX_TAG_LENGTH = 64


# These four wrap `dataclasses.field` with a constraint, which `hydra_app.validation` enforces.


def choice(default: str | None, *alternatives: str) -> Any:
    """Declare a field whose value is `default` or one of `alternatives`."""
    choices = list(alternatives)
    if default is not None:
        choices.insert(0, default)
    return field(default=default, metadata={"choices": choices})


def between(minimum: float, maximum: float, *, default: float | None) -> Any:
    """Declare a field whose value is from `minimum` to `maximum`, inclusive."""
    return field(default=default, metadata={"range": (minimum, maximum)})


def at_least(minimum: float, *, default: float | None) -> Any:
    """Declare a field whose value is `minimum` or more."""
    return between(minimum, math.inf, default=default)


def positive(*, default: float | None) -> Any:
    """Declare a field whose value is above 0."""
    return field(default=default, metadata={"positive": True})


def narrow_config[Config](config: object, config_class: type[Config]) -> Config:
    """Return an instance of the dataclass `config_class`, with its field values copied from `config`."""
    config_fields = fields(config_class)  # type: ignore[arg-type]
    values = {
        config_field.name: getattr(config, config_field.name) for config_field in config_fields
    }
    return config_class(**values)


@dataclass(frozen=True)
class BaseDataConfig:
    """The keys under `data` that every loader reads."""

    #: The dataset's name in the results.
    name: str = ""
    #: The loader: a registered name or an import path.
    _target_: str = ""
    #: The type of the target.
    task: str = choice("classification", "regression", "multilabel", "multi_regression")
    #: The seed of the splits and of all generated data.
    seed: int = at_least(0, default=0)
    #: The number of training rows. None uses all of them.
    train_size: int | None = at_least(2, default=None)
    #: The validation rows, as a count or a fraction. With None, a user's data is cross-validated.
    validation_size: int | float | None = at_least(0, default=2000)
    #: The test rows, as a count or a fraction. None uses the loader's default.
    test_size: int | float | None = positive(default=None)
    #: The scaling of each feature or channel. "range" maps it to [-1, 1].
    scaling: str = choice("standardise", "range", "none", "quantile")
    #: A student with a higher test error counts as diverged.
    error_limit: float | None = between(0, 1, default=None)
    #: The fraction of training labels that are replaced at random.
    label_noise: float = between(0, 1, default=0.0)


@dataclass(frozen=True)
class BenchmarkImageDataConfig(BaseDataConfig):
    """The keys of a public image dataset, such as CIFAR-10."""

    #: The name of the dataset to read.
    source: str | None = None
    #: The indices of the classes to keep. The other classes become the OOD set.
    classes: list[int] | None = None
    #: The name of the dataset that provides the auxiliary inputs.
    auxiliary_set: str | None = None
    #: The names of the OOD datasets. `a|b` selects the first that is available.
    ood_sets: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class UciDataConfig(BaseDataConfig):
    """The keys of a UCI regression benchmark."""

    #: The number of standard train/test splits to use. None uses all of them.
    splits: int | None = at_least(1, default=None)
    #: The decimal separator. None infers it.
    decimal: str | None = choice(None, "point", "comma")
    #: Whether the file has a header row.
    header: bool = True


@dataclass(frozen=True)
class UserDataConfig(BaseDataConfig):
    """The keys that all loaders of a user's files share."""

    #: The training file or directory.
    path: str | None = None
    #: A separate test file or directory.
    test: str | None = None
    #: A separate validation file or directory.
    validation: str | None = None
    #: A file of out-of-distribution inputs, or a list of such files.
    ood: Any = None
    #: "auto" infers constraints on the split, such as groups and time order. "random" infers none.
    split: str = choice("auto", "random")
    #: The column of group IDs. No group is divided between training and held-out rows.
    group: str | None = None
    #: The column of timestamps. Held-out rows are later than their training rows.
    time: str | None = None
    #: The column of sample weights.
    weight: str | None = None
    #: The number of cross-validation folds, if neither `validation` nor `validation_size` is set.
    folds: int = between(2, 100, default=5)
    #: Whether to keep extreme outliers of a regression target.
    keep_wild_targets: bool = False
    #: Whether to treat targets that look like lists of labels as plain classes.
    plain_classes: bool = False
    #: For multilabel data, the separator of the labels in a cell, or a list of separators.
    label_separator: Any = None
    #: For multilabel data, the meaning of an empty cell. None infers it.
    blank_label: str | None = choice(None, "absent", "unknown")

    def with_validation_split(self) -> Self:
        """Return a copy that has a `validation_size`, for an experiment that cannot be cross-validated."""
        if self.validation_size is not None:
            return self
        return replace(self, validation_size=DEFAULT_VALIDATION_FRACTION)


@dataclass(frozen=True)
class ArrayDataConfig(UserDataConfig):
    """The keys of a file of arrays."""

    #: The position of an image's channel axis. None infers it.
    channels: str | None = choice(None, "first", "last")


@dataclass(frozen=True)
class ImageDataConfig(UserDataConfig):
    """The keys of a directory of image files."""

    #: The height and the width, in pixels, to which images are resized.
    image_size: int = between(4, 512, default=32)
    #: Whether every pass decodes the files again, instead of holding the pixels in memory. None decides by their size.
    stream: bool | None = None
    #: The number of processes that decode streamed images. None starts one for each of `threads`, up to 8.
    num_workers: int | None = at_least(0, default=None)


@dataclass(frozen=True)
class DelimitedDataConfig(UserDataConfig):
    """The keys of a file with named columns, one of which holds the labels."""

    #: The target column, or a list of them.
    target: Any = None
    #: The column of free text, or a list of them.
    text: Any = None
    #: The columns to read as categories, even if their values are numbers.
    categorical: Any = field(default_factory=list)
    #: Whether categories that differ only in letter case or whitespace are distinct.
    exact_categories: bool = False
    #: Additional cell values that mean a missing value.
    missing: Any = field(default_factory=list)
    #: The decimal separator. None infers it.
    decimal: str | None = choice(None, "point", "comma")
    #: Whether the file has a header row.
    header: bool = True
    #: The sheet of a spreadsheet to read.
    sheet: str | None = None
    #: The character encoding of a text file. None detects it.
    encoding: str | None = None


@dataclass(frozen=True)
class TextDataConfig(DelimitedDataConfig):
    """The keys of a file of labeled texts."""


@dataclass(frozen=True)
class TableDataConfig(DelimitedDataConfig):
    """The keys of a table."""

    #: The columns to exclude from the inputs.
    drop: Any = field(default_factory=list)
    #: The columns to read as numbers.
    numeric: Any = field(default_factory=list)
    #: Whether to keep categories with fewer than ten rows, whose names the saved model then reveals.
    keep_rare_categories: bool = False
    #: The pretrained encoder for free-text columns.
    text_encoder: str | None = "auto"
    #: Whether the day precedes the month in an ambiguous date. None infers it.
    day_first: bool | None = None
    #: The time zone of the timestamps that do not state one.
    timezone: str | None = None

    def drop_weight_column(self) -> Self:
        """Return a copy whose `drop` includes the `weight` column, so that the weights are not an input."""
        if not self.weight:
            return self
        return replace(self, drop=[*self.drop, self.weight])


@dataclass(frozen=True)
class DataModuleConfig(BaseDataConfig):
    """The keys of a user's LightningDataModule."""

    #: Its import path, or a `_target_` with its arguments.
    module: Any = None
    #: The keys of the input and the label in a batch, or the import path of a function that returns them.
    unpack: Any = None


@dataclass(frozen=True)
class DataConfig(
    TableDataConfig,
    TextDataConfig,
    ImageDataConfig,
    ArrayDataConfig,
    UciDataConfig,
    BenchmarkImageDataConfig,
    DataModuleConfig,
):
    """All keys under `data`. A custom loader receives this class."""

    @property
    def is_language(self) -> bool:
        """Whether the data is plain text for a causal language model, which has its own stages."""
        return self._target_ == "data/language"


@dataclass(frozen=True)
class TrainingConfig:
    """The optimization of one network. These keys are under `ensemble` for members, and under `model` for students."""

    #: The number of epochs. With None, `steps`, `min_epochs` and `max_epochs` determine it.
    epochs: int | None = at_least(1, default=20)
    #: The peak learning rate.
    lr: float = positive(default=0.003)
    #: The maximum number of rows in one model's batch, summed over all processes.
    batch_size: int = at_least(1, default=128)
    #: The name of a built-in optimizer, or a dict with a `_target_`.
    optimizer: Any = choice("adamw", "adam", "muon", "sgd", "soap")  # noqa: RUF009
    #: The name of a built-in learning-rate schedule, or a dict with a `_target_`.
    schedule: Any = choice("one_cycle", "linear", "constant", "triangle")  # noqa: RUF009
    #: The optimizer's weight decay.
    weight_decay: float = at_least(0, default=0.01)
    #: The weight of the network's regularization term, which `net=tabular` has.
    sparsity: float = at_least(0, default=0.0)
    #: The maximum gradient norm of each model. None disables clipping.
    clip: float | None = positive(default=5.0)
    #: The number of optimizer steps, if `epochs` is None.
    steps: int = at_least(1, default=3000)
    #: The minimum number of passes over the rows, if `epochs` is None.
    min_epochs: int = at_least(1, default=20)
    #: The maximum number of passes over the rows, if `epochs` is None.
    max_epochs: int | None = at_least(1, default=None)
    #: The fraction of training rows that each supervised model holds out to select its best epoch.
    holdout: float = between(0, 0.5, default=0.0)
    #: Whether supervised models also train on FGSM adversarial examples.
    adversarial: bool = False
    #: The FGSM step size, as a fraction of each input's range.
    epsilon: float = positive(default=0.01)
    #: The label smoothing of supervised models.
    label_smoothing: float = between(0, 0.5, default=0.0)
    #: Whether each supervised model trains on its own bootstrap sample.
    bootstrap: bool = False
    #: The fraction of images that are mixed with another. It needs labels as targets, or `teacher.sample_size`.
    mixup: float = between(0, 1, default=0.0)

    @property
    def custom_components(self) -> list[dict[str, Any]]:
        """The values of `optimizer` and `schedule` that are a dict with a `_target_` instead of a name."""
        components = (self.optimizer, self.schedule)
        return [component for component in components if not isinstance(component, str)]

    def scale_duration(self, fraction: float) -> Self:
        """Return a copy whose epoch and step counts are multiplied by `fraction`, and rounded up."""
        durations: dict[str, Any] = {}
        for name in ("epochs", "steps", "min_epochs", "max_epochs"):
            duration = getattr(self, name)
            if duration:
                durations[name] = math.ceil(fraction * duration)
        return replace(self, **durations)

    def fingerprint(self) -> dict[str, Any]:
        """Return the fields that affect training, for cache keys."""
        values = dict(vars(self))
        if self.epochs:
            del values["steps"]
            del values["min_epochs"]
        if not self.bootstrap:
            del values["bootstrap"]
        if not self.max_epochs:
            del values["max_epochs"]
        if not self.mixup:
            del values["mixup"]
        return values


@dataclass(frozen=True)
class MemberConfig:
    """The keys under `ensemble` that every teacher reads."""

    #: The number of members.
    size: int = at_least(1, default=5)
    #: The seed from which each member's seed is derived.
    seed: int = at_least(0, default=0)
    #: Whether each member trains on its own bootstrap sample.
    bootstrap: bool = False


@dataclass(frozen=True)
class HeadMemberConfig(MemberConfig):
    """The keys of members that are heads on a frozen pretrained backbone."""

    #: The members' loss. None selects the task's default.
    loss: str | None = choice(None, "nll", "brier", "beta_nll", "mse")


@dataclass(frozen=True)
class NetworkMemberConfig(HeadMemberConfig, TrainingConfig):
    """The keys of members that are trained as networks."""


@dataclass(frozen=True)
class EnsembleConfig(NetworkMemberConfig):
    """All keys under `ensemble`."""

    #: A file with the precomputed outputs of a user's ensemble, which replaces the teacher.
    outputs: str | None = None
    #: The type of the values in `outputs`.
    kind: str = choice("logits", "probabilities")
    #: The pretrained models on which members are built.
    backbones: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ModelConfig(TrainingConfig):
    """The keys under `model`: the student's loss and its optimization."""

    #: The method's name in the results.
    name: str = "ensemble"
    #: The `Method`: a registered name or an import path. With None, no student is trained.
    _target_: str | None = None
    #: Whether student r is initialized with the weights of member r.
    warm_start: bool = False
    #: The number of forward passes of MC dropout. None uses `ensemble.size`.
    passes: int | None = at_least(1, default=None)
    #: The weight of the labels' NLL in a student's loss.
    label_weight: float = at_least(0, default=0.0)
    #: The weight of knowledge uncertainty in the loss. A method receives it if its constructor has this parameter.
    knowledge_weight: float = at_least(0, default=4.0)
    #: The smoothing of the members' probabilities. A method receives it if its constructor has this parameter.
    smoothing: float = between(0, 0.5, default=1e-3)
    #: The other arguments of the method's constructor.
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class AugmentationConfig:
    """The keys under `augmentation`: random transforms of training images or texts."""

    #: Whether to flip images horizontally.
    flip: bool = False
    #: The maximum translation, in pixels.
    shift: int = at_least(0, default=0)
    #: The maximum rotation, in degrees.
    rotation: float = between(0, 180, default=0.0)
    #: The maximum zoom factor. 1 disables zooming.
    zoom: float = between(1, 8, default=1.0)
    #: The side, in pixels, of a square that is filled with the image's mean color. 0 disables it.
    cutout: int = at_least(0, default=0)
    #: The probability that a word of a text gets a typo.
    typos: float = between(0, 1, default=0.0)
    #: The number of augmented views of each image that a distilled student trains on.
    views: int = at_least(1, default=2)
    #: Whether the teacher's outputs are computed for each view, or for the clean image.
    targets: str = choice("view", "clean")

    def get_enabled_transforms(self) -> list[str]:
        """Return the names of the fields whose values change the images."""
        names = [name for name in ("flip", "shift", "rotation", "cutout") if getattr(self, name)]
        if self.zoom > 1:
            names.append("zoom")
        return names

    def fingerprint(self) -> dict[str, Any]:
        """Return the fields that affect training, for cache keys."""
        values = dict(vars(self))
        if not self.cutout:
            del values["cutout"]
        if not self.typos:
            del values["typos"]
        return values


@dataclass(frozen=True)
class TemperatureConfig:
    """The keys under `temperature`: the softmax temperature of distillation."""

    #: "annealed" holds `initial`, falls linearly to 1, and then holds 1.
    schedule: str = choice("constant", "annealed")
    #: The initial temperature, T₀.
    initial: float = positive(default=1.0)
    #: The value of `initial` that the group `temperature=annealed` uses.
    annealed_initial: float = positive(default=2.5)
    #: The fraction of training at which annealing starts.
    hold_until: float = between(0, 1, default=0.4)
    #: The fraction of training at which the temperature reaches 1.
    reach_one_at: float = between(0, 1, default=0.8)

    def get_temperature(self, step: int, total_steps: float) -> float:
        """Return the temperature at `step` of `total_steps`.

        >>> config = TemperatureConfig("annealed", initial=3.0)
        >>> [config.get_temperature(step, total_steps=100) for step in (0, 40, 60, 80)]
        [3.0, 3.0, 2.0, 1.0]
        """
        stage = step * TEMPERATURE_STAGE_COUNT // total_steps
        progress = stage / TEMPERATURE_STAGE_COUNT
        if self.schedule == "constant" or progress < self.hold_until:
            return self.initial
        if progress >= self.reach_one_at:
            return 1.0
        annealing_duration = self.reach_one_at - self.hold_until
        annealed_fraction = (progress - self.hold_until) / annealing_duration
        return self.initial + annealed_fraction * (1 - self.initial)


@dataclass(frozen=True)
class AuxiliaryConfig:
    """The keys under `auxiliary`: unlabeled inputs on which the student learns where the members disagree."""

    #: The origin of the inputs. "own" is the auxiliary set that the dataset provides.
    source: str = choice("own", "none", "synthetic", "file")
    #: The rows to use, as a count or a fraction. None uses all of them.
    size: int | float | None = at_least(0, default=None)
    #: The file or directory for `source=file`.
    path: str | None = None
    #: The fraction of auxiliary rows in a batch. With None, each row occurs once per epoch.
    batch_share: float | None = between(0.01, 0.99, default=None)
    #: The number of synthetic rows. The training set's size is used if that is larger. None scales it with that size.
    synthetic_rows: int | None = at_least(1, default=1)
    #: The fraction of synthetic rows that interpolate between nearest neighbors.
    near_share: float = between(0, 1, default=0.0)


@dataclass(frozen=True)
class CalibrationConfig:
    """The keys under `calibration`: post-processing that is fitted on held-out rows."""

    #: Whether to apply temperature scaling.
    temperature: bool = False
    #: The coverage of conformal prediction sets or intervals. None disables them.
    coverage: float | None = between(0.01, 0.9999, default=None)
    #: Whether `coverage` must hold for each class separately.
    by_class: bool = False
    #: The fraction of in-distribution rows that the OOD detector may flag.
    false_alarm_rate: float = between(0, 1, default=0.05)


@dataclass(frozen=True)
class DecisionConfig:
    """The keys under `decision`: selective prediction and misclassification costs."""

    #: The maximum error rate among the accepted predictions. None disables selective prediction.
    max_error: float | None = between(0.0001, 0.5, default=None)
    #: The confidence level at which `max_error` must hold.
    confidence: float = between(0.5, 0.9999, default=0.95)
    #: For regression, the largest absolute error that counts as correct, or a list with one value per target.
    tolerance: Any = positive(default=None)  # noqa: RUF009
    #: The cost of missing each class, by class name. `hydra_app.validation` converts it to a dict.
    miss_cost: Any = None


@dataclass(frozen=True)
class EvaluationConfig:
    """The keys under `evaluation`."""

    #: The number of bins of the expected calibration error.
    ece_bins: int = between(1, 10_000, default=15)
    #: The number of grid points per axis in the uncertainty maps of 1-D or 2-D data.
    map_points: int = between(2, 2000, default=200)
    #: Whether to also evaluate on corrupted images.
    shift: bool = False
    #: The maximum number of images for that evaluation.
    shift_rows: int = at_least(2, default=2000)
    #: Whether to compute the metrics that need labels.
    labels: bool = True
    #: The size of each fold's ensemble, as a fraction of `ensemble.size`. It has at least two members.
    fold_members: float = between(0, 1, default=1.0)
    #: The training steps of each fold's student, as a fraction of those of the final student.
    fold_steps: float = between(0.01, 1, default=1.0)


@dataclass(frozen=True)
class ReportConfig:
    """The keys under `report`, which affect only a sweep's report."""

    #: The price of a rented device in the cost table, in dollars per hour.
    hourly_price: float = at_least(0, default=2.48)
    #: The speed of that device relative to the one that ran the sweep.
    speed_ratio: float = positive(default=1.0)
    #: The metrics in the table for a paper.
    columns: Any = field(default_factory=list)
    #: The display name of each method or variant, in that table and in the figures.
    names: Any = None


@dataclass(frozen=True)
class LoggerConfig:
    """The keys under `logger`."""

    #: The destination of the training curves and the results, or a list of them. curves.csv is always written.
    name: Any = choice("csv", "wandb", "tensorboard")  # noqa: RUF009
    #: The W&B project.
    project: str = "end2-lightning"
    #: The W&B user or team.
    entity: str | None = None
    #: The W&B group of the runs.
    group: str | None = None
    #: The W&B tags of the runs, besides those of the study, the data and the method.
    tags: Any = field(default_factory=list)
    #: Whether W&B writes only local files.
    offline: bool = False
    #: Whether to log the saved model as a W&B artifact.
    log_model: bool = False

    @property
    def names(self) -> list[str]:
        """The value of `name` as a list."""
        return [self.name] if isinstance(self.name, str) else list(self.name)

    @classmethod
    def from_environment(cls) -> LoggerConfig:
        """Return the defaults, overridden by the environment variables `WANDB_PROJECT` and `WANDB_ENTITY`."""
        config = cls()
        project = os.environ.get("WANDB_PROJECT")
        if project:
            config = replace(config, project=project)
        entity = os.environ.get("WANDB_ENTITY")
        if entity:
            config = replace(config, entity=entity)
        return config


@dataclass(frozen=True)
class PathsConfig:
    """The keys under `paths`."""

    #: The directory of the benchmark datasets.
    data: str = "data"
    #: The directory of the cached members, teacher outputs and students.
    cache: str = "cache"


@dataclass(frozen=True)
class ExperimentConfig:
    """The complete config of one experiment, as Hydra composes it."""

    #: The student's loss and optimization.
    model: ModelConfig = field(default_factory=ModelConfig)
    #: The dataset and its splits.
    data: DataConfig = field(default_factory=DataConfig)
    #: The random transforms of training images.
    augmentation: AugmentationConfig = field(default_factory=AugmentationConfig)
    #: The number of members, and their optimization.
    ensemble: EnsembleConfig = field(default_factory=EnsembleConfig)
    #: The temperature of distillation.
    temperature: TemperatureConfig = field(default_factory=TemperatureConfig)
    #: The unlabeled inputs of distillation.
    auxiliary: AuxiliaryConfig = field(default_factory=AuxiliaryConfig)
    #: The `_target_` and the arguments of the members' network.
    net: dict[str, Any] = field(default_factory=dict)
    #: The differences of the student's network from `net`. See `get_student_network_spec`.
    student_net: dict[str, Any] = field(default_factory=dict)
    #: The `_target_` and the arguments of the `Teacher`.
    teacher: dict[str, Any] = field(default_factory=dict)
    #: The `_target_` and the arguments of each Lightning callback, by name.
    callbacks: dict[str, Any] = field(default_factory=dict)
    #: The arguments of Lightning's Trainer.
    trainer: dict[str, Any] = field(default_factory=dict)
    #: The options of the metrics and of cross-validation.
    evaluation: EvaluationConfig = field(default_factory=EvaluationConfig)
    #: Temperature scaling, conformal prediction and the OOD threshold.
    calibration: CalibrationConfig = field(default_factory=CalibrationConfig)
    #: Selective prediction and misclassification costs.
    decision: DecisionConfig = field(default_factory=DecisionConfig)
    #: The limit that each named metric must meet, or the run fails.
    gate: dict[str, float] = field(default_factory=dict)
    #: The options of a sweep's report.
    report: ReportConfig = field(default_factory=ReportConfig)
    #: Experiment tracking.
    logger: LoggerConfig = field(default_factory=LoggerConfig)
    #: The data and cache directories.
    paths: PathsConfig = field(default_factory=PathsConfig)
    #: The name of the set of tuned hyperparameters, such as "fast" or "paper".
    recipe: str = "fast"
    #: The origin of the recipe, for the report.
    recipe_source: str | None = None
    #: The name of the study, for the report.
    study: str | None = None
    #: The name of a combination of config groups in conf/variant/.
    variant: str | None = None
    #: The name of a file in conf/debug/. Any value makes the run use a temporary cache.
    debug: str | None = None
    #: The number of students to train, each with its own seed.
    repeats: int = at_least(1, default=1)
    #: The seed of the students. It affects neither the data nor the ensemble.
    seed: int = at_least(0, default=0)
    #: The maximum number of CPU threads. None uses torch's default.
    threads: int | None = at_least(1, default=None)
    #: Whether to also train the control: the student's network, trained on the labels without a teacher.
    control: bool = False
    #: The results column that a hyperparameter search optimizes.
    objective: str = "val_nll"
    #: The cached stages to compute again.
    refresh: str | None = choice(None, "student", "all")

    def get_teacher_spec(self) -> dict[str, Any]:
        """Return `teacher` without `TEACHER_USAGE_KEYS`: the `_target_` and the arguments of the `Teacher`."""
        return {key: value for key, value in self.teacher.items() if key not in TEACHER_USAGE_KEYS}

    def get_student_network_spec(self) -> dict[str, Any]:
        """Return `student_net` if it names another class than `net`, and otherwise `net` updated with it."""
        member_target = registry.get_registered_name(self.net[registry.TARGET])
        student_target = self.student_net.get(registry.TARGET, member_target)
        if registry.get_registered_name(student_target) != member_target:
            return self.student_net

        spec = dict(self.net)
        if member_target == "pretrained":
            # The members' backbones are frozen only to save time, so the student fine-tunes all layers by default.
            spec["tune"] = "all"
        spec.update(self.student_net)
        return spec
