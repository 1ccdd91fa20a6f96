"""A renamed class, field or parameter must not change what is stored.

A field that is annotated with `StoredAs`, or has a pydantic alias, may be renamed freely. The other names here are
stored as they are. If a test fails, undo the rename or add an alias; never edit fixtures/v5/stored_names.json.
"""

import ast
import dataclasses
import importlib
import json
import pkgutil
from pathlib import Path
from typing import Annotated, get_origin

import pytest
import torch
from helpers import ROOT, raises_user_error
from torch import nn

import end2_lightning
from end2_lightning import Prediction, artifacts, load, registry
from end2_lightning.artifacts.bundle import BundleMetadata, read_bundle, write_bundle
from end2_lightning.artifacts.job_records import JobRecord, SweepRecord
from end2_lightning.artifacts.result_record import ResultRecord
from end2_lightning.artifacts.run_record import RunRecord
from end2_lightning.config import ExperimentConfig
from end2_lightning.data.augmentation import CORRUPTIONS
from end2_lightning.data.reader import Reader
from end2_lightning.deployment.evaluation_result import ReferenceMetrics
from end2_lightning.deployment.ood_detector import OODDetector
from end2_lightning.deployment.selective_prediction import DecisionRule
from end2_lightning.serving.predictor import OutputSignature
from end2_lightning.utils.diagnostics import Finding
from end2_lightning.utils.stored_names import (
    deserialize_record,
    get_stored_fields,
    serialize_record,
)

FIXTURES = ROOT / "tests" / "fixtures" / "v5"
TABLE_BUNDLE = FIXTURES / "runs" / "table" / "model"
BUNDLE_DIRECTORIES = [
    TABLE_BUNDLE,
    *sorted(path.parent for path in FIXTURES.glob("bundles/*/bundle.json")),
]
RELEASED_NAMES = json.loads((FIXTURES / "stored_names.json").read_text("utf-8"))
MODULE_NAMES = ["EnD2Module", "EnDModule", "IndividualModule", "PriorNetworkModule"]
# The constructor arguments of each network that needs no pretrained backbone. The fixtures' bundles cover the others.
NETWORK_ARGUMENTS = {
    "mlp": {"input_shape": (3,), "batch_norm": True, "depth": 2},
    "tabular": {"input_shape": (3,), "batch_norm": True, "depth": 2, "numbers": (0, 1)},
    "convnet": {"input_shape": (3, 8, 8), "widths": (2, 4)},
    "vgg16": {"input_shape": (3, 8, 8)},
    "resnet18": {"input_shape": (3, 8, 8)},
}
# Each is hashed into a seed, so changing one changes splits and results.
SEED_PURPOSES = {
    "train",
    "validation",
    "test",
    "ood",
    "holdout",
    "folds",
    "periods",
    "random split",
    "data.train_size",
    "auxiliary",
    "held-back auxiliary",
    "label noise",
    "noisy labels",
    "bootstrap",
    "probe",
    "importance",
    "order",
    "weights",
    "dropout",
    "places",
    "tree",
    "view",
    "flip",
    "zoom",
    "noise",
    "guard",
    "guard axes",
    "guard copies",
    "guard network",
    "stress test",
}


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def normalize_json(content):
    """Return `content` as it would be read from a file, with lists for tuples."""
    return json.loads(json.dumps(content))


def list_config_keys(config, prefix=""):
    """Return the dotted key of each field of the dataclass instance `config`, and of its sections."""
    keys = []
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            keys += list_config_keys(value, f"{prefix}{field.name}.")
        else:
            keys.append(prefix + field.name)
    return keys


def list_result_record_keys():
    """Return the set of stored keys of each `ResultRecord` class in the package `artifacts`."""
    key_sets = []
    for module_info in pkgutil.iter_modules(artifacts.__path__, f"{artifacts.__name__}."):
        for value in vars(importlib.import_module(module_info.name)).values():
            if isinstance(value, type) and issubclass(value, ResultRecord):
                fields = value.model_fields.items()
                stored_keys = {field.alias if field.alias else name for name, field in fields}
                key_sets.append(stored_keys)
    return key_sets


def list_unannotated_fields(record_type):
    """Return the fields without `StoredAs` of `record_type`, and of the records nested in it."""
    names = []
    for field in dataclasses.fields(record_type):
        if get_origin(field.type) is not Annotated:
            names.append(f"{record_type.__name__}.{field.name}")
    for field in get_stored_fields(record_type):
        if field.record_type is not None:
            names += list_unannotated_fields(field.record_type)
    return names


def test_every_stored_field_has_explicit_name():
    reader_types = [
        registry.import_target(name, "reader")
        for name in registry.REGISTERED
        if name.startswith("reader/")
    ]
    for record_type in [
        BundleMetadata,
        ReferenceMetrics,
        DecisionRule,
        OODDetector,
        OutputSignature,
        Finding,
        JobRecord,
        SweepRecord,
        *reader_types,
    ]:
        assert list_unannotated_fields(record_type) == []


