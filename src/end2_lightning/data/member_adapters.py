"""Compute the outputs of a user's ensemble, whose members are torch modules or scikit-learn-like estimators.

Members and their inputs are arbitrary objects, and so are typed `Any`. N counts rows, M members and K outputs.
"""

import copy
import hashlib
import math
import pickle
import uuid
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from end2_lightning import registry
from end2_lightning.cache.keys import compute_code_digests, is_user_module
from end2_lightning.data.joint_members import MemberSlice
from end2_lightning.data.member_outputs import create_output_converter
from end2_lightning.losses.prediction import Prediction, concatenate_predictions
from end2_lightning.models.layers import extract_logits, move_classes_last
from end2_lightning.tasks.base import Task
from end2_lightning.utils.errors import UserError, create_invalid_choice_error
from end2_lightning.utils.named_inputs import Named, get_components, map_tensors

OUTPUT_TYPES = ("logits", "probabilities")
ROWS_PER_CALL = 1024
#: The maximum number of training rows on which the members are validated, and their noise is estimated.
MAX_SAMPLE_ROWS = 1000
#: The maximum number of rows on which an ensemble's own prediction is compared with its members' mean.
MAX_CONSISTENCY_CHECK_ROWS = 500
CONSISTENCY_TOLERANCE = 1e-4
#: The maximum number of class names in an error message.
MAX_LISTED_CLASSES = 10
SEPARATE_MEMBERS_HINT = "pass end2_lightning.split_members(module, member_count=M) as the members."

#: The outputs [N, M, ...] for the current inputs of each module that computes several members.
JointOutputs = dict[nn.Module, Any]


class UnpackedEnsemble(NamedTuple):
    """A user's ensemble, with every model that lacks an estimator's interface wrapped in an adapter.

    Attributes:
        ensemble: The ensemble object itself.
        members: The models whose unweighted mean is the ensemble's prediction.
        transform: For a Pipeline, the function that converts its inputs to the members' inputs.
    """

    ensemble: Any
    members: list[Any]
    transform: Callable[[Any], Any] | None


def create_unsupported_ensemble_error(ensemble: Any) -> UserError:
    """Return the error for an `ensemble` whose prediction is not the unweighted mean of its members'."""
    estimator = ensemble
    if hasattr(ensemble, "steps"):
        _, estimator = ensemble.steps[-1]
    return UserError(
        f"This {type(estimator).__name__} is not the plain mean of its estimators: it uses boosting, stacking, weights "
        "or hard voting. Pass a list of complete models, fitted with different seeds or samples.",
        code="unsupported_member",
    )


