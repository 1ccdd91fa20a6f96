"""Decompose the operators that ONNX lacks, or computes only in float32, into operators that it has in float64."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Each function is approximated at `x + shift`, and brought back to `x` by its recurrence.
LGAMMA_SHIFT = 6
# Single-row latency depends on the operator count, not on tensor size, so a large shift is faster than a long series.
DIGAMMA_SHIFT = 40
ADDITIVE_FUNCTION_NAMES = ("add", "sub", "__add__", "__sub__")


def _add_integer_offsets(x: Tensor, count: int) -> Tensor:
    """Return x, x + 1, ..., x + count - 1 along a new last axis, [..., count]."""
    return x.unsqueeze(-1) + torch.arange(count, dtype=x.dtype)


def digamma(x: Tensor) -> Tensor:
    """Return ψ(x) for x > 0 to within 3·10⁻⁹, from ψ(y + ½) ≈ ln(y + 1 / 24y) and ψ(x + 1) = ψ(x) + 1 / x."""
    y = x + (DIGAMMA_SHIFT - 0.5)
    shifted_digamma = (y + (24 * y).reciprocal()).log()
    recurrence_terms = _add_integer_offsets(x, DIGAMMA_SHIFT).reciprocal()
    return shifted_digamma - recurrence_terms.sum(-1)


def lgamma(x: Tensor) -> Tensor:
    """Return ln Γ(x) for x > 0, from Stirling's series at `x + LGAMMA_SHIFT` and Γ(x + 1) = x Γ(x)."""
    y = x + LGAMMA_SHIFT
    # 1 / 12y - 1 / 360y³ + 1 / 1260y⁵, by Horner's method.
    inner_terms = 1 / 360 - 1 / (1260 * y * y)
    series = (1 / 12 - inner_terms / (y * y)) / y

    leading_terms = (y - 0.5) * y.log() - y
    shifted_lgamma = leading_terms + 0.5 * math.log(2 * math.pi) + series
    recurrence_terms = _add_integer_offsets(x, LGAMMA_SHIFT).log()
    return shifted_lgamma - recurrence_terms.sum(-1)


def asinh(x: Tensor) -> Tensor:
    """Return sign(x) ln(|x| + √(x² + 1))."""
    sign = x.sign()
    argument = x.abs() + (x * x + 1).sqrt()
    return sign * argument.log()


def softplus(x: Tensor, *_: float) -> Tensor:
    """Return max(x, 0) + ln(1 + exp(-|x|)), which does not overflow."""
    positive_part = x.clamp(min=0)
    exponential = (-x.abs()).exp()
    return positive_part + (1 + exponential).log()


DECOMPOSITIONS: dict[Any, Callable[..., Tensor]] = {
    torch.ops.aten.digamma.default: digamma,
    torch.ops.aten.lgamma.default: lgamma,
    torch.ops.aten.asinh.default: asinh,
    torch.ops.aten.softplus.default: softplus,
}
#: Matches those operators under any of their aliases, including the in-place forms.
DECOMPOSED_NAMES = re.compile("gamma|psi|a(rc)?sinh|softplus")


class PreserveFloat64Scalars(TorchFunctionMode):
    """During tracing, converts a Python float that is added to or subtracted from a float64 tensor to a tensor.

    The ONNX exporter rounds Python floats to float32, which leaves a residue in a difference that should cancel.
    """

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        arguments: tuple[Any, ...] = (),
        options: dict[str, Any] | None = None,
    ) -> Any:
        function_name = getattr(function, "__name__", "")
        if function_name in ADDITIVE_FUNCTION_NAMES and len(arguments) == 2:
            x, other = arguments
            is_float64 = isinstance(x, Tensor) and x.dtype == torch.float64
            if is_float64 and isinstance(other, float):
                arguments = (x, x.new_tensor(other))

        if options is None:
            options = {}
        return function(*arguments, **options)


class InlineDecompositions(TorchFunctionMode):
    """During tracing, replaces each one-argument call of an operator in `DECOMPOSITIONS` with its decomposition."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        arguments: tuple[Any, ...] = (),
        options: dict[str, Any] | None = None,
    ) -> Any:
        if options is None:
            options = {}

        if len(arguments) == 1 and not options:
            function_name = getattr(function, "__name__", "")
            for operator, decomposition in DECOMPOSITIONS.items():
                if function_name == operator.overloadpacket.__name__:
                    return decomposition(*arguments)
        return function(*arguments, **options)
