"""Compile the forward and backward passes of a training step, and use them only if they match the eager ones."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from end2_lightning.data.batch import Batch
from end2_lightning.models.batched import BatchedModels
from end2_lightning.utils import console

#: The first steps for each batch shape are computed both ways, and compared.
VERIFIED_STEP_COUNT = 2
#: The largest relative differences from the eager results. Fused kernels round less often, which in bf16 changes the
#: winner of some max-pooling windows, and so the gradient.
MAX_LOSS_DIFFERENCE = 0.02
MAX_GRADIENT_DIFFERENCE = 0.25
#: The compiled variants that one process may hold: one for each network, method and batch shape of a sweep.
MAX_VARIANT_COUNT = 256
# Dropout draws the eager masks, and no kernel is chosen by timing, so that a run repeats exactly.
INDUCTOR_OPTIONS: dict[str, Any] = {"fallback_random": True, "deterministic": True}

#: Maps a batch to the scalar to minimize, and each model's mean loss [R, 1].
type LossFunction = Callable[[Batch], tuple[Tensor, Tensor]]


class _StepResult(NamedTuple):
    """The losses [R, 1] of a step, and the concatenated gradients [P] of all parameters."""

    losses: Tensor
    gradient: Tensor


class CompiledLoss:
    """A `LossFunction` under `torch.compile`. Later instances for the same network reuse the compiled code.

    If the function does not compile into one graph, or if its first results differ from the eager ones, this class
    says so and calls the eager function.

    Args:
        compute_loss: The eager function.
        module: Holds the parameters that `compute_loss` reads, and the buffers that it changes.
    """

    def __init__(self, compute_loss: LossFunction, module: nn.Module) -> None:
        self._eager_function = compute_loss
        self._compiled_function = torch.compile(
            compute_loss, fullgraph=True, dynamic=False, options=INDUCTOR_OPTIONS
        )
        self._module = module
        self._step_counts = Counter[torch.Size]()
        self.is_enabled = True

    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor]:
        assert batch.is_auxiliary is not None
        batch_shape = batch.is_auxiliary.shape
        self._step_counts[batch_shape] += 1
        if self.is_enabled and self._step_counts[batch_shape] <= VERIFIED_STEP_COUNT:
            self._verify_step(batch)
        if not self.is_enabled:
            return self._eager_function(batch)
        return self._call_compiled(batch)

    def _call_compiled(self, batch: Batch) -> tuple[Tensor, Tensor]:
        with (
            torch._dynamo.config.patch(recompile_limit=MAX_VARIANT_COUNT),
            # Lightning runs the backward pass outside autocast.
            torch._functorch.config.patch(backward_pass_autocast="off"),
        ):
            return self._compiled_function(batch)

    def _verify_step(self, batch: Batch) -> None:
        expected = self._evaluate_step(self._eager_function, batch)
        try:
            actual = self._evaluate_step(self._call_compiled, batch)
        except (
            torch._dynamo.exc.TorchDynamoException,
            torch._dynamo.exc.FailOnRecompileLimitHit,
        ) as error:
            first_line = str(error).strip().partition("\n")[0]
            self._disable_compilation(f"it does not compile ({first_line})")
            return
        has_same_losses = _is_close(actual.losses, expected.losses, MAX_LOSS_DIFFERENCE)
        has_same_gradient = _is_close(actual.gradient, expected.gradient, MAX_GRADIENT_DIFFERENCE)
        if not (has_same_losses and has_same_gradient):
            self._disable_compilation("its compiled form differs from the eager one")

    def _evaluate_step(self, compute_loss: LossFunction, batch: Batch) -> _StepResult:
        """Run both passes of `compute_loss`, leaving the module and the random state as they were."""
        parameters = [weight for weight in self._module.parameters() if weight.requires_grad]
        device = parameters[0].device
        gpus = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus), _preserve_state(self._module):
            loss, losses = compute_loss(batch)
            with torch.autocast(device.type, enabled=False):
                gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        flat_gradients = [gradient.flatten() for gradient in gradients]
        return _StepResult(losses.detach(), torch.cat(flat_gradients))

    def _disable_compilation(self, reason: str) -> None:
        console.print_message(f"The training step runs eagerly, uncompiled, because {reason}.")
        self.is_enabled = False


@contextmanager
def _preserve_state(module: nn.Module) -> Iterator[None]:
    """Restore the buffers of `module`, such as batch norm statistics, and its dropout generators after the block."""
    initial_values = [buffer.clone() for buffer in module.buffers()]
    generators = module.dropout_generators if isinstance(module, BatchedModels) else ()
    generator_states = [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        for buffer, initial_value in zip(module.buffers(), initial_values, strict=True):
            buffer.detach().copy_(initial_value)
        for generator, generator_state in zip(generators, generator_states, strict=True):
            generator.set_state(generator_state)


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Return whether ‖actual − expected‖ ≤ `tolerance` · ‖expected‖. A NaN in either makes it false."""
    return bool((actual - expected).norm() <= tolerance * expected.norm())