class UserEnsembleAdapter:
    """Wraps a user's members in one interface. The user's own objects are never modified.

    Args:
        ensemble: A collection of members, or a scikit-learn ensemble.
        x: Training inputs, on which a scikit-learn ensemble's prediction is compared with its members' mean.
        y: The labels of `x`, or None. In regression they estimate the variance of members that predict none.
        task: The task that the members solve.
        output_type: What torch modules return, `logits` or `probabilities`.
        allow_spatial_outputs: Whether a member may return an output for each pixel or token.

    Attributes:
        classes: The class names that the members declare, or an empty list.
        spatial_shape: The axes of pixels or tokens in the latest outputs. `compute_outputs` flattens them into rows.
    """

    def __init__(
        self,
        ensemble: Any,
        x: Any,
        y: Any,
        task: Task,
        output_type: str,
        allow_spatial_outputs: bool = False,
    ) -> None:
        unpack_ensemble: Callable[[Any], UnpackedEnsemble] = registry.load_extension(
            "unpack_ensemble"
        )
        ensemble, members, transform = unpack_ensemble(ensemble)
        if output_type not in OUTPUT_TYPES:
            raise create_invalid_choice_error("kind", output_type, OUTPUT_TYPES)
        if not members:
            raise UserError(
                "The ensemble has no members; expected at least one.", code="empty_ensemble"
            )

        self.ensemble = ensemble
        copy_memo: dict[int, Any] = {}
        self.members = [_copy_if_module(member, copy_memo) for member in members]
        self.transform = transform
        self.output_type = output_type
        self.spatial_shape: tuple[int, ...] = ()
        self._allow_spatial_outputs = allow_spatial_outputs
        self._converter = create_output_converter(task)
        self._has_checked_output_type = False
        self._noise: np.ndarray | float = 0.0

        is_estimator = hasattr(ensemble, "predict")
        if not is_estimator:
            _check_class_names(members)
        self._member_classes = _collect_classes(members)
        self.classes = _get_classes(ensemble)
        if not self.classes:
            self.classes = self._member_classes

        if is_estimator:
            self._check_ensemble_is_mean(x[:MAX_CONSISTENCY_CHECK_ROWS])
        self._noise = self._converter.estimate_missing_noise(lambda: self.compute_outputs(x), y)

    def _check_ensemble_is_mean(self, x: Any) -> None:
        """Raise `UserError` if a scikit-learn ensemble's prediction for `x` is not the mean of its members'."""
        if not hasattr(self.ensemble, self._converter.estimator_method):
            if self.classes:
                raise create_unsupported_ensemble_error(self.ensemble)
            raise UserError(
                f"{type(self.ensemble).__name__} has no classes. For a regressor, pass task='regression'.",
                code="task_mismatch",
            )
        member_mean = self._converter.average_members(self.compute_outputs(x))
        prediction = self._run_estimator(self.ensemble, x).reshape(len(x), -1).numpy()
        if prediction.shape != member_mean.shape:
            raise create_unsupported_ensemble_error(self.ensemble)
        absolute_tolerance = CONSISTENCY_TOLERANCE * prediction.std()
        if not np.allclose(
            prediction, member_mean, rtol=CONSISTENCY_TOLERANCE, atol=absolute_tolerance
        ):
            raise create_unsupported_ensemble_error(self.ensemble)

    def compute_outputs(self, x: Any) -> np.ndarray:
        """Return the members' outputs [N, M, K] for the inputs `x`: probabilities, or a mean and a variance."""
        row_count = len(x)
        x = self._apply_transform(x)
        outputs_by_id: dict[int, Tensor] = {}
        joint_outputs: JointOutputs = {}
        for index, member in enumerate(self.members):
            # A weighted member is listed several times, and runs once.
            if id(member) not in outputs_by_id:
                outputs_by_id[id(member)] = self._compute_member_outputs(
                    member, f"members[{index}]", x, row_count, joint_outputs
                )
        member_outputs = [outputs_by_id[id(member)] for member in self.members]

        shapes = {outputs.shape for outputs in member_outputs}
        if len(shapes) > 1:
            output_sizes = ", ".join(str(outputs.shape[1]) for outputs in member_outputs)
            raise UserError(
                f"The members return different numbers of outputs: {output_sizes}. Pass members of one task.",
                code="output_shape_mismatch",
            )
        self._has_checked_output_type = True
        return torch.stack(member_outputs, 1).numpy() + self._noise

    def _apply_transform(self, x: Any) -> Any:
        if not self.transform:
            return x
        try:
            return self.transform(x)
        except (ValueError, TypeError, LookupError) as error:
            raise UserError(
                f"The Pipeline's transformers fail on x ({error}). Pass x in the format that it was fitted on.",
                code="member_failed",
            ) from error

    def _compute_member_outputs(
        self, member: Any, member_name: str, x: Any, row_count: int, joint_outputs: JointOutputs
    ) -> Tensor:
        """Return the outputs [N, K] of one `member`, in the form of `compute_outputs`."""
        try:
            outputs = self._run_member(member, member_name, x, row_count, joint_outputs)
            if isinstance(outputs, Prediction):
                return self._converter.convert_prediction(outputs)
        except (RuntimeError, ValueError, TypeError, AttributeError, IndexError) as error:
            raise UserError(
                f"{member_name} ({type(member).__name__}) fails on x ({error}). Pass fitted torch modules, or "
                "objects with predict_proba (for task='regression', predict), that accept x unchanged.",
                code="member_failed",
            ) from error

        classes = _get_classes(member)
        if len(classes) == outputs.shape[1]:
            # The member's bootstrap sample may have lacked a class, which then gets the probability 0.
            class_indices = torch.tensor([self._member_classes.index(name) for name in classes])
            probabilities = outputs.new_zeros(row_count, len(self._member_classes))
            return probabilities.index_copy_(1, class_indices, outputs)

        are_logits = _is_module(member) and self.output_type == "logits"
        if are_logits and not self._has_checked_output_type:
            self._converter.check_logits(outputs, member_name)
        return self._converter.convert_tensor(outputs, are_logits)

    def _run_member(
        self, member: Any, member_name: str, x: Any, row_count: int, joint_outputs: JointOutputs
    ) -> Tensor | Prediction:
        """Return what `member` predicts for `x`, with a row for each input, pixel or token."""
        if isinstance(member, MemberSlice):
            joint_members = member.joint_members
            if joint_members not in joint_outputs:
                joint_outputs[joint_members] = _run_module(joint_members, x, member_name)
            outputs = joint_outputs[joint_members][:, member.index]
        elif _is_module(member):
            outputs = _run_module(member, x, member_name)
        else:
            outputs = _validate_batch_axis(self._run_estimator(member, x), row_count, member_name)

        if isinstance(outputs, Prediction):
            self._set_spatial_shape(outputs.total.shape[1:], member_name)
            return outputs.map(lambda tensor: tensor.flatten(0, len(self.spatial_shape)))

        if _is_module(member):
            outputs = move_classes_last(outputs)
        self._set_spatial_shape(outputs.shape[1:-1], member_name)
        position_count = math.prod(self.spatial_shape)
        return outputs.double().reshape(row_count * position_count, -1)

    def _set_spatial_shape(self, shape: Sequence[int], member_name: str) -> None:
        self.spatial_shape = tuple(shape) if math.prod(shape) > 1 else ()
        if self.spatial_shape and not self._allow_spatial_outputs:
            raise UserError(
                f"{member_name} returns an output for each pixel or token. Distill such members with EnD2Module and "
                f"TransferDataModule. If its extra axis indexes members, {SEPARATE_MEMBERS_HINT}",
                code="unsupported_member",
            )

    def _run_estimator(self, estimator: Any, x: Any) -> Tensor:
        if isinstance(x, Tensor):
            x = x.detach().cpu().numpy()
        with warnings.catch_warnings():
            # A forest's trees were fitted on the array inside the user's DataFrame.
            warnings.filterwarnings("ignore", "X has feature names")
            predict = getattr(estimator, self._converter.estimator_method)
            return torch.tensor(np.asarray(predict(x), float))

    def get_predictor_and_size(self) -> tuple[Callable[[Any], object], int]:
        """Return the function that the user would serve, and the ensemble's size in bytes, or 0 if that is unknown."""
        predict = getattr(self.ensemble, self._converter.estimator_method, None)
        if predict:  # faster than running the members one by one
            return predict, _measure_model_bytes(self.ensemble)
        unique_models = {id(model): model for model in map(_get_model, self.members)}
        byte_count = sum(_measure_model_bytes(model) for model in unique_models.values())
        return self.compute_outputs, byte_count

    def fingerprint(self) -> list[object]:
        """Return values that change whenever a member does. Pickles are only hashed, and never loaded."""
        modules = [member for member in self.members if _is_module(member)]
        estimators = [member for member in self.members if not _is_module(member)]
        try:
            content = pickle.dumps([self.transform, estimators])
        except (pickle.PicklingError, TypeError, AttributeError):
            content = uuid.uuid4().bytes  # a model that cannot be identified never gets a cache hit

        hasher = hashlib.sha256(content)
        layer_classes: set[type] = set()
        for module in modules:
            for value in module.state_dict().values():
                flat_tensor = torch.as_tensor(value).cpu().flatten().contiguous()
                hasher.update(flat_tensor.view(torch.uint8).numpy().data)
            layer_classes.update(type(layer) for layer in module.modules())
        user_classes = [cls for cls in layer_classes if is_user_module(cls.__module__)]
        architectures = [repr(module) for module in modules]
        return [
            hasher.hexdigest(),
            architectures,
            compute_code_digests(*user_classes),
            self.output_type,
        ]


