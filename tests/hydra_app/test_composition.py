"""Config composition: the merge order, a user's config files, the presets, and the patches of Hydra."""

import re
import sys
from dataclasses import dataclass, field, fields, is_dataclass, make_dataclass
from operator import attrgetter

import hydra
import pytest
from helpers import ROOT, TINY
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from omegaconf import OmegaConf

from end2_lightning.config import ExperimentConfig
from end2_lightning.hydra_app import get_config_directory, list_group_choices, schema, validation
from end2_lightning.hydra_app.presets import load_presets, parse_conditions

GROUPS = [
    "model",
    "data",
    "net",
    "student_net",
    "temperature",
    "recipe",
    "trainer",
    "logger",
    "variant",
]
#: The choices that are valid only with other data than the default.
REQUIRED_OVERRIDES = {
    "net=lora": ["data=language"],
    "recipe=gpu": ["data=cifar10"],
    "recipe=gpu_large": ["data=cifar10"],
}
CUSTOM_MODEL_FILES = {"model/mine": "{name: mine, _target_: end2, lr: 0.5, epochs: 3}"}


def run_with_user_files(workspace, files, *arguments):
    """Write `files`, which are YAML texts by config path, into my_conf/, and run the command with that directory."""
    for config_path, text in files.items():
        path = workspace.directory / "my_conf" / f"{config_path}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return workspace.run_command(*arguments, "--config-dir", "my_conf")


def compose_with_user_files(workspace, files, *overrides):
    run = run_with_user_files(workspace, files, *overrides, "--cfg=job")
    assert run.exit_code == 0
    assert run.stderr == ""
    return OmegaConf.create(run.stdout)


@pytest.mark.parametrize("group", GROUPS)
def test_group_choices_compose_to_distinct_configs(workspace, group):
    choices = list_group_choices(group)
    distinct_configs = set()
    for choice in choices:
        override = f"{group}={choice}"
        config = workspace.compose_config(override, *REQUIRED_OVERRIDES.get(override, []))
        distinct_configs.add(repr(config))
    assert len(choices) >= 2
    assert len(distinct_configs) == len(choices)


@pytest.mark.parametrize(
    ("overrides", "key", "expected"),
    [
        ("data=cifar10 net=mlp", "ensemble.optimizer", "adamw"),
        ("data=cifar10 temperature=annealed", "temperature.initial", 3),
        ("recipe=paper model.epochs=7", "model.epochs", 7),
        ("variant=end2_aux20", "auxiliary.size", 20),
        ("variant=end2_aux_annealed temperature.initial=4", "temperature.initial", 4),
        ("variant=end2_aux auxiliary=none", "auxiliary.source", "none"),
        ("variant=end2_aux20 auxiliary=full", "auxiliary.size", None),
        ("variant=end2_aux_annealed temperature=constant", "temperature.initial", 1),
        ("variant=end2 auxiliary=synthetic", "auxiliary.size", 0),
        ("variant=end2 auxiliary.size=50", "auxiliary.source", "none"),
        ("data=cifar10 model=individual", "model.epochs", 21),
        ("+experiment=spiral repeats=2", "repeats", 2),
    ],
)
def test_later_layer_overrides_earlier_layer(workspace, overrides, key, expected):
    config = workspace.compose_config(*overrides.split())
    assert attrgetter(key)(config) == expected


@pytest.mark.parametrize("override", ["data=cifar10", "+experiment=three_class"])
def test_image_dataset_selects_convnet(workspace, override):
    assert workspace.compose_config(override).net["_target_"] == "convnet"


def test_preset_applies_only_to_its_network(workspace):
    config = workspace.compose_config("data=cifar10", "model=individual", "net=resnet18")
    assert config.model.epochs > 12


def test_student_network_inherits_net_options(workspace):
    config = workspace.compose_config("model=mc_dropout", "net.dropout=0.3")
    assert config.get_student_network_spec()["dropout"] == 0.3
    config = workspace.compose_config("data=mnist", "student_net=mlp")
    assert config.get_student_network_spec()["width"] == 200


def test_student_network_of_other_class_inherits_no_options(workspace):
    config = workspace.compose_config("model=mc_dropout", "student_net._target_=my.Net")
    assert config.get_student_network_spec() == {"_target_": "my.Net"}
    config = workspace.compose_config("data=photos", "data.path=photos", "student_net=convnet")
    assert config.get_student_network_spec() == {"_target_": "convnet"}


def test_user_model_file_overrides_presets(workspace):
    model = compose_with_user_files(workspace, CUSTOM_MODEL_FILES, "model=mine").model
    assert model.lr == 0.5
    assert model.epochs == 3
    assert model.batch_size == 400

    config = compose_with_user_files(workspace, CUSTOM_MODEL_FILES, "model=mine", "model.lr=0.7")
    assert config.model.lr == 0.7
    derived_files = {"model/derived": "{defaults: [mine], name: derived}"}
    config = compose_with_user_files(workspace, derived_files, "model=derived")
    assert config.model.lr == 0.5
    config = workspace.compose_config(
        "model=mine", f"hydra.searchpath=[file://{workspace.directory}/my_conf]"
    )
    assert config.model.lr == 0.5


