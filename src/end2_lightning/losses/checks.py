"""`check_method` tests a `Method` against the contract that training relies on. Every built-in method passes it."""

from collections.abc import Callable

import torch
from torch import Tensor

from end2_lightning.losses.method import Method
from end2_lightning.losses.prediction import UNCERTAINTY_NAMES, Prediction
from end2_lightning.utils.errors import UserError

FAMILIES = ("individual", "end", "end2", "prior_network")
CLASS_COUNTS = (2, 3, 100)
ROW_COUNT = 6
MODEL_COUNT = 2
TEMPERATURE = 2.0
# The `progress` at which `Method.regulariser` is tested.
PROGRESS = 0.5
# `Method.targets` is also computed in chunks of this many rows, which must be fewer than `ROW_COUNT`.
TARGET_CHUNK_SIZE = 4
# The size of the training set, and of each of its batches, that `Method.finish` receives.
FINISH_ROW_COUNT = 20 * ROW_COUNT
FINISH_BATCH_SIZE = 50
# The magnitude of the outputs for which all values must stay finite.
EXTREME_OUTPUT = 100
# A negative uncertainty of a smaller magnitude is a rounding error.
ROUNDING_TOLERANCE = 1e-9
# The bounds on the log variance of a regression member.
MIN_LOG_VARIANCE = -13
MAX_LOG_VARIANCE = 5
# A method with one head per member may support only one ensemble size. The first supported size is used.
MEMBER_COUNTS = (*range(4, 101), 3, 2)
# The errors by which a method may reject an ensemble size.
UNSUPPORTED_SIZE_ERRORS = (
    AssertionError,
    IndexError,
    RuntimeError,
    TypeError,
    UserError,
    ValueError,
)

type _PredictFunction = Callable[[Tensor], Prediction]


def check_method(method: Method) -> None:
    """Test `method` on random tensors.

    It checks shapes, that rows are independent, that `predict` is deterministic and its uncertainties add up, and that
    values and gradients stay finite for extreme inputs.

    Args:
        method: An instance of a subclass of `Method`.

    Raises:
        UserError: If the method violates the contract. The message names the rule.
    """
    if not isinstance(method, Method):
        raise UserError(
            f"{method!r} is not a method. Pass an instance of a subclass of end2_lightning.Method.",
            code="invalid_plugin",
        )
    _require_rule(
        method, method.family in FAMILIES, f"its family must be one of {', '.join(FAMILIES)}"
    )

    class_counts = CLASS_COUNTS if method.task == "classification" else (0,)
    for class_count in class_counts:
        member_count = _choose_member_count(method, class_count)
        try:
            _check_contract(method, class_count, member_count)
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            raise UserError(
                f"{type(method).__name__} fails on outputs [R, B, O] for {class_count} classes: {error}",
                code="method_contract_violation",
            ) from error


def _check_contract(method: Method, class_count: int, member_count: int) -> None:
    """Run every check for one `class_count`, which is 0 for regression."""
    teachers = _make_teachers(method, class_count, member_count)
    if _supports_member_count(method, class_count, 1):
        teachers += _make_teachers(method, class_count, 1)

    targets = method.targets(teachers[0], TEMPERATURE)
    _check_targets(method, teachers[0], targets)

    output_size = method.output_size(class_count)
    outputs = _make_noise(MODEL_COUNT, ROW_COUNT, output_size)
    _check_loss(method, outputs, targets)

    predict: _PredictFunction = method.predict
    if method.uses_features:
        predict = _build_finished_predict(method, output_size)
    prediction = predict(outputs)
    _check_prediction(method, prediction, class_count)
    _check_determinism(method, predict, outputs, prediction)

    for teacher in teachers:
        _check_extreme_outputs(method, predict, outputs, teacher)


def _check_targets(method: Method, teacher: Tensor, targets: Tensor) -> None:
    has_valid_shape = targets.ndim == 2 and len(targets) == ROW_COUNT
    _require_rule(method, has_valid_shape, "targets must have shape [N, T]")

    chunks = teacher.split(TARGET_CHUNK_SIZE)
    chunk_targets = [method.targets(chunk, TEMPERATURE) for chunk in chunks]
    is_independent = torch.allclose(targets, torch.cat(chunk_targets))
    _require_rule(method, is_independent, "a row's targets must not depend on other rows")


def _check_loss(method: Method, outputs: Tensor, targets: Tensor) -> None:
    outputs = outputs.detach().requires_grad_()
    targets = targets.expand(MODEL_COUNT, -1, -1)
    losses = method.loss(outputs, targets, TEMPERATURE)
    if method.uses_progress:
        losses = losses + method.regulariser(outputs, targets, PROGRESS)
    has_valid_shape = losses.shape == (MODEL_COUNT, ROW_COUNT)
    _require_rule(method, has_valid_shape, "the loss must have one value for each example, [R, B]")

    (gradient,) = torch.autograd.grad(losses[0, 0], outputs)
    gradient_norms = gradient.abs().sum(-1)
    is_independent = gradient_norms.nonzero().tolist() == [[0, 0]]
    _require_rule(
        method, is_independent, "an example's loss must depend on its own outputs, and on no others"
    )


