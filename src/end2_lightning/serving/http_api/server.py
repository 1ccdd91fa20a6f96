"""Load a saved model, and serve it with uvicorn."""

import ipaddress
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI

from end2_lightning.serving.http_api.app import create_app
from end2_lightning.serving.http_api.handler import PredictionHandler
from end2_lightning.serving.loading import load_predictor
from end2_lightning.serving.thread_options import ThreadOptions
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError

BYTES_PER_MB = 10**6
# Longer than the usual 60 seconds of a load balancer, which would otherwise reuse a connection as it is closed.
KEEP_ALIVE_SECONDS = 75


@dataclass(frozen=True)
class ServerOptions:
    """The options of `end2 serve`.

    Attributes:
        host: The address to bind.
        port: The TCP port. With 0, the system chooses a free one.
        max_body_mb: The maximum size of a request's body, in megabytes.
        max_rows: The maximum number of rows in a request.
        threads: The number of threads of one model call. With None, the runtime uses all cores.
        trust: Whether the model may run code from outside this package.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    max_body_mb: float = 16
    max_rows: int = 10_000
    threads: int | None = None
    trust: bool = False

    @property
    def max_body_bytes(self) -> int:
        return round(self.max_body_mb * BYTES_PER_MB)


def serve_model(run_path: Path, options: ServerOptions, reading_options: dict[str, Any]) -> None:
    """Serve a saved model until SIGINT or SIGTERM, and then finish the requests in progress.

    Args:
        run_path: A run directory, a bundle directory or an .onnx file.
        options: The address and the limits.
        reading_options: The parse options of a table's cells, as in `predict`.
    """
    # Spinning threads would take the cores from the workers that parse other requests.
    thread_options = ThreadOptions(options.threads, allows_spinning=False)
    predictor = load_predictor(run_path, options.trust, thread_options)
    handler = PredictionHandler(predictor, reading_options, options.max_rows)
    app = create_app(handler, run_path.resolve().name, options.max_body_bytes)

    with open_listener(options.host, options.port) as listener:
        host = listener.getsockname()[0]
        if not ipaddress.ip_address(host).is_loopback:
            diagnostics.emit_warning(
                "public_address",
                f"host={options.host} is reachable from other machines, and the service has no authentication or TLS.",
                "Put a reverse proxy in front of it.",
            )
        console.print_message(
            f"Serving {run_path} at {format_url(listener)} (POST /predict; /health, /metrics, /openapi.json). "
            f"A request may have {options.max_body_mb:g} MB and {options.max_rows:,} rows."
        )
        create_server(app).run([listener])


def create_server(app: FastAPI) -> uvicorn.Server:
    """Return a server for `app`. It has no access log, because a URL may contain a row's values."""
    config = uvicorn.Config(
        app,
        ws="none",
        log_level="warning",
        access_log=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    return uvicorn.Server(config)


def open_listener(host: str, port: int) -> socket.socket:
    """Return a TCP socket that listens on `host` and `port`, or raise `UserError`."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot listen on host={host} port={port} ({error}). Set another port or host.",
            code="address_unavailable",
        ) from error
    # Accepted sockets inherit this option. Without it, a response's body waits for the ACK of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def format_url(listener: socket.socket) -> str:
    """Return the HTTP URL of the address on which `listener` listens."""
    host, port, *_ = listener.getsockname()
    if listener.family == socket.AF_INET6:
        host = f"[{host}]"
    return f"http://{host}:{port}"
