"""The throughput of `end2 serve` beside a bare FastAPI route, and its reliability under sustained load."""

import asyncio
import json
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import pandas as pd

from benchmarks.context import BenchmarkContext, BenchmarkResult
from benchmarks.http_client import open_connection, read_metric, start_server
from benchmarks.serving import TARGET, train_student
from end2_lightning import load

BARE_SERVER_PATH = Path(__file__).with_name("bare_server.py")
BATCH_SIZE = 1000
#: The threads of a session call. With 0, each server keeps its defaults. With 1, their sessions do equal work.
THREAD_COUNTS = (0, 1)
THROUGHPUT_CLIENT_COUNT = 4
ROUND_COUNT = 8
ROUND_SECONDS = 2

LOAD_CLIENT_COUNT = 32
LOAD_SECONDS = 60
LOAD_BATCH_SIZES = (1, 1, 1, 1, 1, 10, 100, BATCH_SIZE)
LOAD_BODY_COUNT = 200
INVALID_ROW_FRACTION = 0.05
MEMORY_SAMPLE_COUNT = 6
BYTES_PER_MB = 1e6

Row = dict[str, object]


@dataclass
class Route:
    """A request to repeat, and the totals of its measured rounds."""

    port: int
    path: str
    body: bytes
    request_count: int = 0
    seconds: float = 0
    cpu_seconds: float = 0

    @property
    def request_rate(self) -> float:
        return self.request_count / self.seconds

    @property
    def cpu_milliseconds_per_request(self) -> float:
        return 1000 * self.cpu_seconds / self.request_count


class ResponseEntry(msgspec.Struct):
    """The fields of a response's entry that the load test checks."""

    row: int
    prediction: str | None = None


@dataclass(frozen=True)
class LoadRequest:
    """A request's `body`, and the expected prediction of each row, which is None for an invalid row."""

    body: bytes
    expected_predictions: list[str | None]


@dataclass
class LoadTotals:
    """The totals of the load test. A request is lost unless each of its rows has the expected entry."""

    request_count: int = 0
    row_count: int = 0
    lost_count: int = 0
    resident_megabytes: list[float] = field(default_factory=list)


