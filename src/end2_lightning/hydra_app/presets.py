"""Select the presets, or tuned settings, that apply to a run.

A config directory may have a file in tuned/ for each dataset. Each section of such a file is a preset, and its name
lists the choices for which it applies. conf/tuned/any_data.yaml describes the format.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigSource
from omegaconf import OmegaConf

from end2_lightning.utils.errors import UserError, find_closest_match

CONDITION_PATTERN = re.compile(r"(recipe|net|student_net|model|teacher|auxiliary)=([^\s=]+)")
#: The value in a condition for a group without a choice. Hydra interpolates such a group as "None".
NO_CHOICE = "null"


@dataclass(frozen=True)
class Preset:
    """One section of a file in tuned/.

    Attributes:
        source: The config directory of the file.
        file_name: The file's name, without its suffix.
        name: The section's conditions, such as `recipe=fast net=mlp`.
        content: The values that the section sets.
        parent_file_name: The value of `like`: the file whose section of the same name this one extends.
    """

    source: ConfigSource
    file_name: str
    name: str
    content: dict[str, Any]
    parent_file_name: str | None

    @property
    def source_name(self) -> str:
        """The file and the section, for messages."""
        path = format_config_path(self.source.full_path(), f"tuned/{self.file_name}")
        return f"{path}, section {self.name}"


#: The parsed built-in files, by directory and file name. Every job of a sweep is composed from the same ones.
_BUILT_IN_PRESETS: dict[tuple[str, str], dict[str, Preset]] = {}


def select_presets(sources: Sequence[ConfigSource], choices: Mapping[str, str]) -> list[Preset]:
    """Select the presets whose conditions hold.

    Args:
        sources: The config directories.
        choices: The choice of each config group, including `data`.

    Returns:
        The presets in merge order. Those with a condition on `model` come last.
    """
    choices = dict(choices)
    for group, choice in choices.items():
        if choice == "None":
            choices[group] = NO_CHOICE

    matching_presets = []
    for preset in _iterate_candidates(sources, choices["data"]):
        _check_conditions(preset, sources)
        conditions = parse_conditions(preset.name)
        if all(choices[group] in values for group, values in conditions.items()):
            matching_presets.append(preset)
    matching_presets.sort(key=lambda preset: "model" in parse_conditions(preset.name))

    selected_presets: list[Preset] = []
    for preset in matching_presets:
        selected_presets.extend(_expand_parents(preset, sources))
    return selected_presets


def parse_conditions(preset_name: str) -> dict[str, list[str]]:
    """Return the choices that `preset_name` allows, by config group.

    >>> parse_conditions("recipe=fast net=a,b")
    {'recipe': ['fast'], 'net': ['a', 'b']}
    """
    return {group: values.split(",") for group, values in CONDITION_PATTERN.findall(preset_name)}


def load_presets(source: ConfigSource, file_name: str) -> dict[str, Preset]:
    """Return the presets of `tuned/<file_name>.yaml` in `source` by name. A missing file has none."""
    if source.provider != "main":
        return _parse_presets(source, file_name)
    cache_key = (source.full_path(), file_name)
    if cache_key not in _BUILT_IN_PRESETS:
        _BUILT_IN_PRESETS[cache_key] = _parse_presets(source, file_name)
    return _BUILT_IN_PRESETS[cache_key]


def format_config_path(directory_url: str, config_path: str) -> str:
    """Return the file system path of `config_path` in the config directory at `directory_url`.

    >>> format_config_path("file:///my_conf", "model/mine")
    '/my_conf/model/mine.yaml'
    """
    directory = directory_url.removeprefix("file://")
    return f"{directory}/{config_path.removesuffix('.yaml')}.yaml"


def _iterate_candidates(sources: Sequence[ConfigSource], data_name: str) -> Iterator[Preset]:
    for file_name in ("any_data", data_name):
        for source in sources:
            yield from load_presets(source, file_name).values()


def _parse_presets(source: ConfigSource, file_name: str) -> dict[str, Preset]:
    config_path = f"tuned/{file_name}"
    if not source.is_config(config_path):
        return {}
    sections: Any = OmegaConf.to_container(source.load_config(config_path).config)
    presets = {}
    for name in sections:
        content = sections[name] if isinstance(sections, dict) else None
        conditions = str(name).split()
        is_valid_name = all(CONDITION_PATTERN.fullmatch(condition) for condition in conditions)
        if not isinstance(content, dict) or not is_valid_name:
            path = format_config_path(source.full_path(), config_path)
            raise UserError(
                f"{name} in {path} is not a section. Name each by choices of recipe, net, student_net, model, teacher "
                "or auxiliary, and put settings in it, as in `recipe=fast: {model: {lr: 0.01}}`.",
                code="invalid_tuned_config",
            )
        parent_file_name = content.pop("like", None)
        presets[name] = Preset(source, file_name, name, content, parent_file_name)
    return presets


def _check_conditions(preset: Preset, sources: Sequence[ConfigSource]) -> None:
    """Raise `UserError` if a condition names a choice that does not exist, because `preset` would never apply."""
    for group, values in parse_conditions(preset.name).items():
        group_sources = [source for source in sources if source.is_group(group)]
        for value in values:
            if value == NO_CHOICE:
                continue
            if any(source.is_config(f"{group}/{value}") for source in group_sources):
                continue
            valid_choices = []
            for source in group_sources:
                valid_choices += source.list(group, ObjectType.CONFIG)
            suggestion = find_closest_match(value, valid_choices)
            raise UserError(
                f"{preset.source_name}: there is no {group}={value}. Did you mean {suggestion}?",
                code="invalid_tuned_config",
            )


def _expand_parents(
    preset: Preset, sources: Sequence[ConfigSource], descendant_names: tuple[str, ...] = ()
) -> Iterator[Preset]:
    """Yield the presets that `preset` extends, and then `preset`. `descendant_names` detects cycles."""
    if preset.parent_file_name:
        descendant_names = (*descendant_names, preset.source_name)
        parents = []
        for source in sources:
            parent = load_presets(source, preset.parent_file_name).get(preset.name)
            if parent and parent.source_name not in descendant_names:
                parents.append(parent)
        if not parents:
            raise UserError(
                f"{preset.source_name} has like: {preset.parent_file_name}, which lacks this section. "
                "Set like to another tuned file that has it.",
                code="invalid_tuned_config",
            )
        for parent in parents:
            yield from _expand_parents(parent, sources, descendant_names)
    yield preset
