"""Estimate the duration of training and of inference, by timing a few steps of an untrained network."""

import time
from collections.abc import Callable

import torch

from end2_lightning.data.preparation import PreparedData
from end2_lightning.training.hardware import Hardware
from end2_lightning.training.spec import TrainingSpec

# No estimate is made for fewer forward-pass multiplications than this, which take about five minutes on two cores.
MIN_MULTIPLICATIONS_FOR_ESTIMATE = 5e12
# The factor for data loading, the optimizer and validation, which are not timed.
STEP_OVERHEAD = 1.08
TIMING_BUDGET_SECONDS = 0.5
MIN_TIMED_CALLS = 2
MAX_TIMED_CALLS = 8


def count_trained_rows(spec: TrainingSpec, data: PreparedData) -> int:
    """Count the rows that one model of `spec` processes over all its epochs on `data`."""
    plan = data.plan_batches(spec.training, spec.method)
    row_count = plan.epoch_count * plan.rows_per_epoch
    if spec.training.adversarial:
        return 2 * row_count  # Each row also has an adversarial example.
    return row_count


def is_long_training(spec: TrainingSpec, data: PreparedData, model_count: int) -> bool:
    """Return whether training `model_count` models of `spec` on `data` takes long enough to need an estimate."""
    multiplications_per_row = spec.architecture.count_multiplications(data.training_inputs[:1])
    row_count = count_trained_rows(spec, data) * model_count
    return multiplications_per_row * row_count >= MIN_MULTIPLICATIONS_FOR_ESTIMATE


def estimate_training_seconds(
    spec: TrainingSpec, data: PreparedData, hardware: Hardware, model_count: int
) -> float:
    """Estimate the time to train `model_count` models of `spec` on `data` with `hardware`, by timing one batch."""
    if not model_count:
        return 0.0
    network = spec.architecture.build_network().to(hardware.device)
    encode = spec.architecture.input_kind.to(hardware.device)
    batch = encode(data.training_inputs[: spec.training.batch_size])

    def run_training_step() -> None:
        network.zero_grad()
        network(batch).sum().backward()

    with hardware.autocast(network):
        step_seconds = measure_min_seconds(run_training_step, hardware.device)
    seconds_per_row = step_seconds / len(batch) / hardware.process_count
    seconds_per_row *= spec.relative_step_cost
    return STEP_OVERHEAD * model_count * count_trained_rows(spec, data) * seconds_per_row


@torch.no_grad()
def estimate_inference_seconds(
    spec: TrainingSpec, data: PreparedData, hardware: Hardware, row_count: int
) -> float:
    """Estimate the time for one model of `spec` to process `row_count` rows of `data` with `hardware`."""
    if not row_count:
        return 0.0
    network = spec.architecture.build_network().to(hardware.device).eval()
    encode = spec.architecture.input_kind.to(hardware.device)
    chunk_size = encode.get_chunk_size(hardware.device)
    chunk = encode(data.training_inputs[:chunk_size])
    with hardware.autocast(network):
        chunk_seconds = measure_min_seconds(lambda: network(chunk), hardware.device)
    return STEP_OVERHEAD * row_count * chunk_seconds / len(chunk)


def measure_min_seconds(function: Callable[[], object], device: torch.device) -> float:
    """Return the shortest duration of several calls of `function` on `device`. The first calls select kernels."""
    durations: list[float] = []
    while len(durations) < MAX_TIMED_CALLS:
        start_time = time.perf_counter()
        function()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        durations.append(time.perf_counter() - start_time)
        if len(durations) >= MIN_TIMED_CALLS and sum(durations) >= TIMING_BUDGET_SECONDS:
            break
    return min(durations)
