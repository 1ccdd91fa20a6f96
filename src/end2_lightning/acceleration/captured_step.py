"""Replay a training step as one CUDA graph.

An eager step launches hundreds of kernels from Python, and a GPU runs those of a small network faster than they are
launched. A CUDA graph records the kernels once, with the addresses of their tensors. Each later step copies its batch
to those addresses, and launches the whole graph at once.
"""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from end2_lightning.acceleration import compiled_loss
from end2_lightning.data.batch import Batch
from end2_lightning.utils import console

#: The eager steps before a capture, in which the optimizer's state and the libraries' workspaces are allocated.
#: A compiled loss verifies itself in them.
WARMUP_STEP_COUNT = compiled_loss.VERIFIED_STEP_COUNT
#: The first replays of each graph are compared with eager steps from the same state.
VERIFIED_STEP_COUNT = 3
#: The largest distance between the results of a replay and of an eager step, as a fraction of the step's own length.
MAX_RELATIVE_DIFFERENCE = 0.01


@dataclass
class _Recording:
    """The graph for batches of one shape.

    Attributes:
        static_batch: The tensors that the graph reads.
        step_count: The steps that have been run on batches of this shape.
        graph: None until the step has been captured.
        static_losses: The tensor [R, 1] that the graph writes.
    """

    static_batch: Batch
    step_count: int = 0
    graph: torch.cuda.CUDAGraph | None = None
    static_losses: Tensor | None = None


class CapturedStep:
    """Runs a batch's transform, both passes, clipping and the optimizer's update as one CUDA graph.

    If the step cannot be captured, or if its first replays differ from eager steps, it says so and runs eagerly.

    Args:
        compute_gradients: Sets the gradients of `module` for a batch, and returns each model's loss [R, 1].
        module: Holds the parameters and buffers that a step changes.
        optimizer: A built-in optimizer. A scheduler may change its learning rates between steps.
        generators: The random generators that the step draws from, besides the device's default generator.
    """

    def __init__(
        self,
        compute_gradients: Callable[[Batch], Tensor],
        module: nn.Module,
        optimizer: Optimizer,
        generators: Sequence[torch.Generator],
    ) -> None:
        self._compute_gradients = compute_gradients
        self._module = module
        self._optimizer = optimizer
        self._generators = generators
        self._device = next(module.parameters()).device
        self._learning_rates = [
            torch.zeros((), dtype=torch.float32, device=self._device)
            for _ in optimizer.param_groups
        ]
        self._recordings: dict[Hashable, _Recording] = {}
        self._stream = torch.cuda.Stream(self._device)
        self.is_enabled = True
        _make_capturable(optimizer, self._device)

    def run(self, batch: Batch) -> Tensor:
        """Update the weights on `batch`, and return each model's loss [R, 1]. The gradients are None afterwards."""
        for learning_rate, group in zip(
            self._learning_rates, self._optimizer.param_groups, strict=True
        ):
            learning_rate.fill_(group["lr"])
        recording = self._load_batch(batch)
        recording.step_count += 1

        if not self.is_enabled:
            return self._run_eagerly(recording.static_batch)
        if recording.step_count <= WARMUP_STEP_COUNT:
            with self._use_capture_stream():
                return self._run_eagerly(recording.static_batch)
        if recording.step_count <= WARMUP_STEP_COUNT + VERIFIED_STEP_COUNT:
            return self._run_and_verify(recording)
        return _replay_graph(recording)

    def _load_batch(self, batch: Batch) -> _Recording:
        """Copy `batch` to the static tensors of the recording for its shapes, and return that recording."""
        signature = _get_signature(batch)
        if signature not in self._recordings:
            self._recordings[signature] = _Recording(_allocate_static_batch(batch))
        recording = self._recordings[signature]
        for static_value, value in zip(recording.static_batch, batch, strict=True):
            if isinstance(static_value, Tensor) and isinstance(value, Tensor):
                static_value.copy_(value)
        return recording

    def _run_eagerly(self, batch: Batch) -> Tensor:
        losses = self._compute_gradients(batch).detach()
        with _use_learning_rates(self._optimizer, self._learning_rates):
            self._optimizer.step()
        self._optimizer.zero_grad()
        return losses

    def _run_and_verify(self, recording: _Recording) -> Tensor:
        """Replay the graph, undo that step, repeat it eagerly, and compare. The eager step is the one that counts."""
        state = self._list_state_tensors()
        initial_state = [tensor.clone() for tensor in state]
        generators = [torch.cuda.default_generators[self._device.index], *self._generators]
        generator_states = [generator.get_state() for generator in generators]

        if recording.graph is None:
            self._capture_graph(recording)
        if self.is_enabled:
            _replay_graph(recording)
        replayed_state = [tensor.clone() for tensor in state]

        def restore_state() -> None:
            torch._foreach_copy_(state, initial_state)
            for generator, generator_state in zip(generators, generator_states, strict=True):
                generator.set_state(generator_state)

        restore_state()
        losses = self._run_beside_graphs(recording.static_batch)
        if losses is None:
            restore_state()
            return self._run_eagerly(recording.static_batch)

        if self.is_enabled and not _are_updates_close(initial_state, state, replayed_state):
            self._disable_graphs("its replay differs from an eager step")
        return losses

    def _run_beside_graphs(self, batch: Batch) -> Tensor | None:
        """Run an eager step on the capture stream. If the graphs leave it no memory, free them and return None."""
        try:
            with self._use_capture_stream():
                return self._run_eagerly(batch)
        except torch.OutOfMemoryError:
            self._disable_graphs("its graph does not fit in the GPU's memory")
            return None

    def _capture_graph(self, recording: _Recording) -> None:
        graph = torch.cuda.CUDAGraph()
        for generator in self._generators:
            graph.register_generator_state(generator)
        recording.graph = graph
        with self._use_capture_stream(), _pause_garbage_collection():
            try:
                with torch.cuda.graph(graph, stream=self._stream), _raise_on_synchronization():
                    recording.static_losses = self._run_eagerly(recording.static_batch)
            except torch.OutOfMemoryError:
                self._disable_graphs("its graph does not fit in the GPU's memory")
            except RuntimeError as error:
                self._disable_graphs(f"it cannot be captured ({str(error).splitlines()[0]})")

    def _disable_graphs(self, reason: str) -> None:
        console.print_message(
            f"The training step runs eagerly, without a CUDA graph, because {reason}."
        )
        self._optimizer.zero_grad()
        self.is_enabled = False
        for recording in self._recordings.values():  # Eager steps may need the graphs' memory.
            recording.graph = None
            recording.static_losses = None

    def _list_state_tensors(self) -> list[Tensor]:
        """Return every tensor that a step changes in place."""
        tensors = [*self._module.parameters(), *self._module.buffers()]
        for parameter_state in self._optimizer.state.values():
            tensors.extend(parameter_state.values())
        return [tensor.detach() for tensor in tensors]

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        """Run on the stream of the capture, so that cuBLAS has a workspace there, in order with the current stream."""
        current_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current_stream)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            current_stream.wait_stream(self._stream)