def _is_module(member: object) -> bool:
    return isinstance(member, nn.Module) and not hasattr(member, "predict_proba")


def _copy_if_module(member: Any, copy_memo: dict[int, Any]) -> Any:
    """Return a copy of a torch module in evaluation mode, and any other `member` unchanged.

    Members that share a submodule also share its copy, which `copy_memo` holds.
    """
    if _is_module(member):
        return copy.deepcopy(member, copy_memo).eval()
    return member


def _get_model(member: Any) -> Any:
    """Return the model that computes the outputs of `member`, which the members of `split_members` share."""
    return member.joint_members if isinstance(member, MemberSlice) else member


def _get_classes(estimator: object) -> list[Any]:
    return np.asarray(getattr(estimator, "classes_", [])).tolist()


def _collect_classes(members: Sequence[object]) -> list[Any]:
    """Return the sorted union of the class names of `members`."""
    classes = set()
    for member in members:
        classes.update(_get_classes(member))
    return sorted(classes)


def _check_class_names(members: Sequence[object]) -> None:
    """Raise `UserError` if `members` name the classes differently. One may lack classes that its sample lacked."""
    classes_by_member = [_get_classes(member) for member in members]
    reference_classes = max(classes_by_member, key=len)
    for index, classes in enumerate(classes_by_member):
        if classes and set(classes).isdisjoint(reference_classes):
            listed_classes = classes[:MAX_LISTED_CLASSES]
            listed_reference = reference_classes[:MAX_LISTED_CLASSES]
            raise UserError(
                f"members[{index}] has the classes {listed_classes}, and another has {listed_reference}. Fit them "
                "on the same labels.",
                code="class_mismatch",
            )


