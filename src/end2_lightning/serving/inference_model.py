"""A bundle as one `nn.Module`. Evaluation, prediction and export all run it, so their outputs agree."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from end2_lightning import registry
from end2_lightning.artifacts.bundle import Bundle, BundleMetadata
from end2_lightning.data.input_kind import InputKind
from end2_lightning.data.reader import Reader
from end2_lightning.data.sources import Source, as_source
from end2_lightning.deployment.ood_detector import OODDetector, OODFeatures, mark_finite_predictions
from end2_lightning.deployment.ood_features import extract_ood_features
from end2_lightning.deployment.selective_prediction import DecisionRule
from end2_lightning.deployment.task_outputs import (
    ConformalThresholds,
    OutputColumns,
    create_output_codec,
)
from end2_lightning.losses.method import Method, get_method_spec
from end2_lightning.losses.prediction import Prediction, concatenate_predictions
from end2_lightning.models import layers
from end2_lightning.models.batched import Weights
from end2_lightning.models.factory import Architecture
from end2_lightning.models.features import (
    compute_features_and_outputs,
    find_feature_layer,
    forward_with_features,
    register_feature_hook,
)
from end2_lightning.tasks.base import Task, get_task_class
from end2_lightning.tasks.label_format import apply_label_format, get_label_format
from end2_lightning.utils.chunks import compute_chunk_size
from end2_lightning.utils.devices import CPU
from end2_lightning.utils.named_inputs import Inputs
from end2_lightning.utils.stored_names import deserialize_record

# The OOD detector's distance matrix for this many rows fits in the CPU cache.
MAX_ROWS_PER_CHUNK = 1024


def make_bundle(
    model_name: str,
    task: Task,
    input_kind: InputKind,
    method: Method,
    network_spec: Mapping[str, Any],
    networks: list[Weights],
    variance_scales: list[float],
) -> Bundle:
    """Package trained networks in the form in which they are evaluated and saved.

    Args:
        model_name: The name of the model in the results.
        task: The fitted task.
        input_kind: The fitted input encoding.
        method: The method that interprets the networks' outputs.
        network_spec: The configuration that all networks have in common.
        networks: The weights of each network.
        variance_scales: The calibration factor of each network.

    Returns:
        A bundle without an OOD detector or a decision rule.
    """
    metadata = BundleMetadata(
        model_name=model_name,
        task=task.name,
        classes=task.classes,
        target_shift=task.shift,
        target_scale=task.scale,
        target_offset=task.offset,
        target_scalings=task.target_scalings,
        miss_costs=task.miss_costs,
        positive_class=task.positive_class,
        label_format=get_label_format(task),
        method=get_method_spec(method),
        network=_remove_model_directory(network_spec),
        input_kind=input_kind.to_spec(),
        reader=input_kind.reader.to_spec(),
        output_size=method.output_size(len(task.classes)),
        network_count=len(networks),
        variance_scales=variance_scales,
    )
    return Bundle(metadata, networks, dict(input_kind.state))


def _remove_model_directory(network_spec: Mapping[str, Any]) -> dict[str, Any]:
    """Return `network_spec` without the path of a local pretrained model, which a saved network never reads."""
    spec = dict(network_spec)
    if "backbone" not in spec or "name" not in spec:
        return spec

    model_path = Path(spec["name"])
    if model_path.expanduser().is_dir():
        spec["name"] = model_path.name
    spec["backbone"] = _remove_source_paths(spec["backbone"])
    return spec


def _remove_source_paths(config: object) -> object:
    """Return the nested `config` without the key in which transformers records where a model was loaded from."""
    if not isinstance(config, dict):
        return config

    cleaned_config = {}
    for key, value in config.items():
        if key != "_name_or_path":
            cleaned_config[key] = _remove_source_paths(value)
    return cleaned_config


class InferenceModel(nn.Module):
    """Maps raw inputs [N, ...] to a calibrated `Prediction` in the targets' units. The networks run in float32.

    Args:
        bundle: The metadata and the tensors of the model.
        device: The device on which it runs.
    """

    def __init__(self, bundle: Bundle, device: torch.device = CPU) -> None:
        super().__init__()
        metadata = bundle.metadata
        self.bundle = bundle
        self.metadata = metadata

        self.task = restore_bundle_task(metadata)
        self.output_codec = create_output_codec(self.task)
        self.conformal_thresholds = ConformalThresholds(
            metadata.conformal_score, metadata.class_scores
        )
        self.decision_rule: DecisionRule | None = None
        if metadata.decision_rule:
            self.decision_rule = deserialize_record(DecisionRule, metadata.decision_rule)
        self.method: Method = registry.instantiate_spec(metadata.method, "model")

        input_kind = _restore_input_kind(bundle)
        self.input_kind: InputKind = input_kind.to(device)
        self.networks = _restore_networks(bundle, input_kind, device)
        self.eval()
        self.requires_grad_(False)

        self.variance_scales = torch.tensor(
            metadata.variance_scales, dtype=torch.float64, device=device
        )
        self.ood_threshold = self.variance_scales.new_tensor(metadata.ood_threshold)
        self.ood_detector_tensors = _move_tensors(bundle.ood_detector_state, device)
        self.ood_detector: OODDetector | None = None
        self.feature_layer: str | None = None
        if metadata.ood_detector:
            self.ood_detector = OODDetector.from_tensors(self.ood_detector_tensors)
            self.feature_layer = metadata.ood_detector["feature_layer"]
        if self.feature_layer is not None:
            register_feature_hook(self.networks[0], self.feature_layer)

        self.method_tensors = _move_tensors(bundle.method_state, device)
        if self.method_tensors:
            self._hook_last_linear_layer(self.input_kind.make_dummy_batch(1))

    def _hook_last_linear_layer(self, encoded_inputs: Inputs) -> str | None:
        """Register the feature hook on the first network, and return its layer's name, or None if there is none."""
        layer_name = find_feature_layer(self.networks[0], encoded_inputs)
        if layer_name is not None:
            register_feature_hook(self.networks[0], layer_name)
        return layer_name

    def _split_for_device(self, inputs: Tensor | Source) -> Iterator[Inputs]:
        chunk_size = self.input_kind.get_chunk_size(self.input_kind.device)
        # A prediction has several float64 temporaries for each output.
        max_row_count = compute_chunk_size(self.metadata.output_size)
        return as_source(inputs).split(min(chunk_size, max_row_count))

    def fit_method_tensors(self, train_inputs: Tensor | Source) -> Bundle:
        """Return the bundle with the tensors that `Method.finish` fits to the raw `train_inputs`, if it fits any."""
        if not self.method.uses_features:
            return self.bundle

        network = self.networks[0]
        chunks = self._split_for_device(train_inputs)
        batches = (compute_features_and_outputs(network, self.input_kind(raw)) for raw in chunks)
        tensors = self.method.finish(batches)
        method_state = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        return replace(self.bundle, method_state=method_state)

    def enable_feature_extraction(self, sample: Inputs) -> None:
        """Set `feature_layer` to the first network's last linear layer, found by running the raw inputs `sample`."""
        self.feature_layer = self._hook_last_linear_layer(self.input_kind(sample))

    def forward(self, raw: Inputs) -> Prediction:
        """Predict for one chunk of `raw` inputs, on the model's device."""
        prediction, _ = self.predict_with_features(raw)
        return prediction

    def predict_with_features(self, raw: Inputs) -> tuple[Prediction, Tensor | None]:
        """Run the networks once on one chunk of inputs.

        Args:
            raw: Raw inputs [N, ...].

        Returns:
            The prediction, and the input [N, E] of the first network's `feature_layer`, or None if that is not set.
        """
        inputs = self.input_kind(raw)
        first_network, *other_networks = self.networks
        first_outputs, features = forward_with_features(first_network, inputs)
        other_outputs = [network(inputs) for network in other_networks]
        outputs = torch.stack([first_outputs, *other_outputs], 1).double()

        prediction = self._build_prediction(outputs, features)
        if self.feature_layer is None:
            return prediction, None
        return prediction, features

    def _build_prediction(self, outputs: Tensor, features: Tensor | None) -> Prediction:
        """Convert the `outputs` [N, M, O] of M networks to a calibrated prediction in the targets' units."""
        if self.metadata.is_ensemble:
            member_outputs = self.task.convert_member_outputs(
                self.method, outputs, self.variance_scales
            )
            prediction = self.task.predict_ensemble(member_outputs)
        elif self.method_tensors:
            assert features is not None
            prediction = self.method.predict_finished(
                outputs[:, 0], features.double(), self.method_tensors
            )
        else:
            prediction = self.method.predict(outputs[:, 0])
            prediction = self.task.apply_temperature(prediction, self.metadata.variance_scales[0])

        prediction = self.task.restore_units(prediction)
        return self.task.apply_temperature(prediction, self.metadata.temperature)

    @torch.no_grad()
    def predict(self, inputs: Tensor | Source) -> Prediction:
        """Predict for raw `inputs` of any length. The result is copied to the CPU once, at the end."""
        predictions = [self(chunk) for chunk in self._split_for_device(inputs)]
        return concatenate_predictions(predictions).map(Tensor.cpu)

    def predict_with_ood_features(
        self,
        raw: Inputs,
        missing_mask: Tensor | None = None,
    ) -> tuple[Prediction, OODFeatures]:
        """Return the prediction and the OOD detector's inputs for `raw` [N, ...] and its `missing_mask` [N, C]."""
        prediction, hidden_features = self.predict_with_features(raw)
        extracted_features = extract_ood_features(self.input_kind, raw, hidden_features)
        uncertainty = prediction.get_knowledge_or_total()
        return prediction, OODFeatures(*extracted_features, uncertainty, missing_mask)

    def compute_chunk_outputs(
        self, raw: Inputs, missing_mask: Tensor | None = None
    ) -> OutputColumns:
        """Compute the output columns of `Predictor.predict` for one chunk. `torch.export` can trace this method.

        Args:
            raw: Raw inputs [N, ...].
            missing_mask: Marks the missing values [N, C], if the inputs can have any.

        Returns:
            Tensors [N] or [N, K] by name, with classes and OOD reasons as indices.
        """
        if self.ood_detector is None:
            prediction = self(raw)
            is_ood = prediction.get_knowledge_or_total() > self.ood_threshold
            return self.output_codec.encode(prediction, is_ood, self.conformal_thresholds, {})

        prediction, ood_features = self.predict_with_ood_features(raw, missing_mask)
        is_finite = mark_finite_predictions(prediction)
        ood_columns = self.ood_detector(ood_features, is_finite, self.ood_threshold)

        columns = self.output_codec.encode(
            prediction,
            ood_columns["is_ood"],
            self.conformal_thresholds,
            self.ood_detector_tensors,
        )
        columns |= ood_columns
        if self.decision_rule is not None:
            columns["accept"] = self.decision_rule.compute_accept_mask(self.task, columns)
        return columns

    @torch.no_grad()
    def compute_outputs(self, inputs: Inputs, missing_mask: Tensor | None = None) -> OutputColumns:
        """Apply `compute_chunk_outputs` to raw `inputs` of any length and their `missing_mask`."""
        chunks = []
        for row_slice in self.iterate_chunks(inputs):
            chunk_mask = None if missing_mask is None else missing_mask[row_slice]
            chunks.append(self.compute_chunk_outputs(inputs[row_slice], chunk_mask))
        if len(chunks) == 1:
            return chunks[0]

        columns = {}
        for name in chunks[0]:
            columns[name] = torch.cat([chunk[name] for chunk in chunks])
        return columns

    def iterate_chunks(self, inputs: Inputs) -> Iterator[slice]:
        """Yield the row slice of each chunk of `inputs`. Empty inputs have one empty chunk."""
        chunk_size = min(self.input_kind.get_chunk_size(), MAX_ROWS_PER_CHUNK)
        stop = max(len(inputs), 1)
        for start in range(0, stop, chunk_size):
            yield slice(start, start + chunk_size)


