"""Plan and train the students, and the controls that learn the labels with the same network."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from end2_lightning.artifacts.bundle import Bundle
from end2_lightning.cache.keys import STAGE_VERSIONS, CacheKey, compute_digest, resolve_spec
from end2_lightning.cache.store import CacheDirectory, CacheEntry
from end2_lightning.config import ExperimentConfig, TemperatureConfig, TrainingConfig, narrow_config
from end2_lightning.data.preparation import PreparedData
from end2_lightning.experiment.bundles import build_bundle
from end2_lightning.experiment.cross_validation import Split
from end2_lightning.experiment.top_k import adapt_method
from end2_lightning.losses.method import Method, get_method_spec
from end2_lightning.models.batched import Weights
from end2_lightning.models.layers import fix_dropout_masks, has_dropout
from end2_lightning.pretrained.backbone_selection import report_truncated_texts
from end2_lightning.serving.inference_model import InferenceModel
from end2_lightning.teachers.ensemble import TransferOutputs
from end2_lightning.teachers.sampled import SampledTeacher, plan_teacher_sample
from end2_lightning.training import time_estimation
from end2_lightning.training.cached_training import ModelGroup, train_models
from end2_lightning.training.spec import TrainedModel, TrainingResources, TrainingSpec
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.seeds import derive_seed

# With fewer steps a fold's student is far from converged, and its error would not estimate the saved student's.
MIN_FOLD_STEPS = 200
# A student's seed holds `seed` in this many low bits, and `ensemble.seed` above them.
SEED_BIT_COUNT = 64
# SOAP's large batches and steps suit noise-free targets, not labels. The control of its student uses AdamW, with
# these fractions of the batch size and of the learning rate. They were chosen on the validation rows of tables.
SOAP_CONTROL_BATCH_FRACTION = 1 / 3
SOAP_CONTROL_RATE_FRACTION = 0.5

#: The trained repeats on each split.
ModelsBySplit = Mapping[Split, Sequence[TrainedModel]]
#: For each split and each augmented view, the members' outputs for the training rows and then the auxiliary rows.
TeacherOutputsBySplit = Mapping[Split, Sequence[Sequence[TransferOutputs]]]


@dataclass(frozen=True)
class StudentPlan:
    """Specifies `config.repeats` students, or controls, on each of `splits`.

    Attributes:
        name: Their `method` in results.csv.
        spec: The architecture, the loss and the training config.
        splits: The splits and folds to train on.
        config: The experiment's configuration.
        resources: Where they are trained and cached.
    """

    name: str
    spec: TrainingSpec
    splits: list[Split]
    config: ExperimentConfig
    resources: TrainingResources

    @property
    def uses_cached_outputs(self) -> bool:
        """Whether the targets come from the stored outputs of all members."""
        return self.spec.method.uses_teacher and self.spec.teacher_sample is None

    @property
    def view_count(self) -> int:
        """The number of augmented views of each input that the teacher labels: at most one for each epoch."""
        if not self.uses_cached_outputs:
            return 0
        data = self.splits[0].data
        epoch_count = data.plan_batches(self.spec.training, self.spec.method).epoch_count
        return max(1, min(data.teacher_view_count, epoch_count))

    def get_spec(self, split: Split) -> TrainingSpec:
        """Return the training spec for `split`. On a fold, a long training is shortened."""
        if split.data.full_data is None:
            return self.spec
        step_count = split.data.plan_batches(self.spec.training, self.spec.method).total_steps
        min_fraction = min(1, MIN_FOLD_STEPS / step_count)
        fraction = max(self.config.evaluation.fold_steps, min_fraction)
        return replace(self.spec, training=self.spec.training.scale_duration(fraction))

    def uses_warm_start(self, split: Split) -> bool:
        """Return whether repeat r on `split` starts from the weights of member r."""
        if not self.config.model.warm_start:
            return False
        return bool(split.ensemble.find_warm_start_teachers(self.spec.architecture))

    def make_config_key(self, split: Split) -> CacheKey:
        """Return the key of all that the models on `split` depend on, except the teacher's members."""
        data = split.data
        spec = self.get_spec(split)
        auxiliary_fields = None
        if spec.method.uses_auxiliary:
            auxiliary_fields = [data.auxiliary_inputs, data.auxiliary_fraction]
        key_fields = spec.get_key_fields(data, self.resources)
        if spec.teacher_sample is not None:
            key_fields["sample_size"] = spec.teacher_sample.size
        if self.uses_cached_outputs and split.ensemble.top_k is not None:
            key_fields["top_k"] = split.ensemble.top_k
        return CacheKey(
            "student settings",
            **key_fields,
            role=spec.role,
            method=resolve_spec(get_method_spec(spec.method), type(spec.method)),
            temperature=asdict(spec.temperature),
            label_weight=spec.label_weight,
            is_warm=self.uses_warm_start(split),
            auxiliary=auxiliary_fields,
            augmentation=data.augmentation_config,
            data_seed=data.config.seed,
            versions=[STAGE_VERSIONS["outputs"], STAGE_VERSIONS["students"]],
        )

    def make_cache_key(self, split: Split) -> CacheKey:
        """Return the cache key of the models on `split`, whose ensemble must have been trained."""
        depends_on_members = self.spec.method.uses_teacher or self.uses_warm_start(split)
        ensemble_key = split.ensemble.key if depends_on_members else None
        return CacheKey("students", settings=self.make_config_key(split), ensemble=ensemble_key)

    def get_cache_entries(self, split: Split) -> CacheDirectory:
        """Return the cache entries of the models on `split`, which are named by their repeat index."""
        return self.resources.cache.get_directory("students", self.make_cache_key(split))

    def count_uncached_repeats(self, split: Split) -> int:
        """Return the number of repeats on `split` that remain to be trained."""
        entries = self.get_cache_entries(split)
        return sum(entries.read_entry(repeat) is None for repeat in range(self.config.repeats))

    def estimate_seconds(self, is_ensemble_cached: bool) -> float:
        """Estimate the training time on one split. Cached repeats are excluded only if `is_ensemble_cached`."""
        split = self.splits[0]
        repeat_count = self.config.repeats
        if is_ensemble_cached:
            repeat_count = self.count_uncached_repeats(split)
        return time_estimation.estimate_training_seconds(
            self.spec, split.data, self.resources.hardware, repeat_count
        )

    def group_splits(self) -> list[list[Split]]:
        """Group the consecutive splits that are trained together: either full splits, or the folds of one."""
        groups = itertools.groupby(self.splits, key=lambda split: split.data.full_data is None)
        return [list(splits) for _, splits in groups]

    def build_bundle(self, data: PreparedData, model: TrainedModel) -> Bundle:
        """Return `model`, which was trained on `data`, as it is saved.

        For MC dropout that is an ensemble of copies with fixed dropout masks.
        """
        method = self.spec.method
        if method.uses_features and model.is_finite:
            bundle = build_bundle(self.name, self.spec, data, [model])
            inference_model = InferenceModel(bundle, self.resources.hardware.device)
            return inference_model.fit_method_tensors(data.training_inputs)
        if method.samples_dropout:
            bundle = build_bundle(self.name, self.spec, data, self._sample_dropout_copies(model))
            return bundle.replace_metadata(is_ensemble=True, has_fixed_dropout_masks=True)
        return build_bundle(self.name, self.spec, data, [model])

    def _sample_dropout_copies(self, model: TrainedModel) -> list[TrainedModel]:
        architecture = self.spec.architecture
        network = architecture.restore_network(model.weights)
        copy_count = self.config.ensemble.size
        if self.config.model.passes:
            copy_count = self.config.model.passes
        copies = []
        for index in range(copy_count):
            seed = derive_seed(0, model.fingerprint, index)
            dummy_batch = architecture.input_kind.make_dummy_batch(1)
            masked_network = fix_dropout_masks(network, dummy_batch, seed)
            copies.append(replace(model, weights=masked_network.state_dict()))
        return copies