def _get_signature(batch: Batch) -> Hashable:
    """Return all that a graph holds as constants: the tensors' shapes, and the values of the other fields."""
    return tuple(value.shape if isinstance(value, Tensor) else value for value in batch)


def _allocate_static_batch(batch: Batch) -> Batch:
    static_fields: dict[str, Any] = {}
    for name, value in batch._asdict().items():
        if isinstance(value, Tensor):
            static_fields[name] = torch.empty_like(value)
    return batch._replace(**static_fields)


def _replay_graph(recording: _Recording) -> Tensor:
    assert recording.graph is not None and recording.static_losses is not None
    recording.graph.replay()
    return recording.static_losses.clone()


def _make_capturable(optimizer: Optimizer, device: torch.device) -> None:
    """Keep the optimizer's step counters on `device`, where a graph can increment them."""
    for group in optimizer.param_groups:
        group["capturable"] = True
        group["fused"] = True  # Only the fused SGD takes a tensor as its learning rate.
    for parameter_state in optimizer.state.values():
        if "step" in parameter_state:
            parameter_state["step"] = parameter_state["step"].to(device)
    # Otherwise Adam warns in the first eager step that `capturable` is unused.
    optimizer._warned_capturable_if_run_uncaptured = True


@contextmanager
def _use_learning_rates(optimizer: Optimizer, learning_rates: Sequence[Tensor]) -> Iterator[None]:
    """Replace the optimizer's float learning rates by tensors, which a graph reads anew in each replay."""
    groups = optimizer.param_groups
    float_rates = [group["lr"] for group in groups]
    for group, learning_rate in zip(groups, learning_rates, strict=True):
        group["lr"] = learning_rate
    try:
        yield
    finally:
        for group, float_rate in zip(groups, float_rates, strict=True):
            group["lr"] = float_rate


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disable the cycle collector. Destroying an earlier fit's graph during a capture would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _raise_on_synchronization() -> Iterator[None]:
    """Raise before an operation waits for the GPU. If CUDA itself refused the wait, the capture could not be ended."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


def _are_updates_close(
    initial: Sequence[Tensor], expected: Sequence[Tensor], actual: Sequence[Tensor]
) -> bool:
    """Return whether ‖actual − expected‖ ≤ MAX_RELATIVE_DIFFERENCE · ‖expected − initial‖ for each tensor.

    The elements of a model that has diverged are NaN in both, and are ignored.
    """
    results = []
    for initial_tensor, expected_tensor, actual_tensor in zip(
        initial, expected, actual, strict=True
    ):
        expected_values = expected_tensor.double()  # A boolean buffer cannot be subtracted.
        update = (expected_values - initial_tensor.double()).nan_to_num(0, 0, 0)
        difference = (actual_tensor.double() - expected_values).nan_to_num(0, 0, 0)
        has_same_nans = (actual_tensor.isnan() == expected_tensor.isnan()).all()
        is_close = difference.norm() <= MAX_RELATIVE_DIFFERENCE * update.norm()
        results.append(has_same_nans & is_close)
    return all(results)
