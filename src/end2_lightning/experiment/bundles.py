"""Build bundles, the form in which trained networks are evaluated and saved."""

from collections.abc import Sequence

from end2_lightning.artifacts.bundle import Bundle
from end2_lightning.data.preparation import PreparedData
from end2_lightning.serving.inference_model import make_bundle
from end2_lightning.teachers.base import Teacher
from end2_lightning.teachers.deep_ensemble import DeepEnsembleTeacher
from end2_lightning.teachers.ensemble import Ensemble
from end2_lightning.training.spec import TrainedModel, TrainingSpec


def build_bundle(
    model_name: str, spec: TrainingSpec, data: PreparedData, models: Sequence[TrainedModel]
) -> Bundle:
    """Return a bundle of trained networks, without an OOD detector or a decision rule.

    Args:
        model_name: The model name that the bundle records.
        spec: The architecture and the loss that `models` were trained with.
        data: The split that `models` were trained on.
        models: One network, or the members of an ensemble.
    """
    weights = [model.weights for model in models]
    variance_scales = [model.variance_scale for model in models]
    return make_bundle(
        model_name,
        data.task,
        data.input_kind,
        spec.method,
        spec.architecture.spec,
        weights,
        variance_scales,
    )


def build_teacher_bundle(teacher: Teacher, data: PreparedData) -> Bundle | None:
    """Return the finite members of `teacher` as one bundle, or None if they are not networks trained on `data`."""
    if not isinstance(teacher, DeepEnsembleTeacher):
        return None
    finite_members = [member for member in teacher.members if member.is_finite]
    bundle = build_bundle("ensemble", teacher.spec, data, finite_members)
    return bundle.replace_metadata(is_ensemble=True)


def build_ensemble_bundle(ensemble: Ensemble, data: PreparedData) -> Bundle | None:
    """Return `ensemble` as one bundle, or None unless it consists of a single teacher of networks."""
    if len(ensemble.teachers) != 1:
        return None
    return build_teacher_bundle(ensemble.teachers[0], data)
