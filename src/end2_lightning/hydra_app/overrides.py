"""Read and quote `KEY=VALUE` overrides in Hydra's grammar."""

import os
import re
import shlex
from pathlib import Path
from typing import cast

from hydra.conf import HydraConf
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import OmegaConf

from end2_lightning.artifacts.manifest import INPUT_PATH_KEYS
from end2_lightning.utils.errors import UserError

DIRECTORY_KEYS = ("paths.data", "paths.cache")
OUTPUT_KEYS = ("hydra.run.dir", "hydra.sweep.dir")
#: The config groups and keys that do not affect the teacher.
STUDENT_GROUPS = ("model", "variant", "temperature", "auxiliary", "student_net", "repeats", "seed")
#: Each takes a list of names, or one name.
LIST_KEYS = ("data.drop", "data.categorical", "data.numeric", "data.missing", "logger.tags")
#: Their values are names of files or columns, which Hydra must parse as strings.
STRING_KEYS = (
    *INPUT_PATH_KEYS,
    *DIRECTORY_KEYS,
    *OUTPUT_KEYS,
    *LIST_KEYS,
    "data.target",
    "data.text",
    "data.group",
    "data.time",
    "data.weight",
    "data.sheet",
    "data.encoding",
    "data.timezone",
)
UNQUOTED_STRING_PATTERN = re.compile(r"[A-Za-z/.][A-Za-z0-9_/.-]*")
#: Hydra parses these as booleans and floats.
RESERVED_WORDS = ("true", "false", "nan", "inf")


def get_override_key(override: str) -> str:
    """Return the key that `override` sets.

    >>> get_override_key("+net.width=8")
    'net.width'
    """
    return override.partition("=")[0].lstrip("+~")


def get_cli_overrides(hydra_config: HydraConf) -> list[str]:
    """Return a job's command-line overrides, with their interpolations unresolved."""
    return cast(list[str], OmegaConf.to_container(hydra_config.overrides.task, resolve=False))


def normalize_override(override: str) -> str:
    """Rewrite `override` in Hydra's grammar: add the `+` of an experiment, and quote a file or column name.

    >>> normalize_override("data.target=2024")
    "data.target='2024'"
    """
    key, _, value = override.partition("=")
    if key == "experiment":
        return f"+{override}"
    if key == "decision.miss_cost" and value.startswith("{"):
        # Hydra's dicts cannot have a key such as >50K, so each dict is passed as a string.
        return re.sub(r"\{.*?\}(?=,\{|$)", lambda match: quote_string(match[0]), override)
    # A sweep would silently split the file name a,b.csv in two. `Path.exists` would raise for a long list.
    if key in INPUT_PATH_KEYS and "," in value and os.path.exists(Path(value).expanduser()):  # noqa: PTH110
        raise UserError(
            f"The comma in {override} would list two values. Quote it: {quote_for_shell(override)}",
            code="ambiguous_override",
        )
    if key in STRING_KEYS and _needs_quotes(value):
        return f"{key}={quote_string(value)}"
    return override


def quote_string(text: str) -> str:
    """Return `text` as a single-quoted string of Hydra's grammar."""
    return QuotedString(text, Quote.single).with_quotes()


def quote_for_shell(override: str) -> str:
    """Return the shell argument that passes the value of `override` literally, even with commas or `${…}`."""
    key, _, value = override.partition("=")
    if value.startswith("[") and value.endswith("]"):
        items = re.findall(r"""'[^']*'|"[^"]*"|[^,\s][^,]*""", value[1:-1])
        quoted_items = ",".join(_quote_literal(item) for item in items)
        return shlex.quote(f"{key}=[{quoted_items}]")
    return shlex.quote(f"{key}={_quote_literal(value)}")


def _needs_quotes(value: str) -> bool:
    """Return whether `value` is a plain name that Hydra would reject, or would not parse as a string."""
    if value in ("", "null"):
        return False
    uses_hydra_syntax = value[0] in "'\"[" or re.search(r"[,\\]|\$\{", value) is not None
    if uses_hydra_syntax:
        return False
    return value.lower() in RESERVED_WORDS or not UNQUOTED_STRING_PATTERN.fullmatch(value)


def _quote_literal(text: str) -> str:
    """Return `text` in double quotes, with its interpolations escaped."""
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    if is_quoted:
        text = text[1:-1]
    escaped_text = re.sub(r"(?<!\\)\$\{", r"\\${", text)
    return QuotedString(escaped_text, Quote.double).with_quotes()
