"""Inspect the signatures of users' functions and classes without evaluating their annotations."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

# An annotation may name a type that is imported only under TYPE_CHECKING, and evaluating it raises NameError.
# Before Python 3.14, `inspect.signature` evaluates no annotations and has no `annotation_format` parameter.
_SIGNATURE_OPTIONS: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _SIGNATURE_OPTIONS["annotation_format"] = Format.FORWARDREF


def get_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of `function` by name. An undefined name in an annotation becomes a `ForwardRef`."""
    return inspect.signature(function, **_SIGNATURE_OPTIONS).parameters
