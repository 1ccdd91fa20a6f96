"""The FastAPI application: `POST /predict`, `/health`, `/metrics` and `/openapi.json`."""

import asyncio
import logging
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect

from end2_lightning.serving.http_api.handler import BatchResult, PredictionHandler
from end2_lightning.serving.http_api.json_codec import encode_json
from end2_lightning.serving.http_api.metrics import ServiceMetrics
from end2_lightning.serving.http_api.openapi import build_component_schemas, build_predict_operation
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.version import __version__

# One worker parses JSON while the other runs the model, which releases the GIL. More would only use more memory.
WORKER_COUNT = 2
# A switch to a worker thread costs as much as one row of a small model. A body of at most this size is therefore
# handled in the event loop, provided that the previous such body took at most this time.
MAX_INLINE_BODY_BYTES = 4096
MAX_INLINE_SECONDS = 0.01
JSON_MEDIA_TYPE = "application/json"

logger = logging.getLogger(__name__)


class PredictEndpoint:
    """Responds to `POST /predict`.

    Args:
        handler: Predicts for a body.
        metrics: Counts the requests and rows.
        max_body_bytes: The maximum size of a body.
    """

    def __init__(
        self, handler: PredictionHandler, metrics: ServiceMetrics, max_body_bytes: int
    ) -> None:
        self._handler = handler
        self._metrics = metrics
        self._max_body_bytes = max_body_bytes
        self._workers = ThreadPoolExecutor(WORKER_COUNT)
        self._is_model_fast = False

    async def predict(self, request: Request) -> Response:
        """Predict for one row, or for a list of rows."""
        start_time = time.perf_counter()
        try:
            body = await self._read_body(request)
            result = await self._run_handler(body)
            self._metrics.record_rows(result)
            response = _build_result_response(result)
        except UserError as error:
            status = HTTPStatus.BAD_REQUEST
            if error.code == "limit_exceeded":
                status = HTTPStatus.CONTENT_TOO_LARGE
            response = _build_error_response(status, str(error), error.code)
        except ClientDisconnect:
            message = "The connection was closed before the end of the body."
            response = _build_error_response(HTTPStatus.BAD_REQUEST, message, "incomplete_body")
        except Exception as error:
            _log_failure(error)
            message = f"The prediction failed with {type(error).__name__}. The server's log has the stack trace."
            status = HTTPStatus.INTERNAL_SERVER_ERROR
            response = _build_error_response(status, message, "internal_error")
        self._metrics.record_request(response.status_code, time.perf_counter() - start_time)
        return response

    async def _read_body(self, request: Request) -> bytes:
        """Return the body of `request`. One above the limit raises `UserError` before the excess is read."""
        self._check_body_size(int(request.headers.get("content-length", 0)))
        chunks = []
        byte_count = 0
        async for chunk in request.stream():
            byte_count += len(chunk)
            self._check_body_size(byte_count)
            chunks.append(chunk)
        return b"".join(chunks)

    def _check_body_size(self, byte_count: int) -> None:
        if byte_count > self._max_body_bytes:
            raise UserError(
                f"The request body exceeds the limit of {self._max_body_bytes:,} bytes. "
                "Send smaller batches, or raise max_body_mb.",
                code="limit_exceeded",
            )

    async def _run_handler(self, body: bytes) -> BatchResult:
        """Predict for `body`, in a worker thread unless it is quick, so that `/health` always responds."""
        loop = asyncio.get_running_loop()
        if len(body) > MAX_INLINE_BODY_BYTES:
            return await loop.run_in_executor(self._workers, self._handler.predict_body, body)
        if self._is_model_fast:
            return self._predict_small_body(body)
        return await loop.run_in_executor(self._workers, self._predict_small_body, body)

    def _predict_small_body(self, body: bytes) -> BatchResult:
        start_time = time.perf_counter()
        result = self._handler.predict_body(body)
        if result.predicted_count:
            self._is_model_fast = time.perf_counter() - start_time <= MAX_INLINE_SECONDS
        return result


def create_app(handler: PredictionHandler, model_name: str, max_body_bytes: int) -> FastAPI:
    """Create the application. It runs the model once, so a model that cannot predict fails here.

    Args:
        handler: Predicts for the body of a request.
        model_name: The title of the OpenAPI document, which `/health` returns too.
        max_body_bytes: The maximum size of a request's body.
    """
    metrics = ServiceMetrics()
    endpoint = PredictEndpoint(handler, metrics, max_body_bytes)
    # FastAPI's HTML pages are disabled, because they load scripts from other hosts.
    app = FastAPI(title=model_name, version=__version__, docs_url=None, redoc_url=None)
    app.add_api_route("/predict", endpoint.predict, methods=["POST"], operation_id="predict")

    @app.get("/health", operation_id="get_health")
    async def get_health() -> dict[str, str]:
        """Report that the model is loaded."""
        return {"status": "ok", "model": model_name}

    @app.get("/metrics", operation_id="get_metrics", response_class=PlainTextResponse)
    async def get_metrics() -> Response:
        """Return the counters in the Prometheus text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    # FastAPI caches this dict, and serves it as /openapi.json.
    document = app.openapi()
    operation = document["paths"]["/predict"]["post"]
    operation.update(build_predict_operation(handler.max_row_count, max_body_bytes))
    document["components"] = {"schemas": build_component_schemas(handler)}
    return app


def _build_result_response(result: BatchResult) -> Response:
    status = HTTPStatus.OK
    if result.invalid_count and not result.predicted_count:
        status = HTTPStatus.UNPROCESSABLE_CONTENT
    return Response(result.body, status.value, media_type=JSON_MEDIA_TYPE)


def _build_error_response(status: HTTPStatus, message: str, code: str) -> Response:
    body = encode_json({"error": message, "code": code})
    return Response(body, status.value, media_type=JSON_MEDIA_TYPE)


def _log_failure(error: Exception) -> None:
    """Log the type and the stack trace of `error`. Its message and its cause are omitted, as they may quote a row."""
    stack_trace = "".join(traceback.format_tb(error.__traceback__))
    logger.error("POST /predict failed with %s:\n%s", type(error).__name__, stack_trace.rstrip())
