"""Start a server on loopback, and send it requests. The client is minimal, so that it leaves the CPU to the server."""

import asyncio
import re
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

HOST = "127.0.0.1"
REQUEST_TIMEOUT_SECONDS = 60


@contextmanager
def start_server(*arguments: str) -> Iterator[int]:
    """Run Python with `arguments`, and yield the port of the URL in its first line of output."""
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            match = re.search(rf"{HOST}:([0-9]+)", process.stdout.readline())
            if match is None:
                raise RuntimeError(f"{command} printed no URL.")
            yield int(match[1])
        finally:
            process.terminate()


@dataclass(frozen=True)
class Connection:
    """A persistent HTTP/1.1 connection."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def send_request(self, method: str, path: str, body: bytes = b"") -> tuple[int, bytes]:
        """Send `body` with that `method` to `path`, and return the status code and the body of the response."""
        head = f"{method} {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(body)}\r\n\r\n"
        async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
            self.writer.write(head.encode() + body)
            response_head = await self.reader.readuntil(b"\r\n\r\n")
            _, _, length_line = response_head.partition(b"content-length:")
            response_body = await self.reader.readexactly(int(length_line.split()[0]))
        return int(response_head.split()[1]), response_body


@asynccontextmanager
async def open_connection(port: int) -> AsyncIterator[Connection]:
    """Yield a connection to `port` on loopback."""
    reader, writer = await asyncio.open_connection(HOST, port)
    try:
        yield Connection(reader, writer)
    finally:
        writer.close()


async def read_metric(port: int, name: str) -> float:
    """Return the sum of the Prometheus samples called `name`, from the server on `port`."""
    async with open_connection(port) as connection:
        _, body = await connection.send_request("GET", "/metrics")
    total = 0.0
    for family in text_string_to_metric_families(body.decode()):
        total += sum(sample.value for sample in family.samples if sample.name == name)
    return total
