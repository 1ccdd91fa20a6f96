"""Read and write a saved model: its metadata in `bundle.json`, and its tensors in `weights.safetensors`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from torch import Tensor

from end2_lightning import registry
from end2_lightning.artifacts.language_files import find_language_model
from end2_lightning.artifacts.manifest import BUNDLE_METADATA_FILE, BUNDLE_WEIGHTS_FILE
from end2_lightning.artifacts.migrations.bundles import has_checksum, migrate_bundle_metadata
from end2_lightning.artifacts.run_directory import MODEL_DIRECTORY, RUN_RECORD_FILE
from end2_lightning.cache.keys import compute_digest
from end2_lightning.cache.store import DamagedFileError, read_entry, write_entry
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.file_io import write_json
from end2_lightning.utils.stored_names import (
    StoredAs,
    deserialize_record,
    get_stored_fields,
    serialize_record,
)

BUNDLE_FORMAT = 5
# The keys of bundle.json whose values are specs: a `_target_` to import, and its arguments.
COMPONENT_KEYS = ("net", "method", "kind", "reader")


@dataclass(frozen=True)
class BundleMetadata:
    """The content of bundle.json: all of a saved model except its tensors.

    Attributes:
        model_name: The model's `method` in results.csv.
        task: The name of the task.
        classes: The names of the classes, labels or targets.
        target_shift: The shift that standardizes a regression target.
        target_scale: The scale that standardizes it.
        method: The spec of the loss, which converts the network's outputs to predictions.
        network: The spec of the network.
        input_kind: The spec of the input encoding.
        reader: The spec of the reader of a user's inputs.
        output_size: The number of outputs of each network.
        network_count: The number of networks.
        variance_scales: The factor on each network's predicted variance.
        target_offset: The offset of a regression target.
        target_scalings: The shift, the scale and the offset of each of several targets.
        is_ensemble: Whether the networks are the members of an ensemble.
        has_fixed_dropout_masks: Whether the networks are MC dropout samples.
        temperature: The calibration temperature.
        ood_threshold: `is_ood` is true where the novelty exceeds this.
        false_alarm_rate: The false alarm rate that `ood_threshold` was fitted for.
        coverage: The target coverage of the prediction sets or intervals.
        conformal_score: An interval contains the targets whose conformal score is at most this.
        class_scores: A set contains the prediction, and each class whose conformal score is at most its entry here.
            With several targets, each has an entry in place of `conformal_score`.
        ood_detector: The layer whose features the OOD detector reads, and its reason texts. Without a detector, the
            novelty is the model's own uncertainty.
        miss_costs: The cost of missing each class. It is empty if the costs are equal.
        positive_class: The index of the positive one of two classes.
        decision_rule: A serialized `DecisionRule`.
        drift_reference: A serialized `DriftReference`.
        reference_metrics: The run's serialized `ReferenceMetrics`.
        label_format: The result of `get_label_format`.
    """

    model_name: Annotated[str, StoredAs("model")]
    task: Annotated[str, StoredAs("task")]
    classes: Annotated[list[Any], StoredAs("classes")]
    target_shift: Annotated[float, StoredAs("target_shift")]
    target_scale: Annotated[float, StoredAs("target_scale")]
    method: Annotated[dict[str, Any], StoredAs("method")]
    network: Annotated[dict[str, Any], StoredAs("net")]
    input_kind: Annotated[dict[str, Any], StoredAs("kind")]
    reader: Annotated[dict[str, Any], StoredAs("reader")]
    output_size: Annotated[int, StoredAs("output_size")]
    network_count: Annotated[int, StoredAs("networks")]
    variance_scales: Annotated[list[float], StoredAs("calibrations")]
    target_offset: Annotated[float, StoredAs("target_offset")] = 0.0
    target_scalings: Annotated[list[list[float]], StoredAs("target_scalings")] = field(
        default_factory=list
    )
    is_ensemble: Annotated[bool, StoredAs("combines")] = False
    has_fixed_dropout_masks: Annotated[bool, StoredAs("thinned")] = False
    temperature: Annotated[float, StoredAs("temperature")] = 1.0
    ood_threshold: Annotated[float, StoredAs("ood_threshold")] = 0.0
    false_alarm_rate: Annotated[float, StoredAs("false_alarm_rate")] = 0.0
    coverage: Annotated[float | None, StoredAs("coverage")] = None
    conformal_score: Annotated[float | None, StoredAs("conformal_score")] = None
    class_scores: Annotated[list[float] | None, StoredAs("class_scores")] = None
    ood_detector: Annotated[dict[str, Any] | None, StoredAs("guard")] = None
    miss_costs: Annotated[list[float], StoredAs("miss_costs")] = field(default_factory=list)
    positive_class: Annotated[int, StoredAs("positive_class")] = 1
    decision_rule: Annotated[dict[str, Any] | None, StoredAs("decision")] = None
    drift_reference: Annotated[dict[str, Any] | None, StoredAs("reference")] = None
    reference_metrics: Annotated[dict[str, Any] | None, StoredAs("promise")] = None
    label_format: Annotated[dict[str, Any], StoredAs("label_format")] = field(default_factory=dict)


@dataclass(frozen=True)
class Bundle:
    """A saved model in memory.

    Attributes:
        metadata: The content of bundle.json.
        network_weights: The state dict of each network.
        input_state: The fitted tensors of the input kind.
        ood_detector_state: The fitted tensors of the OOD detector.
        method_state: The tensors that the method fits after training, such as a Laplace posterior.
    """

    metadata: BundleMetadata
    network_weights: list[dict[str, Tensor]]
    input_state: dict[str, Tensor]
    ood_detector_state: dict[str, Tensor] = field(default_factory=dict)
    method_state: dict[str, Tensor] = field(default_factory=dict)

    def replace_metadata(self, **fields: Any) -> Bundle:
        """Return a copy in which these `fields` of the metadata are replaced."""
        return replace(self, metadata=replace(self.metadata, **fields))

    def count_weight_bytes(self) -> int:
        """Return the size of all networks' weights, in bytes."""
        byte_count = 0
        for weights in self.network_weights:
            byte_count += sum(tensor.nbytes for tensor in weights.values())
        return byte_count