@pytest.mark.parametrize("directory", BUNDLE_DIRECTORIES, ids=lambda path: path.name)
def test_bundle_round_trip_preserves_every_key_and_tensor(directory, tmp_path):
    stored = read_json(directory / "bundle.json")
    bundle = read_bundle(directory)

    write_bundle(tmp_path, bundle)
    # The checksum in bundle.json covers the tensors and their names.
    assert read_json(tmp_path / "bundle.json") == stored
    assert normalize_json(Reader.from_spec(stored["reader"]).to_spec()) == stored["reader"]
    reference_metrics = deserialize_record(ReferenceMetrics, stored["promise"])
    assert serialize_record(reference_metrics) == stored["promise"]
    detector_tensors = {
        name: tensor for name, tensor in bundle.ood_detector_state.items() if name != "ordinary"
    }
    detector = OODDetector.from_tensors(bundle.ood_detector_state)
    torch.testing.assert_close(detector.to_tensors(), detector_tensors, rtol=0, atol=0)


def test_decision_rule_round_trip_preserves_every_key():
    stored = read_json(FIXTURES / "bundles" / "table_accept" / "bundle.json")["decision"]
    assert serialize_record(deserialize_record(DecisionRule, stored)) == stored


def test_run_record_round_trip_preserves_every_key():
    stored = read_json(FIXTURES / "runs" / "table" / "run.json")
    assert normalize_json(RunRecord.from_json(stored).to_json()) == stored


def test_result_record_keys_are_unchanged():
    """result_record_keys.txt has a line for each record, and covers the optional keys that the fixture lacks."""
    actual_key_sets = list_result_record_keys()
    for line in Path(__file__).with_name("result_record_keys.txt").read_text("utf-8").splitlines():
        expected_keys = set(line.split())
        assert any(expected_keys <= keys for keys in actual_key_sets), line


@pytest.mark.parametrize(
    ("record_type", "path"), [(SweepRecord, "sweep/sweep.json"), (JobRecord, "sweep/0/job.json")]
)
def test_sweep_and_job_round_trips_preserve_every_key(record_type, path, tmp_path):
    source = FIXTURES / "runs" / path
    record_type.read(source.parent).write(tmp_path)
    assert read_json(tmp_path / source.name) == read_json(source)


@pytest.mark.parametrize(
    ("old_name", "new_name"),
    [
        ("distance.tightness", "distance.unknown"),
        ("distance.centre", None),
        ("distance.learned.power", None),
    ],
)
def test_unknown_or_missing_detector_tensor_raises(old_name, new_name, tmp_path):
    bundle = read_bundle(TABLE_BUNDLE)
    tensor = bundle.ood_detector_state.pop(old_name)
    if new_name is not None:
        bundle.ood_detector_state[new_name] = tensor
    write_bundle(tmp_path, bundle)
    with raises_user_error("corrupt_bundle"):
        load(tmp_path)


@pytest.mark.parametrize("name", RELEASED_NAMES["registered"])
def test_registered_name_resolves_in_both_directions(name):
    assert registry.get_registered_name(registry.import_target(name, name)) == name


def test_released_config_keys_exist():
    assert set(RELEASED_NAMES["settings"]) <= set(list_config_keys(ExperimentConfig()))


@pytest.mark.parametrize("name", RELEASED_NAMES["arguments"])
def test_component_arguments_in_cache_keys_are_unchanged(name):
    component = registry.import_target(name, name)
    assert sorted(registry.get_default_arguments(component)) == RELEASED_NAMES["arguments"][name]


@pytest.mark.parametrize("name", NETWORK_ARGUMENTS)
def test_network_state_dict_keys_are_unchanged(name):
    network = registry.import_target(name, "net")(output_size=2, **NETWORK_ARGUMENTS[name])
    assert list(network.state_dict()) == RELEASED_NAMES["state"][name]


@pytest.mark.parametrize("name", MODULE_NAMES)
def test_checkpoint_hyperparameters_are_unchanged(name):
    module = getattr(end2_lightning, name)(nn.Linear(2, 3), classes=3)
    assert sorted(module.hparams) == RELEASED_NAMES["hyperparameters"][name]


def test_prediction_field_names_are_unchanged():
    """The field names are part of the array names in predictions.npz."""
    assert [field.name for field in dataclasses.fields(Prediction)] == RELEASED_NAMES["prediction"]


def test_corruption_names_are_unchanged():
    """The corruption names are stored in shift.csv."""
    assert list(CORRUPTIONS) == ["noise", "blur", "contrast", "rotation"]


def test_seed_purposes_occur_in_source():
    strings = set()
    for path in (ROOT / "src" / "end2_lightning").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                strings.add(node.value)
    assert SEED_PURPOSES - strings == set()
