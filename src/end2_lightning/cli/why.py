"""`end2 why KEY [KEY=VALUE ...]`: show which config files and overrides set a key."""

from dataclasses import asdict

from end2_lightning.cli.arguments import build_search_path_overrides, split_arguments
from end2_lightning.hydra_app.compose import compose_with_layers
from end2_lightning.hydra_app.errors import make_unknown_key_error
from end2_lightning.hydra_app.layers import ABSENT, get_nested_value, trace_key
from end2_lightning.utils import console
from end2_lightning.utils.errors import UserError


def explain_key(arguments: list[str]) -> None:
    """Print the value of a key, and then each source that sets it, in merge order.

    Args:
        arguments: The key, followed by overrides and optionally `--config-dir`.
    """
    if not arguments or "=" in arguments[0]:
        raise UserError(
            "why needs a key before any overrides, as in `end2 why model.lr data=mnist`.",
            code="missing_setting",
        )
    key = arguments[0]
    overrides, flags = split_arguments(arguments[1:])
    config, layers = compose_with_layers(overrides + build_search_path_overrides(flags))
    value = get_nested_value(asdict(config), key)
    if value is ABSENT:
        raise make_unknown_key_error(key)
    console.print_message(f"{key}={value}")
    for layer in trace_key(key, layers, overrides):
        console.print_message(f"  {layer.content!s:<12} {layer.source_name}")