def test_user_data_file_overrides_presets(workspace):
    files = {"data/wide": "# @package _global_\n{defaults: [cifar10], ensemble: {epochs: 1}}"}
    config = compose_with_user_files(workspace, files, "data=wide")
    assert config.ensemble.epochs == 1


@pytest.mark.parametrize(
    "data", ["spiral", "mnist", "cifar10", "cifar100", "cifar10_3class", "table", "photos"]
)
def test_custom_method_gets_training_config_of_default_method(workspace, data):
    files = {"model/new": "{name: new, _target_: my.Method}"}
    custom_config = compose_with_user_files(workspace, files, f"data={data}", "model=new")
    default_config = compose_with_user_files(workspace, files, f"data={data}", "model=end2_matched")
    for config in (custom_config, default_config):
        config.model.update(name=None, _target_=None, options={})
    assert custom_config == default_config


def test_shadowed_built_in_file_raises_only_if_selected(workspace):
    files = {"model/end": "{name: end, _target_: my.Method}"}
    run = run_with_user_files(workspace, files, "model=end")
    assert "my_conf/model/end.yaml" in run.assert_user_error("shadowed_config")
    assert compose_with_user_files(workspace, files).model.name == "end2_matched"


def test_user_presets_apply_to_their_dataset(workspace):
    files = CUSTOM_MODEL_FILES | {
        "data/custom": "{name: custom, _target_: my.load}",
        "tuned/custom": "recipe=fast: {like: spiral, model: {epochs: 7}}\nmodel=end: {model: {lr: 0.25}}",
        "tuned/cifar10": "recipe=fast: {model: {epochs: 2}}",
    }
    model = compose_with_user_files(workspace, files, "data=custom", "model=mine").model
    assert model.lr == 0.5
    assert model.epochs == 7
    assert model.batch_size == 400

    model = compose_with_user_files(workspace, files, "data=custom", "model=end").model
    assert model.lr == 0.25

    model = compose_with_user_files(workspace, files, "data=cifar10").model
    assert model.epochs == 2
    assert model.lr == 0.008


@pytest.mark.parametrize(
    ("presets_yaml", "code", "expected_text"),
    [
        ("model: {lr: 0.1}", "invalid_tuned_config", "recipe=fast"),
        ("modle=end: {model: {lr: 0.1}}", "invalid_tuned_config", "recipe=fast"),
        ("model=end3: {model: {lr: 0.1}}", "invalid_tuned_config", "end3"),
        ("recipe=fast: {like: nothing}", "invalid_tuned_config", "nothing"),
        ("recipe=fast: 3", "invalid_tuned_config", "recipe=fast"),
        ("recipe=fast: {model: {lrr: 0.1}}", "unknown_setting", "model.lrr"),
    ],
)
def test_invalid_user_preset_raises(workspace, presets_yaml, code, expected_text):
    run = run_with_user_files(workspace, {"tuned/spiral": presets_yaml}, *TINY)
    assert expected_text in run.assert_user_error(code)


def test_why_lists_layers_in_merge_order(workspace):
    run = run_with_user_files(
        workspace, CUSTOM_MODEL_FILES, "why", "model.lr", "model=mine", "model.lr=0.7"
    )
    first_line, *layer_lines = run.stdout.splitlines()
    assert first_line == "model.lr=0.7"
    expected_layers = [
        ("0.003", "the default"),
        ("0.02", "conf/tuned/spiral.yaml, section recipe=fast"),
        ("0.5", "my_conf/model/mine.yaml"),
        ("0.7", "command line"),
    ]
    for line, (expected_value, expected_source) in zip(layer_lines, expected_layers, strict=True):
        assert line.split()[0] == expected_value
        assert line.endswith(expected_source)


def test_why_raises_on_unknown_or_missing_key(workspace):
    result = workspace.run_command("why", "model.lrr")
    assert "model.lr?" in result.assert_user_error("unknown_setting")

    result = workspace.run_command("why")
    assert "end2 why model.lr" in result.assert_user_error("missing_setting")


def test_paper_recipe_matches_publication(workspace):
    config = workspace.compose_config("recipe=paper", "model=end2")
    assert config.net["width"] == 64
    assert config.net["depth"] == 4
    assert config.net["activation"] == "relu"
    assert config.net["init"] == "glorot"
    assert config.ensemble.size == 100
    assert config.ensemble.epochs == 85
    assert config.model.epochs == 500
    assert config.model.lr == 1e-3
    assert config.model.batch_size == 32
    assert config.model.smoothing == 1e-4
    assert config.data.scaling == "none"


