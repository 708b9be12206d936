"""Serves `/metrics` and `/healthz` from threads, which answer while the loop is blocked."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from math import inf
from socketserver import ThreadingTCPServer
from time import monotonic
from typing import Any, Final

from asyncpool._base.log import log
from asyncpool.distributed._cli.health import HealthRegistry
from asyncpool.distributed._cli.loading import UsageError
from asyncpool.distributed._cli.metrics import exposition
from asyncpool.distributed._store.interface import QueueCounts, Store
from asyncpool.distributed.errors import BrokerError

COUNT_PATIENCE: Final = 3.0  # seconds that a scrape waits for the store
REST_FACTOR: Final = 4  # a slow count is followed by a rest this much longer than it took
QUICK_COUNT: Final = 0.5
LONGEST_REST: Final = 60.0
TEXT: Final = "text/plain; version=0.0.4; charset=utf-8"


class Backlog:
    """Counts the store's jobs for scrapes. Those that come together share one count."""

    def __init__(self) -> None:
        self._source: tuple[asyncio.AbstractEventLoop, Store] | None = None
        self._latest: QueueCounts | None = None
        self._rest_until = -inf
        self._counted = threading.Event()
        self._counted.set()
        self._lock = threading.Lock()

    @contextmanager
    def of(self, store: Store) -> Iterator[None]:
        self._source = asyncio.get_running_loop(), store
        try:
            yield
        finally:
            self._source = None

    def read(self, is_healthy: bool) -> QueueCounts | None:
        """A slow count is no outage, so the last one stands in while the workers are well."""
        if (source := self._source) is None:
            return None
        with self._lock:
            if self._counted.is_set() and monotonic() > self._rest_until:
                self._counted.clear()
                asyncio.run_coroutine_threadsafe(self._count(source[1]), source[0])
        return self._latest if self._counted.wait(COUNT_PATIENCE) or is_healthy else None

    async def _count(self, store: Store) -> None:
        began, census = monotonic(), None
        try:
            with suppress(BrokerError):
                census = await store.counts()
                if (effort := monotonic() - began) > QUICK_COUNT:
                    self._rest_until = monotonic() + min(REST_FACTOR * effort, LONGEST_REST)
        finally:
            self._latest = census
            self._counted.set()


@contextmanager
def serving(app: str, host: str, port: int, health: HealthRegistry) -> Iterator[Backlog]:
    backlog = Backlog()

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, body = answer(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Type", TEXT)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_HEAD = do_GET

        def handle(self) -> None:
            with suppress(ConnectionError):
                super().handle()

        def log_message(self, *_: Any, **__: Any) -> None:
            """Probes would drown the worker's own lines."""

    def answer(path: str) -> tuple[int, bytes]:
        troubles = health.troubles()
        if path == "/healthz":
            return 503 if troubles else 200, "\n".join([*(troubles or ["ok"]), ""]).encode()
        if path == "/metrics":
            return 200, exposition(app, health.metrics(), backlog.read(is_healthy=not troubles))
        return 404, b"try /metrics or /healthz\n"

    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    try:
        server = Server((host, port), Handler)
    except (OSError, TypeError) as error:  # the latter for a name that cannot be encoded
        raise UsageError(f"cannot serve metrics on {host!r}, port {port}: {error}") from None
    with server:
        threading.Thread(
            target=server.serve_forever, args=[0.1], name="asyncpool metrics", daemon=True
        ).start()
        log.info("serving metrics", host=host, port=server.server_address[1])
        try:
            yield backlog
        finally:
            server.shutdown()