def _check_prediction(method: Method, prediction: Prediction, class_count: int) -> None:
    batch_shape = (MODEL_COUNT, ROW_COUNT)
    mean = prediction.mean
    expected_shape = (*batch_shape, max(class_count, 1))
    _require_rule(method, mean.shape == expected_shape, "the mean must have shape [..., K]")
    if class_count:
        is_normalized = torch.allclose(mean.sum(-1), mean.new_ones(()))
        _require_rule(method, is_normalized, "the mean's probabilities must sum to 1")

    uncertainties = prediction.get_uncertainties()
    for values in uncertainties.values():
        is_valid = values.shape == batch_shape and bool((values > -ROUNDING_TOLERANCE).all())
        _require_rule(
            method, is_valid, "each uncertainty must have shape [...], and must not be negative"
        )

    is_additive = len(uncertainties) == 1  # Only `total` is set.
    if len(uncertainties) == len(UNCERTAINTY_NAMES):
        component_sum = uncertainties["data"] + uncertainties["knowledge"]
        is_additive = torch.allclose(component_sum, uncertainties["total"])
    _require_rule(
        method, is_additive, "data and knowledge uncertainty must both be None, or sum to the total"
    )


def _check_determinism(
    method: Method, predict: _PredictFunction, outputs: Tensor, prediction: Prediction
) -> None:
    repeated_prediction = predict(outputs)
    reversed_prediction = predict(outputs.flip(0, 1))

    is_deterministic = _are_close(prediction, repeated_prediction)
    _require_rule(
        method, is_deterministic, "predict must be deterministic, and must not sample new noise"
    )

    restored_prediction = reversed_prediction.map(lambda tensor: tensor.flip(0, 1))
    is_order_independent = _are_close(prediction, restored_prediction)
    _require_rule(
        method,
        is_order_independent,
        "an example's prediction must not depend on its index in the batch",
    )


def _check_extreme_outputs(
    method: Method, predict: _PredictFunction, outputs: Tensor, teacher: Tensor
) -> None:
    extreme_outputs = (EXTREME_OUTPUT * outputs.sign()).requires_grad_()
    targets = method.targets(teacher, 1.0).expand(MODEL_COUNT, -1, -1)
    losses = method.loss(extreme_outputs, targets, 1.0)
    (gradient,) = torch.autograd.grad(losses.sum(), extreme_outputs)

    rule = f"all values must stay finite for outputs of ±{EXTREME_OUTPUT}, and for certain or identical members"
    _require_rule(method, bool(losses.isfinite().all()), rule)
    _require_rule(method, bool(gradient.isfinite().all()), rule)
    _require_rule(method, predict(extreme_outputs).is_finite(), rule)


def _require_rule(method: Method, is_satisfied: bool, rule: str) -> None:
    if not is_satisfied:
        raise UserError(
            f"{type(method).__name__} violates the method contract: {rule}.",
            code="method_contract_violation",
        )


def _choose_member_count(method: Method, class_count: int) -> int:
    for member_count in MEMBER_COUNTS:
        if _supports_member_count(method, class_count, member_count):
            return member_count
    return MEMBER_COUNTS[0]


def _supports_member_count(method: Method, class_count: int, member_count: int) -> bool:
    """Return whether the loss can be computed for an ensemble of `member_count` members."""
    try:
        teacher = _make_teachers(method, class_count, member_count)[0]
        targets = method.targets(teacher, 1.0)
        outputs = targets.new_zeros(
            1, ROW_COUNT, method.output_size(class_count), dtype=torch.float64
        )
        method.loss(outputs, targets[None], 1.0)
    except UNSUPPORTED_SIZE_ERRORS:
        return False
    return True


def _make_noise(*shape: int) -> Tensor:
    """Return standard normal values that depend only on `shape`."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, dtype=torch.float64, generator=generator)


def _make_teachers(method: Method, class_count: int, member_count: int) -> list[Tensor]:
    """Return arguments for `method.targets`: labels, or the outputs of random, certain and identical members."""
    is_regression = class_count == 0
    member_output_size = 2 if is_regression else class_count
    noise = _make_noise(ROW_COUNT, member_count, member_output_size)
    if not method.uses_teacher:
        if is_regression:
            return [noise[:, 0, :1]]
        labels = noise[:, 0].argmax(-1)
        return [torch.eye(class_count, dtype=torch.float64)[labels]]

    certain_members = EXTREME_OUTPUT * noise.sign()
    identical_members = noise[:, :1].expand_as(noise)
    teachers = [noise, certain_members, identical_members]
    if is_regression:
        return [_convert_to_moments(teacher) for teacher in teachers]
    return teachers


def _convert_to_moments(values: Tensor) -> Tensor:
    """Convert unconstrained `values` [..., 2] to a mean and a positive variance."""
    mean = values[..., 0]
    log_variance = values[..., 1].clamp(MIN_LOG_VARIANCE, MAX_LOG_VARIANCE)
    return torch.stack([mean, log_variance.exp()], -1)


def _are_close(first: Prediction, second: Prediction) -> bool:
    first_tensors = first.get_tensors().values()
    second_tensors = second.get_tensors().values()
    return all(map(torch.allclose, first_tensors, second_tensors))


def _build_finished_predict(method: Method, output_size: int) -> _PredictFunction:
    """Fit `method` as if the last layer were the identity, and return its prediction function for [R, B, O]."""
    features = _make_noise(FINISH_ROW_COUNT, output_size)
    fitted = method.finish((chunk, chunk) for chunk in features.split(FINISH_BATCH_SIZE))

    def predict(outputs: Tensor) -> Prediction:
        flat_outputs = outputs.flatten(0, 1)
        prediction = method.predict_finished(flat_outputs, flat_outputs, fitted)
        return prediction.map(lambda tensor: tensor.unflatten(0, outputs.shape[:2]))

    return predict
