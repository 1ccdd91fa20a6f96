"""Compare the size and the latency of the saved model with those of its ensemble."""

from functools import partial

import torch

from end2_lightning.artifacts.bundle import Bundle
from end2_lightning.artifacts.deployment_record import ServingCost
from end2_lightning.data.preparation import PreparedData
from end2_lightning.experiment.bundles import build_teacher_bundle
from end2_lightning.experiment.input_decoding import decode_inputs
from end2_lightning.ingestion.modalities import read_inputs
from end2_lightning.integrations.precomputed_ensemble import PrecomputedEnsemble
from end2_lightning.serving.latency import (
    PredictFunction,
    Servable,
    make_servable,
    measure_serving_cost,
)
from end2_lightning.teachers.base import Teacher
from end2_lightning.teachers.ensemble import Ensemble
from end2_lightning.training.spec import TrainedModel
from end2_lightning.utils import diagnostics

BATCH_SIZES = (1, 256)


def measure_serving_costs(
    data: PreparedData, ensemble: Ensemble, bundle: Bundle
) -> dict[str, ServingCost]:
    """Measure the size and the latency of `ensemble` and of `bundle` at each of `BATCH_SIZES`.

    Args:
        data: The split whose test inputs are timed. If it has none, its training inputs are timed.
        ensemble: The teacher. It is omitted if only its precomputed outputs are available.
        bundle: The saved model.

    Returns:
        The result of `measure_serving_cost` for each model name.
    """
    inputs = data.evaluation_inputs.get("test", data.training_inputs)
    user_inputs = decode_inputs(data.input_kind, inputs[: max(BATCH_SIZES)])

    components_by_model: dict[str, list[Servable]] = {}
    if not isinstance(ensemble, PrecomputedEnsemble):
        components_by_model["ensemble"] = [
            _make_teacher_servable(teacher, members, data)
            for teacher, members in ensemble.group_members_by_teacher()
        ]
    elif ensemble.precomputed_outputs.members:
        user_inputs = ensemble.precomputed_outputs.sample_inputs
        predict, byte_count = ensemble.precomputed_outputs.members.get_predictor_and_size()
        components_by_model["ensemble"] = [
            Servable(lambda _: predict, member_count=1, byte_count=byte_count)
        ]
    components_by_model[bundle.metadata.model_name] = [make_servable(bundle)]

    # The inputs may have unseen categories, and each call would warn of them.
    with diagnostics.suppress_findings():
        return {
            name: measure_serving_cost(components, user_inputs, BATCH_SIZES)
            for name, components in components_by_model.items()
        }


def _make_teacher_servable(
    teacher: Teacher, members: list[TrainedModel], data: PreparedData
) -> Servable:
    bundle = build_teacher_bundle(teacher, data)
    if bundle is not None:
        return make_servable(bundle)

    def predict(member_indices: list[int], user_inputs: object) -> object:
        inputs = read_inputs(data.input_kind, user_inputs)[:]
        member_outputs = teacher.compute_member_outputs(member_indices, inputs)
        stacked_outputs = torch.stack([outputs.cpu() for outputs in member_outputs], dim=1)
        return data.task.predict_ensemble(stacked_outputs)

    def make_predictor(member_count: int) -> PredictFunction:
        member_indices = [member.index for member in members]
        if not teacher.shared_bytes:
            member_indices = member_indices[:member_count]
        return partial(predict, member_indices)

    byte_count = teacher.shared_bytes
    for member in members:
        byte_count += sum(tensor.nbytes for tensor in member.weights.values())
    # Members that share a backbone run it once, so they are timed as one model.
    member_count = 1 if teacher.shared_bytes else len(members)
    return Servable(make_predictor, member_count, byte_count)