def compute_teacher_outputs(students: StudentPlan | None) -> TeacherOutputsBySplit:
    """Run each split's trained ensemble on its training and auxiliary rows, or load its outputs from the cache.

    Returns:
        The outputs for each group of splits that has a student to train. It is empty if all students are cached.
    """
    if students is None or not students.uses_cached_outputs:
        return {}
    teacher_outputs = {}
    for splits in students.group_splits():
        if any(students.count_uncached_repeats(split) for split in splits):
            for split in splits:
                teacher_outputs[split] = split.ensemble.get_transfer_outputs(students.view_count)
    return teacher_outputs


def train_students(
    students: StudentPlan | None, teacher_outputs: TeacherOutputsBySplit
) -> ModelsBySplit:
    """Train each repeat on each split, or load it from the cache.

    Args:
        students: The students or the controls. None if the experiment has none.
        teacher_outputs: The result of `compute_teacher_outputs`.
    """
    if students is None:
        return {}
    models = {}
    for splits in students.group_splits():
        spec = students.get_spec(splits[0])
        groups = [_make_model_group(students, split, teacher_outputs) for split in splits]
        trained_models = train_models(spec, groups, students.resources, students.config.repeats)
        for split, repeats in zip(splits, trained_models, strict=True):
            models[split] = repeats
    return models


def _make_model_group(
    students: StudentPlan, split: Split, teacher_outputs: TeacherOutputsBySplit
) -> ModelGroup:
    initial_weights: list[Weights] = []
    if students.uses_warm_start(split):
        initial_weights = split.ensemble.get_warm_start_weights(students.spec.architecture)
    sample = students.spec.teacher_sample
    sampled_teacher = None
    if sample is not None and students.count_uncached_repeats(split):
        hardware = students.resources.hardware
        sampled_teacher = SampledTeacher.from_ensemble(split.ensemble, sample.size, hardware)
    return ModelGroup(
        cache_directory=students.get_cache_entries(split),
        data=split.data,
        teacher_outputs=teacher_outputs.get(split, ()),
        initial_weights=initial_weights,
        sampled_teacher=sampled_teacher,
    )


