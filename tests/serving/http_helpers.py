"""Helpers for the tests of `end2 serve`. Every server listens on a free loopback port."""

import json
import re
import signal
import subprocess
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import pytest
from helpers import ROOT

from end2_lightning.serving.http_api.server import create_server, format_url, open_listener

FIXTURES = ROOT / "tests" / "fixtures"
INPUTS = FIXTURES / "v2" / "inputs"
TIMEOUT_SECONDS = 120


def to_json_rows(frame):
    """Return the rows of `frame` as dicts of JSON values, with None for a missing value."""
    return json.loads(frame.to_json(orient="records", double_precision=15))


def assert_entries_match(entries, expected_frame):
    """Assert that the response `entries` have the columns and values of `predict`'s `expected_frame`."""
    expected_rows = to_json_rows(expected_frame)
    assert len(entries) == len(expected_rows)
    for entry, expected_row in zip(entries, expected_rows, strict=True):
        assert list(entry) == list(expected_row)
        for name, expected_value in expected_row.items():
            if isinstance(expected_value, float):
                assert entry[name] == pytest.approx(expected_value, rel=1e-4, abs=1e-5), name
            else:
                assert entry[name] == expected_value, name


def create_client(url):
    return httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False)


@contextmanager
def serve_in_thread(app):
    """Serve `app` in this process, and yield a client for it."""
    server = create_server(app)
    with open_listener("127.0.0.1", 0) as listener, create_client(format_url(listener)) as client:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()


@dataclass
class ServerProcess:
    """A running `end2 serve`. `output` and `exit_code` are set when it has stopped."""

    client: httpx.Client
    output: str
    exit_code: int | None = None


@contextmanager
def serve_in_subprocess(*command, environment=None):
    """Run `command` with port=0, yield its `ServerProcess`, and stop it with SIGINT."""
    process = subprocess.Popen(
        [*command, "port=0"],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A shell makes its background jobs ignore SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        first_line = process.stdout.readline()
        url_match = re.search(r"http://127\.0\.0\.1:[0-9]+", first_line)
        assert url_match, first_line
        with create_client(url_match[0]) as client:
            server = ServerProcess(client, first_line)
            yield server
        process.send_signal(signal.SIGINT)
        server.output += process.communicate(timeout=TIMEOUT_SECONDS)[0]
        server.exit_code = process.returncode
    finally:
        process.kill()