def restore_bundle_task(metadata: BundleMetadata) -> Task:
    """Return the fitted task of the model with this `metadata`."""
    task_class = get_task_class(metadata.task)
    task = task_class(
        classes=metadata.classes,
        shift=metadata.target_shift,
        scale=metadata.target_scale,
        offset=metadata.target_offset,
        miss_costs=metadata.miss_costs,
        positive_class=metadata.positive_class,
        target_scalings=metadata.target_scalings,
    )
    return apply_label_format(task, **metadata.label_format)


def _restore_input_kind(bundle: Bundle) -> InputKind:
    metadata = bundle.metadata
    spec = {
        **metadata.input_kind,
        "reader": Reader.from_spec(metadata.reader),
        "state": bundle.input_state,
    }
    input_kind = registry.instantiate_spec(spec, "kind")
    return input_kind.adapt_to_network(metadata.network)


def _restore_networks(bundle: Bundle, input_kind: InputKind, device: torch.device) -> nn.ModuleList:
    metadata = bundle.metadata
    architecture = Architecture(metadata.network, input_kind, metadata.output_size)
    networks = nn.ModuleList()
    for weights in bundle.network_weights:
        network = architecture.build_network()
        if metadata.has_fixed_dropout_masks:
            # This creates the mask buffers, which `weights` then overwrites.
            dummy_batch = architecture.input_kind.make_dummy_batch(1)
            network = layers.fix_dropout_masks(network, dummy_batch, 0)
        network.load_state_dict(weights)
        networks.append(network.to(device).float())
    return networks


def _move_tensors(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    return {name: tensor.to(device) for name, tensor in tensors.items()}