@pytest.mark.parametrize("file_name", list_group_choices("tuned"))
def test_built_in_presets_name_existing_choices(file_name):
    assert file_name in ("any_data", *list_group_choices("data"))
    source = FileConfigSource("main", f"file://{get_config_directory()}")
    for name, preset in load_presets(source, file_name).items():
        if preset.parent_file_name:
            assert name in load_presets(source, preset.parent_file_name)
        for group, choices in parse_conditions(name).items():
            assert set(choices) <= {*list_group_choices(group), "null"}, name


def make_frozen_dataclass(cls):
    """Return a frozen copy of the dataclass `cls`, whose nested dataclasses are frozen too."""
    field_specs = []
    for original in fields(cls):
        if is_dataclass(original.type):
            field_type = make_frozen_dataclass(original.type)
            copied_field = field(default_factory=field_type)
        else:
            field_type = original.type
            copied_field = field(
                default=original.default,
                default_factory=original.default_factory,
                metadata=original.metadata,
            )
        field_specs.append((original.name, field_type, copied_field))
    attributes = vars(cls).items()
    properties = {name: value for name, value in attributes if isinstance(value, property)}
    return make_dataclass(cls.__name__, field_specs, namespace=properties, frozen=True)


def test_overrides_apply_to_frozen_dataclasses(workspace, monkeypatch):
    uncached_get_schema = schema.get_schema.__wrapped__
    monkeypatch.setattr(schema, "ExperimentConfig", make_frozen_dataclass(ExperimentConfig))
    monkeypatch.setattr(schema, "get_schema", uncached_get_schema)
    monkeypatch.setattr(validation, "get_schema", uncached_get_schema)

    config = workspace.compose_config(
        "ensemble.size=7", "data.drop=id", "data.path=a.csv", "net._target_=my.Net"
    )
    assert config.ensemble.size == 7
    assert config.data.drop == ["id"]
    assert config.net == {"_target_": "my.Net"}
    assert config.data.path == str(workspace.directory / "a.csv")


def test_open_sections_accept_new_keys_without_plus(workspace):
    config = workspace.compose_config(
        "teacher.depth=3", "callbacks.stop._target_=my.Stop", "callbacks.stop.patience=2"
    )
    assert config.teacher["depth"] == 3
    assert config.callbacks == {"stop": {"_target_": "my.Stop", "patience": 2}}


def test_compose_config_preserves_enclosing_hydra_app(workspace, monkeypatch):
    @dataclass
    class UserConfig:
        value: int = 42

    store = ConfigStore.instance()
    monkeypatch.setattr(store, "repo", dict(store.repo))
    store.store("config", UserConfig)
    GlobalHydra.instance().clear()

    def get_hydra_state():
        return dict(Singleton._instances), set(store.repo), hydra.version.getbase()

    with hydra.initialize(version_base="1.2"):
        OmegaConf.clear_resolver("python_version")
        expected_state = get_hydra_state()
        assert workspace.compose_config("data=mnist").net["width"] == 200
        assert get_hydra_state() == expected_state
        assert not OmegaConf.has_resolver("python_version")
        assert hydra.compose("config") == {"value": 42}


@pytest.mark.parametrize("has_plugins", [True, False])
def test_grid_sweeper_launches_same_jobs_as_basic_sweeper(workspace, monkeypatch, has_plugins):
    job_configs = []

    def record_job(config):
        job_configs.append(OmegaConf.to_yaml(config))

    monkeypatch.setattr("end2_lightning.cli.launch.run_hydra_job", record_job)
    Plugins.instance()
    if not has_plugins:
        monkeypatch.delitem(sys.modules, "hydra_plugins", raising=False)

    overrides = [
        "+experiment=temperature_ablation",
        "temperature.initial=range(2,4)",
        "hydra.sweeper.max_batch_size=1",
        "data.target='a,b'",
    ]
    assert workspace.run_command(*overrides).exit_code == 0
    assert workspace.run_command(*overrides, "hydra/sweeper=basic").exit_code == 0
    assert job_configs[:2] == job_configs[2:]
    assert len(set(job_configs)) == 2


def test_reference_documents_every_config_key():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    # The first table has the keys that `ensemble` and `model` have in common, without their section.
    _, _, keys_section = reference.partition("## Keys")
    common_keys_table, _, _ = keys_section.partition("The other keys")
    config = ExperimentConfig()
    for section_field in fields(config):
        section_name = section_field.name
        section = getattr(config, section_name)
        if not is_dataclass(section):
            assert re.search(rf"[`+]{section_name}[`.]", reference), section_name
            continue
        for key_field in fields(section):
            key = f"{section_name}.{key_field.name}"
            has_common_keys = section_name in ("ensemble", "model")
            is_common = has_common_keys and f"`{key_field.name}`" in common_keys_table
            assert is_common or f"`{key}`" in reference, key
