"""Measure the size and the prediction latency of a model, and extrapolate where a full measurement would be slow."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from end2_lightning.artifacts.bundle import Bundle
from end2_lightning.artifacts.deployment_record import ServingCost
from end2_lightning.data.reader import select_user_rows
from end2_lightning.serving.torch_predictor import Predictor

# A latency is the minimum over at most this many calls.
MAX_TIMED_CALLS = 4
# Fewer members or rows are timed if one call would take longer than this.
MAX_CALL_SECONDS = 0.25
MAX_TIMED_MEMBERS = 5
# A whole batch is timed if its rows, predicted one at a time, take less than this multiple of `MAX_CALL_SECONDS`.
MAX_UNBATCHED_TIME_RATIO = 4
# The lower bound of a duration that is used as a divisor.
MIN_SECONDS = 1e-9

PredictFunction = Callable[[Any], object]


@dataclass(frozen=True)
class Servable:
    """A model to be timed.

    Attributes:
        make_predictor: Takes a count `m`, and returns the prediction function of the first `m` members.
        member_count: The number of members whose cost adds up.
        byte_count: The size of all weights.
    """

    make_predictor: Callable[[int], PredictFunction]
    member_count: int
    byte_count: int


def make_servable(bundle: Bundle) -> Servable:
    """Return `bundle` as a model to be timed through its `Predictor`."""

    def make_predictor(member_count: int) -> PredictFunction:
        variance_scales = bundle.metadata.variance_scales[:member_count]
        network_weights = bundle.network_weights[:member_count]
        truncated = bundle.replace_metadata(
            network_count=member_count, variance_scales=variance_scales
        )
        truncated = replace(truncated, network_weights=network_weights)
        return Predictor(truncated).predict

    return Servable(make_predictor, len(bundle.network_weights), bundle.count_weight_bytes())


def measure_serving_cost(
    components: Sequence[Servable], inputs: Any, batch_sizes: Sequence[int]
) -> ServingCost:
    """Sum the sizes and the latencies of a model's components, which run sequentially.

    Args:
        components: One for a bundle, or one for each teacher of a mixed ensemble.
        inputs: Inputs as a user passes them. They are repeated to fill a batch.
        batch_sizes: The row counts to time.
    """
    seconds = dict.fromkeys(batch_sizes, 0.0)
    extrapolation_notes = []
    for component in components:
        component_seconds, note = _measure_latencies(component, inputs, batch_sizes)
        for batch_size in batch_sizes:
            seconds[batch_size] += component_seconds[batch_size]
        if note:
            extrapolation_notes.append(note)

    byte_count = sum(component.byte_count for component in components)
    cost = ServingCost(byte_count=byte_count, seconds_by_batch_size=seconds)
    if extrapolation_notes:
        cost.extrapolated_from = "; ".join(extrapolation_notes)
    return cost


def _measure_latencies(
    model: Servable, inputs: Any, batch_sizes: Sequence[int]
) -> tuple[dict[int, float], str]:
    """Return the seconds per call by batch size, and the subset of members or rows from which they are extrapolated."""
    predict_first_member = model.make_predictor(1)
    single_row_seconds = _measure_min_seconds(predict_first_member, _make_batch(inputs, 1))
    # The marginal cost of a member needs at least two members.
    max_member_count = max(2, int(MAX_CALL_SECONDS / single_row_seconds))
    timed_member_count = min(model.member_count, MAX_TIMED_MEMBERS, max_member_count)
    untimed_member_count = model.member_count - timed_member_count
    predict = predict_first_member
    if timed_member_count != 1:
        predict = model.make_predictor(timed_member_count)

    notes = []
    if untimed_member_count:
        notes.append(f"{timed_member_count} of {model.member_count} members")

    latencies = {}
    for batch_size in batch_sizes:
        row_count = _choose_timed_row_count(
            predict, inputs, batch_size, single_row_seconds * timed_member_count
        )
        batch = _make_batch(inputs, row_count)
        seconds = single_row_seconds
        if row_count != 1 or timed_member_count != 1:
            seconds = _measure_min_seconds(predict, batch)

        if untimed_member_count:
            # Reading the inputs is done once, so only the marginal cost of a member is extrapolated.
            first_member_seconds = single_row_seconds
            if row_count != 1:
                first_member_seconds = _measure_min_seconds(predict_first_member, batch)
            marginal_seconds = max(seconds - first_member_seconds, 0)
            seconds += marginal_seconds * untimed_member_count / (timed_member_count - 1)

        latencies[batch_size] = seconds * batch_size / row_count
        if row_count < batch_size:
            notes.append(f"{row_count} of {batch_size} rows")
    return latencies, " and ".join(notes)


def _choose_timed_row_count(
    predict: PredictFunction, inputs: Any, batch_size: int, single_row_seconds: float
) -> int:
    """Return the number of rows that fit in one timed call. It is `batch_size` if the cost is mostly per call."""
    unbatched_seconds = batch_size * single_row_seconds
    if batch_size == 1 or unbatched_seconds < MAX_UNBATCHED_TIME_RATIO * MAX_CALL_SECONDS:
        return batch_size

    max_probe_count = max(2, int(MAX_CALL_SECONDS / single_row_seconds))
    probe_count = min(batch_size, max_probe_count)
    probe_seconds = _time_call(predict, _make_batch(inputs, probe_count))
    marginal_seconds = max(probe_seconds - single_row_seconds, MIN_SECONDS)
    marginal_row_seconds = marginal_seconds / (probe_count - 1)
    row_count = max(probe_count, int(MAX_CALL_SECONDS / marginal_row_seconds))
    return min(batch_size, row_count)


def _time_call(predict: PredictFunction, batch: object) -> float:
    start_time = time.perf_counter()
    predict(batch)
    return time.perf_counter() - start_time


def _measure_min_seconds(predict: PredictFunction, batch: object) -> float:
    durations = [_time_call(predict, batch)]
    while len(durations) < MAX_TIMED_CALLS and sum(durations) < MAX_CALL_SECONDS:
        durations.append(_time_call(predict, batch))
    return min(durations)


def _make_batch(inputs: Any, row_count: int) -> object:
    """Return the first `row_count` rows of `inputs`, which are repeated if there are too few."""
    row_indices = np.arange(row_count) % len(inputs)
    return select_user_rows(inputs, row_indices)
