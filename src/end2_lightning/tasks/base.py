"""`Task`, the operations on labels and predictions that training and scoring need for each type of target.

Other consumers define their own task-specific interfaces: `LabelReader`, `BoostingObjective`, `MemberOutputConverter`,
`ConformalScorer` and `OutputCodec`.

Shapes use N for rows, M for ensemble members and L for labels or targets. K is the size of one member's outputs: one
logit per class, or a mean and a variance.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor

from end2_lightning import registry
from end2_lightning.config import ExperimentConfig, ModelConfig
from end2_lightning.losses.method import Method, build_method
from end2_lightning.losses.prediction import Prediction
from end2_lightning.utils.errors import UserError, create_invalid_choice_error


def get_task_class(name: str) -> type[Task]:
    """Return the task class for `name`, a value of `data.task`."""
    return registry.import_target(f"task/{name}", "data")


@dataclass(frozen=True)
class Task(ABC):
    """Standardizes and encodes labels, combines the outputs of ensemble members, and scores predictions.

    Networks work in standardized units, (target − shift) / scale. `restore_units` converts a prediction back.

    Attributes:
        classes: The names of the classes, or of the L labels or targets. It is empty for a single regression target.
        shift: The training mean of a regression target.
        scale: The training standard deviation of a regression target.
        offset: `Prediction.offset` for a non-negative regression target, and otherwise 0.
        miss_costs: The cost of missing each class or label, or an empty list if `decision.miss_cost` is not set.
        positive_class: The index of the class to detect, in binary classification.
        target_scalings: [shift, scale, offset] for each of L regression targets.
    """

    classes: list[Any] = field(default_factory=list)
    shift: float = 0.0
    scale: float = 1.0
    offset: float = 0.0
    miss_costs: list[float] = field(default_factory=list)
    positive_class: int = 1
    target_scalings: list[list[float]] = field(default_factory=list)

    #: The value of `data.task`.
    name: ClassVar[str]
    #: The valid values of `ensemble.loss`. The first is the default.
    member_losses: ClassVar[tuple[str, ...]]
    #: The config keys that have no effect on this task.
    ignored_keys: ClassVar[tuple[str, ...]] = ()
    #: The hint in the error for an invalid `classes` argument.
    classes_hint: ClassVar[str]
    #: A factor on a network's regularization term, which compensates for the magnitude of this task's loss.
    penalty_scale: ClassVar[float] = 1.0

    def __str__(self) -> str:
        if self.classes:
            return f"{len(self.classes)} classes"
        return self.name

    @classmethod
    def check_config(cls, config: ExperimentConfig) -> None:
        """Raise `UserError` if `config` is invalid for this task. It runs before any data is read."""
        loss = config.ensemble.loss
        if loss is not None and loss not in cls.member_losses:
            raise create_invalid_choice_error("ensemble.loss", loss, cls.member_losses)

    @classmethod
    def build_method(cls, config: ModelConfig) -> Method:
        """Build this task's variant of the method that the `model` config names."""
        return build_method(config, cls.name)

    @classmethod
    @abstractmethod
    def accepts_classes(cls, classes: Sequence[Any]) -> bool:
        """Return whether `classes` is a valid list of names for this task."""

    @property
    @abstractmethod
    def output_size(self) -> int:
        """K, the size of one member's outputs."""

    # Labels.

    @abstractmethod
    def validate_labels(self, labels: Tensor) -> Tensor:
        """Validate the float64 `labels` [B] from a user's Dataset, and return them as class indices or targets."""

    def fit(self, read_labels: Callable[[], Tensor]) -> Self:
        """Return a copy with the scaling of the training labels. Only a regression task calls `read_labels`."""
        return self

    def with_miss_costs(self, miss_cost: Mapping[str, float], labels: Tensor) -> Self:
        """Return a copy with `miss_costs` and `positive_class`, from `decision.miss_cost` and the training `labels`."""
        return self

    def standardize_labels(self, labels: Tensor) -> Tensor:
        """Convert `labels` [...] from their original units to standardized units."""
        return labels

    @abstractmethod
    def encode_labels(self, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        """Encode `labels` [N], with label `smoothing`, for `Method.targets` of a method that has no teacher."""

    # Ensemble members.

    @abstractmethod
    def build_member_method(self, loss: str | None) -> Method:
        """Build the method that trains each member. `loss` is one of `member_losses`, or None for the default."""

    @abstractmethod
    def convert_member_outputs(
        self, method: Method, outputs: Tensor, variance_scale: Tensor | float
    ) -> Tensor:
        """Convert a member network's raw outputs to the form that the cache stores and `predict_ensemble` takes.

        Args:
            method: The method that trained the member.
            outputs: The network's outputs [..., O].
            variance_scale: The member's result from `fit_variance_scale`. Classification ignores it.

        Returns:
            Logits, or standardized means and variances, [..., K].
        """

    def fit_variance_scale(self, prediction: Prediction, labels: Tensor) -> Tensor:
        """Return the factor [R] that calibrates each member's variance, from its held-out rows.

        Args:
            prediction: The predictions of R members for H held-out rows each.
            labels: The standardized labels [R, H].
        """
        return prediction.total.new_ones(len(labels))

    @abstractmethod
    def predict_single(self, outputs: Tensor) -> Prediction:
        """Return the prediction of one member from its `outputs` [N, K]."""

    @abstractmethod
    def predict_ensemble(self, outputs: Tensor) -> Prediction:
        """Return the prediction of the ensemble from its members' `outputs` [N, M, K]."""

    def restore_units(self, prediction: Prediction) -> Prediction:
        """Convert `prediction` from standardized units to the original units of the labels."""
        return prediction

    def standardize_outputs(self, outputs: Tensor) -> Tensor:
        """Convert the `outputs` [..., K] of a user's members from the original units to standardized units."""
        return outputs

    # Scoring and calibration.

    @abstractmethod
    def compute_nll(self, prediction: Prediction, labels: Tensor) -> Tensor:
        """Return the negative log likelihood [...] of `labels` [...] under `prediction`."""

    @abstractmethod
    def compute_sample_errors(self, prediction: Prediction, labels: Tensor) -> Tensor:
        """Return the error [...] of `prediction` for each of `labels`: the 0-1 loss, or the squared error."""

    def compute_primary_metric(self, mean_error: Tensor) -> Tensor:
        """Convert `mean_error`, the mean of `compute_sample_errors`, to the error rate or the RMSE."""
        return mean_error

    @abstractmethod
    def compute_fidelity(self, student: Prediction, teacher: Prediction) -> dict[str, Tensor]:
        """Return `mean_kl` = KL(`teacher` ‖ `student`) [N] and, for a task with classes, `agreement` [N]."""

    @abstractmethod
    def apply_temperature(self, prediction: Prediction, temperature: Tensor | float) -> Prediction:
        """Rescale the uncertainty of `prediction`. A `temperature` above 1 increases it, and one below 1 reduces it."""

    def split_by_output(self, prediction: Prediction, labels: Tensor) -> list[SingleOutput]:
        """Split `prediction` and `labels` [N, L] by label or target. A single-output task returns an empty list."""
        return []

    @abstractmethod
    def get_point_prediction(self, prediction: Prediction) -> Tensor:
        """Return the output column `prediction`: class indices or means [N], or [N, L] for a multi-output task."""


class SingleOutput(NamedTuple):
    """One label or target of a multi-output task, restricted to the rows in which it is known.

    Attributes:
        name: The name of the label or the target.
        task: Its single-output task.
        row_mask: Whether it is known in each row, [N].
        prediction: The prediction for the rows of `row_mask`.
        labels: The labels of those rows.
    """

    name: str
    task: Task
    row_mask: Tensor
    prediction: Prediction
    labels: Tensor


def check_labels(is_valid: Tensor, labels: Tensor, expected: str) -> None:
    """Raise `UserError` for the first invalid label.

    Labels on a GPU are not checked, because that would synchronize it. There, an invalid class index fails in a kernel.

    Args:
        is_valid: Whether each label is valid, [B].
        labels: The labels [B].
        expected: A description of the valid labels, for the message.
    """
    if not labels.is_cpu or is_valid.all():
        return
    invalid_label = labels[~is_valid][0].item()
    raise UserError(
        f"The data has the label {invalid_label:g}; expected pairs (x, y) with {expected}.",
        code="invalid_label",
    )