@torch.no_grad()
def _run_module(module: nn.Module, x: Any, member_name: str) -> Tensor | Prediction:
    """Return the outputs of `module` for `x`, on the CPU. This package's LightningModules return a `Prediction`."""
    if not isinstance(x, Tensor | Named):
        array = x.to_numpy(float) if hasattr(x, "columns") else np.asarray(x)
        x = torch.tensor(array)
    first_tensor = get_components(x)[0]
    if not first_tensor.is_cpu:
        module = module.to(first_tensor.device)
    first_parameter = _get_first_weight(module)
    has_embedding = any(isinstance(layer, nn.Embedding) for layer in module.modules())

    def cast_input(tensor: Tensor) -> Tensor:
        if has_embedding and not tensor.is_floating_point():
            return tensor.to(first_parameter.device)
        return tensor.to(first_parameter)

    chunks: list[Any] = []
    with torch.random.fork_rng(devices=[]):
        for start in range(0, len(x), ROWS_PER_CALL):
            batch = map_tensors(x[start : start + ROWS_PER_CALL], cast_input)
            outputs = extract_logits(module(batch))
            chunks.append(_validate_batch_axis(outputs, len(batch), member_name))
    if isinstance(chunks[0], Prediction):
        return concatenate_predictions(chunks).map(Tensor.cpu)
    return torch.cat(chunks).cpu()


def _get_first_weight(module: nn.Module) -> Tensor:
    """Return the parameter whose dtype and device the inputs of `module` need.

    Other parameters may precede the weights and have another dtype, as the float64 masks of Masksembles do.
    """
    for name, parameter in module.named_parameters():
        if name.endswith("weight"):
            return parameter
    return next(module.parameters(), torch.zeros(()))


def _validate_batch_axis(outputs: Any, row_count: int, member_name: str) -> Any:
    """Return a member's `outputs` as [row_count, ...], or raise `UserError` if their first axis is not the batch."""
    # A member that calls `squeeze` drops the batch axis of a single row.
    if isinstance(outputs, Tensor) and row_count == 1 and outputs.ndim < 2:
        return outputs.reshape(1, -1)
    tensor = outputs.total if isinstance(outputs, Prediction) else outputs
    shape = tuple(tensor.shape)
    if shape[:1] != (row_count,):
        raise UserError(
            f"{member_name} returns the shape {shape} for {row_count} inputs; expected ({row_count}, K). "
            f"If it packs several members, {SEPARATE_MEMBERS_HINT}",
            code="output_shape_mismatch",
        )
    return outputs


def _measure_model_bytes(model: object) -> int:
    """Return the size of a module's tensors, or else of the pickle in which scikit-learn would store `model`."""
    if isinstance(model, nn.Module):
        tensors = [*model.parameters(), *model.buffers()]
        return sum(tensor.nbytes for tensor in tensors)
    try:
        return len(pickle.dumps(model, pickle.HIGHEST_PROTOCOL))
    except Exception:  # a user's class may raise anything
        return 0
