"""The teachers of `net=pretrained`: an ensemble over several backbones, each of which is frozen or fine-tuned."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from end2_lightning import registry
from end2_lightning.cache.keys import STAGE_VERSIONS, CacheKey, compute_digest, resolve_spec
from end2_lightning.cache.store import CacheDirectory, CacheEntry
from end2_lightning.config import AugmentationConfig, HeadMemberConfig, TrainingConfig
from end2_lightning.data.dataset import Dataset
from end2_lightning.data.preparation import PreparedData
from end2_lightning.data.sources import Source, TensorSource
from end2_lightning.models.batched import Weights
from end2_lightning.models.factory import Architecture
from end2_lightning.pretrained.backbone_selection import choose_backbone
from end2_lightning.pretrained.character_teacher import (
    CHARACTERS_ENTRY,
    CharacterSvmTeacher,
    supports_character_svm,
)
from end2_lightning.pretrained.network import (
    HEAD_WIDTH,
    TUNE_MODES,
    PretrainedNetwork,
    compute_center_and_gain,
)
from end2_lightning.teachers.base import SourceView, Teacher, TeacherSetup
from end2_lightning.teachers.deep_ensemble import DeepEnsembleTeacher
from end2_lightning.teachers.ensemble import Ensemble
from end2_lightning.training import time_estimation
from end2_lightning.training.cached_training import ModelGroup, train_models
from end2_lightning.training.spec import TrainingSpec
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.named_inputs import Inputs
from end2_lightning.utils.progress import ProgressBar

HEAD_SPEC = {
    registry.TARGET: "mlp",
    "width": HEAD_WIDTH,
    "depth": 1,
    "dropout": 0.1,
    "init": "glorot",
}
MIN_HEAD_EPOCHS = 5
# Embeddings are cached in entries of this many chunks, so an interrupted run keeps the completed entries.
CHUNKS_PER_ENTRY = 32
# Without gradients, a GPU has memory for far larger batches than in training.
GPU_CHUNKS_PER_CALL = 16
# The estimated training time of one head.
SECONDS_PER_HEAD = 3
MAX_TIMED_ROWS = 32
# Embedding takes negligible time if it needs less than this fraction of `MIN_MULTIPLICATIONS_FOR_ESTIMATE`.
ESTIMATE_THRESHOLD_FRACTION = 0.25
# Keeps the weights of a warm start small along the axes in which the training embeddings do not vary.
RIDGE_PENALTY = 1.0
FLOAT32_BYTES = 4

NetworkSpec = dict[str, Any]


def build_backbone_ensemble(
    setup: TeacherSetup,
    default_backbones: Sequence[str] = (),
    head_steps: int = 1200,
    head_lr: float = 0.003,
) -> Ensemble:
    """Build an ensemble whose members are distributed over `ensemble.backbones`.

    A suffix `:head`, `:top` or `:all` on a backbone's name overrides `net.tune`. Entries of the form `A|B` that resolve
    to the same model are merged. The entry `characters` is not a backbone, and selects `CharacterSvmTeacher`.

    Args:
        setup: The ensemble's configuration, data and resources.
        default_backbones: The backbones to use if neither `ensemble.backbones` nor `net.name` is set.
        head_steps: The number of training steps of a head on a frozen backbone.
        head_lr: The learning rate of such a head.
    """
    ensemble_config = setup.ensemble_config
    entries = _list_backbone_entries(setup, default_backbones)
    network_specs = [_parse_backbone_entry(str(entry), setup.network_spec) for entry in entries]
    if not network_specs or len(_deduplicate_specs(network_specs)) < len(network_specs):
        raise UserError(
            f"ensemble.backbones={entries} is not valid. Name each backbone once; ensemble.size adds members.",
            code="invalid_value",
        )
    if head_steps < 1 or head_lr <= 0:
        raise UserError(
            f"teacher.head_steps and teacher.head_lr must be above 0; got {head_steps} and {head_lr}. Raise them.",
            code="invalid_value",
        )

    network_specs = _resolve_alternatives(network_specs, setup.data)
    if ensemble_config.size < len(network_specs):
        unused_name = network_specs[ensemble_config.size]["name"]
        diagnostics.emit_warning(
            "backbone_unused",
            f"ensemble.size={ensemble_config.size} leaves no member for {unused_name}.",
        )

    head_training = TrainingConfig(
        epochs=None,
        steps=head_steps,
        lr=head_lr,
        min_epochs=MIN_HEAD_EPOCHS,
        bootstrap=ensemble_config.bootstrap,
    )
    teachers: list[Teacher] = []
    partitions = setup.partition_members(len(network_specs))
    for partition, network_spec in zip(partitions, network_specs, strict=False):
        teacher_setup = replace(partition, network_spec=network_spec)
        if network_spec["name"] == CHARACTERS_ENTRY:
            teachers.append(CharacterSvmTeacher(teacher_setup))
        elif network_spec["tune"] == "head":
            teachers.append(FrozenBackboneTeacher(teacher_setup, head_training))
        else:
            teachers.append(FineTunedTeacher(teacher_setup))
    return Ensemble(setup.with_ensemble_config(backbones=entries), teachers)


def _list_backbone_entries(setup: TeacherSetup, default_backbones: Sequence[str]) -> Sequence[str]:
    """Return `ensemble.backbones`, or else `net.name`, or else those `default_backbones` that support the data."""
    if setup.ensemble_config.backbones:
        return setup.ensemble_config.backbones
    if setup.network_spec.get("name"):
        return [setup.network_spec["name"]]
    if CHARACTERS_ENTRY in default_backbones and not supports_character_svm(setup.data):
        return [entry for entry in default_backbones if entry != CHARACTERS_ENTRY]
    return list(default_backbones)


def _parse_backbone_entry(entry: str, base_spec: Mapping[str, Any]) -> NetworkSpec:
    """Return `base_spec` with the `name` and the `tune` mode of an `entry` of `ensemble.backbones`."""
    name, _, tune_mode = entry.rpartition(":")
    if tune_mode not in TUNE_MODES:
        name = entry
        tune_mode = base_spec.get("tune", "all")
    return {**base_spec, "name": name, "tune": tune_mode}


def _resolve_alternatives(
    network_specs: Sequence[NetworkSpec], data: PreparedData
) -> list[NetworkSpec]:
    """Resolve each name `A|B` in `network_specs` for the training `data`, and return the distinct results."""
    sample = data.training_inputs.sample
    resolved_specs = []
    for spec in network_specs:
        name = choose_backbone(data.input_kind, spec["name"].split("|"), sample)
        resolved_specs.append(spec | {"name": name})
    return _deduplicate_specs(resolved_specs)


def _deduplicate_specs(network_specs: Sequence[NetworkSpec]) -> list[NetworkSpec]:
    specs_by_digest = {compute_digest(spec): spec for spec in network_specs}
    return list(specs_by_digest.values())


class FineTunedTeacher(DeepEnsembleTeacher):
    """Members that are separately fine-tuned copies of one pretrained network."""

    def describe_members(self, member_count: int) -> str:
        return f"{member_count} fine-tuned {self.spec.architecture.spec['name']}"


class FrozenBackboneTeacher(Teacher):
    """Members that are small MLPs, or heads, on the cached embeddings of one frozen backbone.

    Args:
        setup: The configuration of these members, with the backbone as `network_spec`.
        training: The training configuration of the heads.
    """

    config_type = HeadMemberConfig
    unused_config_reason = (
        "heads train by teacher.head_steps and teacher.head_lr; it needs net.tune=all"
    )
    labels_augmented_inputs = False  # each view would cost a forward pass of the backbone
    is_single_model_baseline = True
    cache_directory: CacheDirectory

    def __init__(self, setup: TeacherSetup, training: TrainingConfig) -> None:
        super().__init__(setup)
        data = setup.data
        resources = setup.resources
        self.training = training
        self.hardware = resources.hardware
        self.method = data.task.build_member_method(self.config.loss)
        self.architecture = data.build_architecture(setup.network_spec, "net", self.method)
        self.shared_bytes = FLOAT32_BYTES * self.architecture.parameter_count

        self._backbone_key = CacheKey(
            "backbone",
            backbone=self.architecture.spec["backbone"],
            numerics=self.hardware.get_numerics(self.architecture.meta_model),
            version=STAGE_VERSIONS["outputs"],
        )
        callbacks = resources.callbacks.get_key_components()
        self.key = CacheKey(
            "heads",
            data=data.training_key,
            backbone=self._backbone_key,
            net=resolve_spec(HEAD_SPEC),
            training=training,
            loss=self.config.loss,
            seed=self.seed,
            callbacks=callbacks,
            validation=data.evaluation_key if callbacks else None,
            version=STAGE_VERSIONS["members"],
        )
        self.cache_directory = resources.cache.get_directory("members", self.key)

    def _load_network(self) -> PretrainedNetwork:
        network = self.architecture.build_network()
        assert isinstance(network, PretrainedNetwork)
        network.load_pretrained()
        return network

    @cached_property
    def _backbone(self) -> PretrainedNetwork:
        """The pretrained network on the device, in evaluation mode."""
        network = self._load_network()
        if self.hardware.choose_precision(network) == "bf16-mixed":
            # Autocast would convert the frozen weights again in every call.
            for module in network.modules():
                if isinstance(module, nn.Linear | nn.Conv2d):
                    module.to(torch.bfloat16)
        return network.eval().to(self.hardware.device)

    @torch.no_grad()
    def embed_inputs(self, inputs: Inputs) -> Tensor:
        """Return the embeddings [n, E] of raw `inputs` [n, ...] on the CPU, without using the cache."""
        with self.hardware.autocast(self._backbone):
            encode = self.architecture.input_kind.to(self.hardware.device)
            return self._backbone.encoder(encode(inputs)).cpu()

    def embed_source(self, source: Source) -> Tensor:
        """Return the embeddings [N, E] of `source`, and compute only those that are not cached."""
        cache_directory = self._get_embedding_directory(source)
        rows_per_entry = CHUNKS_PER_ENTRY * self.architecture.input_kind.get_chunk_size()
        blocks = torch.arange(len(source)).split(rows_per_entry)
        description = f"Embedding with {self.architecture.spec['name']}"

        embeddings = []
        with console.create_progress_bar(description, len(source)) as progress_bar:
            for block_index, row_indices in enumerate(blocks):
                compute_entry = partial(self._embed_rows, source, row_indices, progress_bar)
                entry = cache_directory.get_or_compute(str(block_index), compute_entry)
                embeddings.append(entry.tensors["embeddings"])
        return torch.cat(embeddings)

    def _embed_rows(
        self, source: Source, row_indices: Tensor, progress_bar: ProgressBar
    ) -> CacheEntry:
        batch_size = self.architecture.input_kind.get_chunk_size()
        if self.hardware.gpu_indices:
            batch_size *= GPU_CHUNKS_PER_CALL

        embeddings = []
        for inputs in source.iterate_batches(row_indices.split(batch_size)):
            embeddings.append(self.embed_inputs(inputs))
            progress_bar.update(len(inputs))
        return CacheEntry({"embeddings": torch.cat(embeddings)}, {})

    def _get_embedding_directory(self, source: Source) -> CacheDirectory:
        key = CacheKey("embeddings", backbone=self._backbone_key, source=source)
        return self._setup.resources.cache.get_directory("outputs", key)

    def _normalize_embeddings(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self._center) * self._gain

    def fit(self) -> None:
        """Train the heads as ordinary members, on a dataset whose inputs are the normalized embeddings."""
        setup = self._setup
        train_embeddings = self.embed_source(setup.data.training_inputs)
        self._center, self._gain = compute_center_and_gain(train_embeddings)
        data = self._prepare_embedding_data(train_embeddings)

        head_architecture = data.build_architecture(HEAD_SPEC, "net", self.method)
        group = ModelGroup(self.cache_directory, data)
        spec = TrainingSpec("member", head_architecture, self.method, self.training, self.seed)
        (self.members,) = train_models(
            spec, [group], setup.resources, self.size, setup.max_ensemble_size
        )
        self._heads = [head_architecture.restore_network(member.weights) for member in self.members]

    def _prepare_embedding_data(self, train_embeddings: Tensor) -> PreparedData:
        """Return the data with embeddings as inputs, and with neither scaling, augmentation nor auxiliary rows."""
        data = self._setup.data
        no_embeddings = train_embeddings[:0]
        train = replace(data.dataset.train, inputs=self._normalize_embeddings(train_embeddings))

        validation_inputs = data.evaluation_inputs.get("val")
        validation_embeddings = no_embeddings
        if validation_inputs:
            validation_embeddings = self.embed_source(validation_inputs)
        validation = replace(
            data.dataset.validation, inputs=self._normalize_embeddings(validation_embeddings)
        )

        dataset = Dataset(
            data.dataset.classes,
            train,
            validation,
            validation,
            split_index=data.dataset.split_index,
        )
        data_config = replace(data.config, scaling="none")
        return PreparedData(data_config, AugmentationConfig(), dataset, TensorSource(no_embeddings))

    @torch.no_grad()
    def _compute_head_outputs(self, member_index: int, embeddings: Tensor) -> Tensor:
        head = self._heads[member_index]
        outputs = head(self._normalize_embeddings(embeddings))
        variance_scale = self.members[member_index].variance_scale
        return self._setup.data.task.convert_member_outputs(self.method, outputs, variance_scale)

    def label(self, member: int, inputs: Inputs) -> Tensor:
        return self._compute_head_outputs(member, self.embed_inputs(inputs))

    def compute_member_outputs(self, member_indices: Sequence[int], inputs: Inputs) -> list[Tensor]:
        embeddings = self.embed_inputs(inputs)
        return [self._compute_head_outputs(index, embeddings) for index in member_indices]

    def compute_source_outputs(
        self, member_index: int, source: Source, augmentation_params: Tensor | None
    ) -> Tensor:
        return self._compute_head_outputs(member_index, self.embed_source(source))

    def iterate_source_outputs(
        self,
        member_indices: Sequence[int],
        source: Source,
        augmentation_params: Tensor | None,
        chunk_size: int,
    ) -> Iterator[list[Tensor]]:
        for embeddings in self.embed_source(source).split(chunk_size):
            yield [self._compute_head_outputs(index, embeddings) for index in member_indices]

    def can_warm_start(self, architecture: Architecture) -> bool:
        """Return whether `architecture` fine-tunes the same backbone."""
        if architecture.get_constructor() is not PretrainedNetwork:
            return False
        if architecture.spec.get("tune", "all") == "head":
            return False
        teacher_digest = compute_digest(self.architecture.spec["backbone"])
        return compute_digest(architecture.spec["backbone"]) == teacher_digest

    @torch.no_grad()
    def get_warm_start_weights(self) -> list[Weights]:
        """Return for each finite head the backbone's weights, with a linear layer that approximates that head.

        The layer is a ridge regression of the head's outputs on the training embeddings. This follows LP-FT (Kumar et
        al., 2022): with a random layer, the first epochs of fine-tuning would only relearn the head.
        """
        state = self._load_network().state_dict()
        backbone_weights = {
            name: weight for name, weight in state.items() if name.startswith("encoder.")
        }
        backbone_weights["centre"] = self._center
        backbone_weights["gain"] = self._gain

        embeddings = self.embed_source(self._setup.data.training_inputs)
        features = self._normalize_embeddings(embeddings)
        gram_matrix = features.T @ features + RIDGE_PENALTY * torch.eye(features.shape[1])

        warm_starts = []
        for head, member in zip(self._heads, self.members, strict=True):
            if not member.is_finite:
                continue
            outputs = head(features)
            bias = outputs.mean(0)
            weight = torch.linalg.solve(gram_matrix, features.T @ (outputs - bias)).T
            warm_starts.append(backbone_weights | {"head.weight": weight, "head.bias": bias})
        return warm_starts

    def estimate_durations(self, source_views: Sequence[SourceView]) -> dict[str, float]:
        """Return the seconds to train the missing heads and to embed `source_views`, or {} if that is negligible."""
        training_inputs = self._setup.data.training_inputs
        row_count = self._count_uncached_rows(source_views)
        multiplications_per_row = self.architecture.count_multiplications(training_inputs[:1])
        threshold = ESTIMATE_THRESHOLD_FRACTION * time_estimation.MIN_MULTIPLICATIONS_FOR_ESTIMATE
        if row_count * multiplications_per_row < threshold:
            return {}

        sample_size = min(self.architecture.input_kind.get_chunk_size(), MAX_TIMED_ROWS)
        sample = training_inputs[:sample_size]
        embed_sample = partial(self.embed_inputs, sample)
        sample_seconds = time_estimation.measure_min_seconds(embed_sample, self.hardware.device)
        seconds_per_row = sample_seconds / len(sample)

        head_paths = [self.cache_directory.get_entry_path(index) for index in range(self.size)]
        missing_head_count = sum(not path.exists() for path in head_paths)
        return {
            "members": SECONDS_PER_HEAD * missing_head_count,
            "labelling": row_count * seconds_per_row,
        }

    def _count_uncached_rows(self, source_views: Sequence[SourceView]) -> int:
        """Count the rows of the training inputs and of the distinct `source_views` that have no cached embeddings."""
        training_inputs = self._setup.data.training_inputs
        sources_by_id = {id(training_inputs): training_inputs}
        for source, _ in source_views:
            sources_by_id[id(source)] = source

        row_count = 0
        for source in sources_by_id.values():
            first_entry_path = self._get_embedding_directory(source).get_entry_path(0)
            if not first_entry_path.exists():
                row_count += len(source)
        return row_count

    def describe_members(self, member_count: int) -> str:
        return f"{console.format_count(member_count, 'head')} on {self.architecture.spec['name']}"