def write_bundle(directory: Path, bundle: Bundle) -> None:
    """Write or replace both files of `bundle`. If a user named `directory`, call `check_bundle_directory` first.

    Raises:
        UserError: If a component has an argument that JSON cannot represent.
    """
    stored = serialize_record(bundle.metadata)
    for key in COMPONENT_KEYS:
        spec = stored[key]
        spec[registry.TARGET] = registry.get_registered_name(spec[registry.TARGET])
        _check_serializable(spec)

    tensors = _flatten_tensors(bundle)
    entry = write_entry(directory / BUNDLE_WEIGHTS_FILE, tensors, {"format": BUNDLE_FORMAT})
    checksum = _compute_checksum(stored, entry.tensors)
    write_json(
        directory / BUNDLE_METADATA_FILE, {"format": BUNDLE_FORMAT, **stored, "checksum": checksum}
    )


def _check_serializable(spec: Mapping[str, object]) -> None:
    """Raise `UserError` for an argument in `spec` that is not JSON. Omitting it would change the saved model."""
    for name, value in spec.items():
        try:
            json.dumps(value)
        except TypeError as error:
            raise UserError(
                f"The argument {name} of {spec[registry.TARGET]} cannot be saved; expected numbers, text, or lists "
                "of those.",
                code="unsupported_bundle",
            ) from error


def _flatten_tensors(bundle: Bundle) -> dict[str, Tensor]:
    """Return all tensors of `bundle`, each named `<prefix>/<name>`. A network's prefix is its index."""
    states = {
        "scaler": bundle.input_state,
        "guard": bundle.ood_detector_state,
        "method": bundle.method_state,
    }
    for index, weights in enumerate(bundle.network_weights):
        states[str(index)] = weights
    tensors = {}
    for prefix, state in states.items():
        for name, tensor in state.items():
            tensors[f"{prefix}/{name}"] = tensor
    return tensors


def _assemble_bundle(metadata: BundleMetadata, tensors: dict[str, Tensor]) -> Bundle:
    """Invert `_flatten_tensors`. Raise `ValueError` if `tensors` and `metadata` disagree on the network count."""
    states: dict[str, dict[str, Tensor]] = {}
    for path, tensor in tensors.items():
        prefix, _, name = path.partition("/")
        states.setdefault(prefix, {})[name] = tensor
    input_state = states.pop("scaler", {})
    ood_detector_state = states.pop("guard", {})
    method_state = states.pop("method", {})

    network_count = metadata.network_count
    if network_count == 0 or len(metadata.variance_scales) != network_count:
        raise ValueError(
            f"expected {network_count} > 0 variance scales, got {len(metadata.variance_scales)}"
        )
    if len(states) > network_count:  # a network without weights has no tensors
        raise ValueError(f"expected the weights of {network_count} networks, got {len(states)}")
    network_weights = [states.get(str(index), {}) for index in range(network_count)]
    return Bundle(metadata, network_weights, input_state, ood_detector_state, method_state)