def benchmark_http_service(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    """Serve a student of the adult dataset from its ONNX file, on loopback."""
    directory = context.data_directory / "tables/adult"
    model_path = context.scratch_directory / "model.onnx"
    load(train_student(context, directory / "train.csv")).export(model_path)
    test = pd.read_csv(directory / "test.csv", nrows=BATCH_SIZE).drop(columns=TARGET)
    rows = json.loads(test.to_json(orient="records"))
    for thread_count in THREAD_COUNTS:
        yield from measure_throughput(model_path, rows, thread_count)
    yield measure_sustained_load(model_path, rows)


def _build_serve_arguments(model_path: Path, thread_count: int = 0) -> list[str]:
    arguments = ["-m", "end2_lightning", "serve", f"run={model_path}", "port=0"]
    if thread_count:
        arguments.append(f"threads={thread_count}")
    return arguments


def measure_throughput(
    model_path: Path, rows: list[Row], thread_count: int
) -> Iterator[BenchmarkResult]:
    """Compare the two servers of `model_path` with `thread_count`, on one of `rows` and on all, in turns."""
    rows_path = model_path.with_suffix(".json")
    rows_path.write_text(json.dumps(rows))
    bare_arguments = map(str, [BARE_SERVER_PATH, model_path, rows_path, thread_count])
    with (
        start_server(*_build_serve_arguments(model_path, thread_count)) as service_port,
        start_server(*bare_arguments) as bare_port,
    ):
        for row_count in (1, len(rows)):
            service = Route(service_port, "/predict", json.dumps(rows[:row_count]).encode())
            bare = Route(bare_port, f"/predict/{row_count}", b"")
            for _ in range(ROUND_COUNT):
                asyncio.run(_measure_round(service))
                asyncio.run(_measure_round(bare))
            yield _compare_routes(row_count, thread_count, service, bare)


async def _measure_round(route: Route) -> None:
    """Repeat the request of `route` for `ROUND_SECONDS`, and add the round to its totals."""

    async def run_client(deadline: float) -> None:
        async with open_connection(route.port) as connection:
            while time.perf_counter() < deadline:
                status_code, _ = await connection.send_request("POST", route.path, route.body)
                assert status_code == 200
                route.request_count += 1

    start_cpu_seconds = await read_metric(route.port, "process_cpu_seconds_total")
    start_time = time.perf_counter()
    clients = [run_client(start_time + ROUND_SECONDS) for _ in range(THROUGHPUT_CLIENT_COUNT)]
    await asyncio.gather(*clients)
    route.seconds += time.perf_counter() - start_time
    stop_cpu_seconds = await read_metric(route.port, "process_cpu_seconds_total")
    route.cpu_seconds += stop_cpu_seconds - start_cpu_seconds


def _compare_routes(
    row_count: int, thread_count: int, service: Route, bare: Route
) -> BenchmarkResult:
    threads_text = f"threads={thread_count}" if thread_count else "default threads"
    rate_ratio = service.request_rate / bare.request_rate
    service_milliseconds = service.cpu_milliseconds_per_request
    bare_milliseconds = bare.cpu_milliseconds_per_request
    return BenchmarkResult(
        workload=f"`end2 serve`, batches of {row_count:,}, {threads_text}",
        baseline="a bare FastAPI route",
        comparison=f"{rate_ratio:.0%} of its requests per second, "
        f"{bare_milliseconds / service_milliseconds:.0%} per CPU-second",
        measurements=f"{service.request_rate:,.0f} and {bare.request_rate:,.0f} per second; "
        f"{service_milliseconds:.2f} and {bare_milliseconds:.2f} ms of CPU time",
    )


def measure_sustained_load(model_path: Path, rows: list[Row]) -> BenchmarkResult:
    """Send batches of `rows`, with invalid rows mixed in, to `end2 serve` of `model_path` for `LOAD_SECONDS`."""
    predictions = load(model_path).predict(rows)["prediction"].tolist()
    generator = random.Random(0)
    requests = [_create_load_request(rows, predictions, generator) for _ in range(LOAD_BODY_COUNT)]
    with start_server(*_build_serve_arguments(model_path)) as port:
        totals = asyncio.run(_apply_load(port, requests))
        served_count = asyncio.run(read_metric(port, "end2_requests_total"))

    memory_text = ", ".join(f"{megabytes:.0f}" for megabytes in totals.resident_megabytes)
    return BenchmarkResult(
        workload=f"`end2 serve`, {LOAD_CLIENT_COUNT} clients for {LOAD_SECONDS} s",
        baseline="`predict`",
        comparison=f"{totals.lost_count} of {totals.request_count:,} requests lost or wrong",
        measurements=f"{totals.row_count:,} rows; the server counted {served_count:,.0f} requests; "
        f"resident MB over time: {memory_text}",
    )


def _create_load_request(
    rows: list[Row], predictions: list[str], generator: random.Random
) -> LoadRequest:
    """Return a random batch of `rows`, whose valid rows have those `predictions`."""
    batch: list[object] = []
    expected_predictions: list[str | None] = []
    batch_size = generator.choice(LOAD_BATCH_SIZES)
    for index in generator.choices(range(len(rows)), k=batch_size):
        row = rows[index]
        if generator.random() < INVALID_ROW_FRACTION:
            invalid_rows = [row | {"age": "old"}, row | {"age": [1]}, {"age": 30}, None]
            batch.append(generator.choice(invalid_rows))
            expected_predictions.append(None)
        else:
            batch.append(row)
            expected_predictions.append(predictions[index])
    return LoadRequest(json.dumps(batch).encode(), expected_predictions)


async def _apply_load(port: int, requests: list[LoadRequest]) -> LoadTotals:
    """Send random elements of `requests` to `port`. A dropped connection or a timeout raises."""
    totals = LoadTotals()
    deadline = time.perf_counter() + LOAD_SECONDS

    async def run_client(seed: int) -> None:
        generator = random.Random(seed)
        async with open_connection(port) as connection:
            while time.perf_counter() < deadline:
                request = generator.choice(requests)
                status_code, body = await connection.send_request("POST", "/predict", request.body)
                totals.request_count += 1
                totals.row_count += len(request.expected_predictions)
                totals.lost_count += not _is_expected_response(request, status_code, body)

    async def sample_memory() -> None:
        for _ in range(MEMORY_SAMPLE_COUNT):
            await asyncio.sleep(LOAD_SECONDS / MEMORY_SAMPLE_COUNT)
            resident_bytes = await read_metric(port, "process_resident_memory_bytes")
            totals.resident_megabytes.append(resident_bytes / BYTES_PER_MB)

    await asyncio.gather(sample_memory(), *map(run_client, range(LOAD_CLIENT_COUNT)))
    return totals


def _is_expected_response(request: LoadRequest, status_code: int, body: bytes) -> bool:
    expected_status_code = 200 if any(request.expected_predictions) else 422
    if status_code != expected_status_code:
        return False
    entries = msgspec.json.decode(body, type=list[ResponseEntry])
    actual = [(entry.row, entry.prediction) for entry in entries]
    return actual == list(enumerate(request.expected_predictions))
