"""The Prometheus metrics of the service. No label depends on the content of a request."""

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from end2_lightning.serving.http_api.handler import BatchResult

DURATION_BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class ServiceMetrics:
    """Counts the requests and rows of `POST /predict`.

    Attributes:
        registry: Holds these metrics, and the CPU time and memory of the process.
    """

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._requests = Counter(
            "end2_requests", "Requests to /predict.", ["status"], registry=self.registry
        )
        self._durations = Histogram(
            "end2_request_duration_seconds",
            "The duration of requests to /predict.",
            buckets=DURATION_BUCKET_SECONDS,
            registry=self.registry,
        )
        self._predicted_rows = self._create_counter("predicted_rows", "Rows with a prediction.")
        self._invalid_rows = self._create_counter("invalid_rows", "Rows with an error.")
        self._ood_rows = self._create_counter("ood_rows", "Predictions with is_ood.")
        self._accepted_rows = self._create_counter(
            "accepted_rows", "Predictions with accept, which requires decision.max_error."
        )

    def _create_counter(self, name: str, description: str) -> Counter:
        return Counter(f"end2_{name}", description, registry=self.registry)

    def record_request(self, status_code: int, seconds: float) -> None:
        """Count one response with that `status_code`, which took `seconds`."""
        self._requests.labels(str(status_code)).inc()
        self._durations.observe(seconds)

    def record_rows(self, result: BatchResult) -> None:
        """Count the rows of `result`."""
        self._predicted_rows.inc(result.predicted_count)
        self._invalid_rows.inc(result.invalid_count)
        self._ood_rows.inc(result.ood_count)
        self._accepted_rows.inc(result.accepted_count)
