"""Record any network as a JSON list of ATen operations, so that a bundle needs neither its code nor a pickle."""

import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from end2_lightning import registry
from end2_lightning.data.numpy_files import is_channels_first
from end2_lightning.models.batched import Weights
from end2_lightning.models.features import FeatureTap
from end2_lightning.models.layers import extract_logits
from end2_lightning.utils.errors import UserError

# Besides the public ATen operations, a graph may use these for shape arithmetic and for indexing tuples.
PYTHON_OPERATIONS: dict[str, Callable[..., Any]] = {
    "getitem": operator.getitem,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
}
# A bundle is untrusted input, so these ATen operations are rejected.
FILE_ACCESS_OPERATIONS = ("from_file", "save")
CONSTANT_TYPES = (torch.dtype, torch.layout, torch.memory_format)
TOLERANCE = 1e-4
MAX_REASON_LENGTH = 200


class RecordedGraph(nn.Module):
    """Maps inputs [B, *input_shape] to outputs [B, O] by interpreting recorded operations.

    The interpreter keeps a list of values: the stored tensors, then the input, and then the result of each step.

    Args:
        input_shape: The shape of one encoded input, which is not used.
        output_size: The number of outputs, which is not used.
        given: The shape and the dtype name of one input of the recorded network.
        tensors: The shape and the dtype name of each stored tensor.
        steps: For each operation, its name, its arguments and its keyword arguments. An argument is a JSON value,
            `{"value": index}`, `{"constant": name}` for a dtype or layout, or `{"device": "input"}`.
        output: The index of the value to return.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        output_size: int,
        given: list[Any],
        tensors: list[Any],
        steps: list[Any],
        output: int,
    ) -> None:
        super().__init__()
        self.recorded_shape = given[0]
        self.recorded_dtype = _resolve_constant(given[1])
        self.output_index = output

        self.steps = []
        for name, arguments, keywords in steps:
            self.steps.append((_resolve_operation(name), arguments, keywords))

        self.tap = FeatureTap()
        for index, (shape, dtype_name) in enumerate(tensors):
            dtype = _resolve_constant(dtype_name)
            self.register_buffer(f"tensor{index}", torch.zeros(shape, dtype=dtype))

    def forward(self, inputs: Tensor) -> Tensor:
        if _is_channels_last_image([1, *self.recorded_shape]):
            # The input kind has moved the channel axis to the front.
            inputs = inputs.movedim(1, -1)
        inputs = inputs.reshape(-1, *self.recorded_shape)
        inputs = inputs.to(self.recorded_dtype).contiguous()

        values = [*self.buffers(), inputs]
        for operation, encoded_arguments, encoded_keywords in self.steps:
            arguments = _decode_argument(encoded_arguments, values, inputs.device)
            if operation is torch.ops.aten.linear.default:
                self.tap(arguments[0])

            keywords = {}
            for name, encoded in encoded_keywords.items():
                keywords[name] = _decode_argument(encoded, values, inputs.device)
            values.append(operation(*arguments, **keywords))
        return values[self.output_index]


class _LogitsWrapper(nn.Sequential):
    """Returns only the logits of its one module, which may return a dict or a model output."""

    def forward(self, inputs: Tensor) -> Tensor:
        network = self[0]
        return extract_logits(network(inputs))


def record_graph(
    network: nn.Module, examples: Tensor, input_shape: Sequence[int]
) -> tuple[dict[str, Any], Weights]:
    """Trace a network with `torch.export`, and verify that the recorded graph reproduces its outputs.

    Args:
        network: The network, which is not modified.
        examples: Inputs [n, ...] as `network` takes them.
        input_shape: The shape of one input after the bundle's encoding.

    Returns:
        The spec of a `RecordedGraph`, and its weights.

    Raises:
        UserError: If the network cannot be traced with a dynamic batch size, or uses an unsupported operation.
    """
    wrapper = _LogitsWrapper(copy.deepcopy(network))
    wrapper.cpu().float().eval()
    wrapper.requires_grad_(False)
    # `torch.export` specializes an axis of size 1.
    examples = torch.cat([examples, examples]).cpu()
    if examples.is_floating_point():
        examples = examples.float()

    try:
        dynamic_shapes = ({0: torch.export.Dim.DYNAMIC},)
        program = torch.export.export(wrapper, (examples,), dynamic_shapes=dynamic_shapes)
        arguments, weights = _encode_program(program)
        arguments["given"] = [list(examples.shape[1:]), str(examples.dtype)]

        graph = RecordedGraph(input_shape, output_size=0, **arguments)
        graph.load_state_dict(weights)
        _assert_same_outputs(graph, wrapper, examples[:1])
        _assert_same_outputs(graph, wrapper, examples[1:])
    except Exception as error:  # the exporter's exceptions have no common base class
        first_line = str(error).strip().splitlines()[0]
        raise UserError(
            f"{type(network).__name__} cannot be saved as a bundle ({first_line[:MAX_REASON_LENGTH]}). Make its "
            "forward pass work with torch.export at any batch size, or keep the Lightning checkpoint.",
            code="export_failed",
        ) from error
    return {registry.TARGET: "graph", **arguments}, weights


def _assert_same_outputs(graph: RecordedGraph, network: nn.Module, inputs: Tensor) -> None:
    encoded_inputs = inputs
    if _is_channels_last_image(inputs.shape):
        encoded_inputs = inputs.movedim(-1, 1)
    torch.testing.assert_close(
        graph(encoded_inputs), network(inputs), atol=TOLERANCE, rtol=TOLERANCE
    )


def _is_channels_last_image(batch_shape: Sequence[int]) -> bool:
    return len(batch_shape) == 4 and not is_channels_first(batch_shape)


def _encode_program(program: torch.export.ExportedProgram) -> tuple[dict[str, Any], Weights]:
    """Return the arguments `tensors`, `steps` and `output` of a `RecordedGraph` for `program`, and its weights."""
    state = {**program.state_dict, **program.constants}
    input_specs = program.graph_signature.input_specs
    state_keys = {spec.arg.name: spec.target for spec in input_specs}

    # The user input has no state key, and so is sorted last.
    placeholders = list(program.graph.find_nodes(op="placeholder"))
    placeholders.sort(key=lambda node: state_keys[node.name] is None)
    value_indices = {node: index for index, node in enumerate(placeholders)}

    tensor_specs = []
    weights = {}
    for index, node in enumerate(placeholders[:-1]):
        tensor: Any = state[str(state_keys[node.name])]
        tensor_specs.append([list(tensor.shape), str(tensor.dtype)])
        weights[f"tensor{index}"] = tensor.detach()

    steps = []
    for node in program.graph.nodes:
        is_assertion = "assert" in str(node.target)
        if node.op == "call_function" and not is_assertion:
            steps.append(_encode_step(node, value_indices))
            value_indices[node] = len(value_indices)

    output_nodes: Any = program.graph.output_node().args[0]
    (output_node,) = output_nodes
    arguments = {
        "tensors": tensor_specs,
        "steps": steps,
        "output": value_indices[output_node],
    }
    return arguments, weights


def _encode_step(node: fx.Node, value_indices: Mapping[fx.Node, int]) -> list[Any]:
    target: Any = node.target
    name = str(target)
    if target in PYTHON_OPERATIONS.values():
        name = target.__name__

    arguments = _encode_argument(node.args, value_indices)
    keywords = {key: _encode_argument(value, value_indices) for key, value in node.kwargs.items()}
    return [name, arguments, keywords]


def _encode_argument(argument: object, value_indices: Mapping[fx.Node, int]) -> object:
    if isinstance(argument, list | tuple):
        return [_encode_argument(element, value_indices) for element in argument]
    if isinstance(argument, fx.Node):
        return {"value": value_indices[argument]}
    if isinstance(argument, torch.device):
        return {"device": "input"}
    if isinstance(argument, CONSTANT_TYPES):
        return {"constant": str(argument)}
    return argument


def _decode_argument(argument: object, values: Sequence[object], device: torch.device) -> Any:
    """Invert `_encode_argument`, with the `values` computed so far and the input's `device`."""
    if isinstance(argument, list):
        return [_decode_argument(element, values, device) for element in argument]
    if not isinstance(argument, dict):
        return argument
    if "value" in argument:
        return values[argument["value"]]
    if "constant" in argument:
        return _resolve_constant(argument["constant"])
    return device


def _resolve_operation(name: str) -> Callable[..., Any]:
    """Return the operation `name`, such as `aten.linear.default`. Raise `ValueError` unless a graph may use it."""
    if name in PYTHON_OPERATIONS:
        return PYTHON_OPERATIONS[name]

    # Missing components become empty strings, which are rejected below.
    padded_components = [*name.split("."), "", ""]
    namespace, function_name, overload_name = padded_components[:3]
    is_private = function_name.startswith("_") or overload_name.startswith("_")
    if namespace != "aten" or is_private or function_name in FILE_ACCESS_OPERATIONS:
        raise ValueError(f"{name} is not among torch's public tensor operations")

    overloads = getattr(torch.ops.aten, function_name, None)
    operation: Any = getattr(overloads, overload_name, None)
    if str(operation) != name:
        raise ValueError(f"this version of torch has no {name}")
    return operation


def _resolve_constant(name: str) -> Any:
    """Return the dtype, layout or memory format `name`, such as `torch.float32`."""
    constant = getattr(torch, name.removeprefix("torch."), None)
    if not isinstance(constant, CONSTANT_TYPES):
        raise ValueError(f"{name} is not a dtype, a layout or a memory format")
    return constant