def read_bundle(path: Path, trust: bool = True) -> Bundle:
    """Read a bundle of any released format.

    Args:
        path: The bundle's directory, or the directory of its run.
        trust: Whether the bundle may name components that are not built in.

    Raises:
        UserError: If there is no bundle at `path`, or it is damaged, too new or not trusted.
    """
    if find_language_model(path) is not None:
        raise UserError(
            f"{path} holds a language model, which this command does not support. Open it in Python, with "
            "end2_lightning.load.",
            code="unsupported_run_format",
        )
    directory = _find_bundle_directory(path)
    try:
        stored = json.loads((directory / BUNDLE_METADATA_FILE).read_bytes())
        bundle_format = stored.pop("format")
        if bundle_format > BUNDLE_FORMAT:
            raise UserError(
                f"{directory} has bundle format {bundle_format}, which is newer than {BUNDLE_FORMAT}. "
                "Upgrade end2-lightning.",
                code="newer_format",
            )
        checksum = stored.pop("checksum", None)
        migrated = migrate_bundle_metadata(stored, bundle_format)
        _check_keys(migrated, directory)
        if not trust:
            targets: list[str] = []
            for key in COMPONENT_KEYS:
                targets += registry.list_targets(migrated[key])
            registry.check_trusted(targets, path)

        entry = read_entry(directory / BUNDLE_WEIGHTS_FILE)
        is_modified = False
        if has_checksum(bundle_format):
            is_modified = checksum != _compute_checksum(stored, entry.tensors)
        if entry.metadata["format"] != bundle_format or is_modified:
            reason = f"{BUNDLE_METADATA_FILE} was changed, or belongs to other weights"
            raise make_corrupt_bundle_error(directory, reason)
        return _assemble_bundle(deserialize_record(BundleMetadata, migrated), entry.tensors)
    except (
        DamagedFileError,
        FileNotFoundError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
    ) as error:
        raise make_corrupt_bundle_error(
            directory, "its files are incomplete, or do not belong together"
        ) from error


def make_corrupt_bundle_error(directory: Path, reason: str) -> UserError:
    """Return the error for the bundle in `directory`, which cannot be used for this `reason`."""
    return UserError(
        f"{directory} is damaged: {reason}. "
        f"Copy {BUNDLE_METADATA_FILE} and {BUNDLE_WEIGHTS_FILE} again, or repeat the run.",
        code="corrupt_bundle",
    )


def _find_bundle_directory(path: Path) -> Path:
    """Return `path` if it is a bare bundle, or its `model/` subdirectory if it is a run."""
    model_directory = path / MODEL_DIRECTORY
    has_run_model = (model_directory / BUNDLE_METADATA_FILE).is_file()
    is_bundle = (path / BUNDLE_METADATA_FILE).is_file()
    if not is_bundle:
        if has_run_model:
            return model_directory
        raise UserError(
            f"{path} holds no {BUNDLE_METADATA_FILE}. Name a finished run's directory, or its model/ subdirectory.",
            code="run_not_found",
        )
    if has_run_model or (path / RUN_RECORD_FILE).is_file():
        raise UserError(
            f"{path} holds both a saved model and a run. Name {model_directory} for the run's model, "
            f"or move {BUNDLE_METADATA_FILE} and {BUNDLE_WEIGHTS_FILE} to a separate directory.",
            code="ambiguous_run",
        )
    return path


def _compute_checksum(stored: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    """Return a digest of the metadata `stored` and of `tensors`.

    It ignores each component's `_target_`, so that a user's own code can move. It treats 1 and 1.0 as equal, because a
    JSON tool may rewrite one as the other.
    """
    normalized = json.loads(json.dumps(stored), parse_int=float)
    for key in COMPONENT_KEYS:
        if key in normalized:
            normalized[key] = registry.get_arguments(normalized[key])
    return compute_digest(normalized, tensors)


def _check_keys(stored: dict[str, Any], directory: Path) -> None:
    """Raise `corrupt_bundle` if `stored` lacks a key of `BundleMetadata`, or has a value of the wrong type."""
    import pydantic  # slow to import, and only needed to read a bundle

    for stored_field in get_stored_fields(BundleMetadata):
        key = stored_field.stored_name
        if key not in stored:
            raise make_corrupt_bundle_error(
                directory, f"{BUNDLE_METADATA_FILE} lacks the key {key!r}"
            )
        try:
            pydantic.TypeAdapter(stored_field.annotation).validate_python(stored[key], strict=True)
        except pydantic.ValidationError as error:
            reason = f"{BUNDLE_METADATA_FILE} has a value of the wrong type for {key!r}"
            raise make_corrupt_bundle_error(directory, reason) from error