def get_labeling_seconds(students: StudentPlan | None) -> float:
    """Return the mean time that a member took to compute the teacher outputs of the first split.

    It has its own cache entry, so that a run whose students are cached needs no teacher outputs.
    """
    if students is None or not students.uses_cached_outputs:
        return 0
    split = students.splits[0]

    def sum_seconds() -> CacheEntry:
        outputs_by_view = split.ensemble.get_transfer_outputs(students.view_count)
        seconds = sum(outputs.seconds for outputs in itertools.chain.from_iterable(outputs_by_view))
        return CacheEntry({}, {"seconds": seconds})

    entries = students.resources.cache.get_directory("teachers", split.ensemble.key.name)
    name = compute_digest("labeling seconds", students.make_cache_key(split))
    entry = entries.get_or_compute(name, sum_seconds)
    return float(entry.metadata["seconds"])


def plan_students(
    config: ExperimentConfig,
    method: Method | None,
    splits: Sequence[Split],
    resources: TrainingResources,
) -> StudentPlan | None:
    """Plan the students with the loss `method` on all `splits` and their folds. Return None if `method` is None.

    `config` supplies the network and its hyperparameters, and `resources` the devices and the cache.

    Raises:
        UserError: If they cannot be trained on this data.
    """
    if method is None:
        return None
    method = adapt_method(method, splits[0].ensemble.top_k)
    data = splits[0].data
    name = config.model.name
    training = narrow_config(config.model, TrainingConfig)
    if method.needs_auxiliary and len(data.auxiliary_inputs) == 0:
        raise UserError(
            f"model={name} needs auxiliary data. Use auxiliary=full or auxiliary=synthetic.",
            code="missing_auxiliary_data",
        )
    architecture = data.build_architecture(config.get_student_network_spec(), "student_net", method)
    if method.samples_dropout and not has_dropout(architecture.meta_model):
        raise UserError(
            f"model={name} needs a network with dropout. Add student_net.dropout=0.1.",
            code="invalid_network",
        )
    report_truncated_texts(
        architecture.input_kind, data.training_inputs, str(architecture.spec.get("name"))
    )

    label_weight = 0.0
    if method.uses_teacher:
        label_weight = config.model.label_weight
        # These options need labels.
        training = replace(
            training, holdout=0.0, adversarial=False, label_smoothing=0.0, bootstrap=False
        )
    temperature = config.temperature if method.uses_temperature else TemperatureConfig()
    # Each teacher's students get their own seeds, so that a sweep over teachers has independent samples.
    seed = config.seed + (config.ensemble.seed << SEED_BIT_COUNT)
    teacher_sample = plan_teacher_sample(config, method, splits[0].ensemble)
    spec = TrainingSpec(
        "student", architecture, method, training, seed, temperature, label_weight, teacher_sample
    )
    spec.check_feasibility(data, resources, config.repeats)

    training_splits: list[Split] = []
    for split in splits:
        training_splits += split.self_and_folds
    return StudentPlan(name, spec, training_splits, config, resources)


def plan_controls(students: StudentPlan | None, splits: Sequence[Split]) -> StudentPlan | None:
    """Plan the student's network trained on the labels, for as many steps and from the same initial weights.

    That many steps could overfit the labels. The control therefore uses the members' dropout, weight decay and sparsity
    where those are larger, and early stopping on `model.holdout` of the rows.

    Args:
        students: The result of `plan_students`.
        splits: The train/test splits.

    Returns:
        None unless `control=true`, there are labels, and the students learn from a teacher.
    """
    if students is None or not students.spec.method.uses_teacher:
        return None
    config = students.config
    if not config.control or not config.evaluation.labels:
        return None

    data = splits[0].data
    method = data.task.build_member_method(config.ensemble.loss)
    network_spec = dict(students.spec.architecture.spec)
    if "dropout" in network_spec:
        network_spec["dropout"] = max(network_spec["dropout"], config.net.get("dropout", 0))
    training = replace(
        narrow_config(config.model, TrainingConfig),
        epochs=None,
        steps=data.plan_batches(students.spec.training, students.spec.method).total_steps,
        min_epochs=1,
        max_epochs=None,
        weight_decay=max(config.model.weight_decay, config.ensemble.weight_decay),
        sparsity=max(config.model.sparsity, config.ensemble.sparsity),
    )
    if training.optimizer == "soap":
        training = replace(
            training,
            optimizer="adamw",
            batch_size=math.ceil(SOAP_CONTROL_BATCH_FRACTION * training.batch_size),
            lr=SOAP_CONTROL_RATE_FRACTION * training.lr,
        )
    architecture = data.build_architecture(network_spec, "student_net", method)
    spec = TrainingSpec("control", architecture, method, training, students.spec.seed)

    test_splits: list[Split] = []
    for split in splits:
        test_splits += split.predicting_splits["test"]
    return replace(students, name="control", spec=spec, splits=test_splits)
