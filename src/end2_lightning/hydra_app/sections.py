"""Override one section of a finished run's config, without composing the others."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from end2_lightning.hydra_app.validation import validate_section
from end2_lightning.utils.errors import UserError


def override_section[Section](
    section: Section, section_name: str, texts: Mapping[str, str]
) -> Section:
    """Return a validated copy of a config dataclass, with the values from a command line.

    Args:
        section: The current values.
        section_name: The section's key, such as `decision`.
        texts: The unparsed values by full key, such as `decision.max_error`. Other sections' keys are ignored.

    Raises:
        UserError: If a value is invalid.
    """
    dataclass_instance: Any = section
    values = {}
    for field in fields(dataclass_instance):
        key = f"{section_name}.{field.name}"
        if key in texts:
            values[field.name] = _parse_value(type(section), key, texts[key])
    return validate_section(replace(dataclass_instance, **values), "", f"{section_name}.")


def _parse_value(section_class: type, key: str, text: str) -> object:
    """Convert `text` to the type of the field `key` of `section_class`."""
    if key == "decision.miss_cost" and text.startswith("{"):
        return text  # its class names need not be valid YAML, so `validate_section` parses it
    name = key.rpartition(".")[2]
    try:
        override = OmegaConf.from_dotlist([f"{name}={text}"])
        merged_section = OmegaConf.merge(OmegaConf.structured(section_class), override)
        return getattr(OmegaConf.to_object(merged_section), name)
    except (OmegaConfBaseException, yaml.YAMLError) as error:
        default = getattr(section_class, name)
        expected = "true or false" if isinstance(default, bool) else "a number"
        raise UserError(
            f"{key}={text} is not valid. Expected {expected}.", code="invalid_value"
        ) from error
