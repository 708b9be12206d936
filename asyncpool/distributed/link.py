"""The connection to NATS, and requests that ride out its interruptions."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from math import inf
from typing import Any, Final, TypeVar

import nats.errors
from nats.aio.client import Client
from nats.js.errors import APIError, ServiceUnavailableError

from asyncpool.distributed.errors import BrokerError
from asyncpool.log import logger

T = TypeVar("T")

PATIENCE: Final = 30.0  # seconds that a request is retried for, which outlasts an election
# JetStream's codes for "not now": no leader, no answer from the cluster, a stream offline.
_TRY_AGAIN: Final = frozenset({10008, 10009, 10118, 10119, 10158})


class Link:
    def __init__(self) -> None:
        self.client = Client()
        self.js = self.client.jetstream(timeout=5)
        self.on_change: set[Callable[[], None]] = set()  # called on a reconnect, and on closing
        self._last_error: Exception | None = None
        self._connected = False
        self.reconnected_at = -inf

    async def open(self, url: str, options: Mapping[str, Any]) -> None:
        servers = [server.strip() for server in url.split(",")]

        async def reconnected() -> None:
            logger().info("reconnected to NATS")
            self._last_error = None
            self.reconnected_at = asyncio.get_running_loop().time()
            self._notify()
            if "reconnected_cb" in options:
                await options["reconnected_cb"]()

        settings = {"error_cb": self._note_error, "reconnect_time_wait": 0.25, **options}
        settings |= {"reconnected_cb": reconnected, "max_reconnect_attempts": 1}
        try:
            # nats-py fills in a missing scheme or port only for a lone string.
            await self.client.connect(servers if len(servers) > 1 else servers[0], **settings)
        except (nats.errors.Error, OSError, ValueError) as error:
            cause = self._last_error or error
            # Credentials end at an @. The cause is not chained, as a URL parser may quote them.
            where = url.rpartition("@")[2]
            reason = "not a valid URL" if isinstance(cause, ValueError) else str(cause)
            text = f"cannot connect to NATS at {where!r}: {reason or type(cause).__name__}"
            raise BrokerError(text) from None
        # A first connection should fail quickly; a lost one is worth waiting for.
        self.client.options["max_reconnect_attempts"] = options.get("max_reconnect_attempts", -1)
        self._connected = True

    async def close(self) -> None:
        self._connected = False
        with suppress(nats.errors.Error, OSError):
            if self.client.is_connected:
                await self.client.flush(timeout=2)
        with suppress(nats.errors.Error, OSError, RuntimeError):  # RuntimeError: uvloop's, if lost
            await self.client.close()
        self._notify()

    async def ask(self, request: Callable[[], Awaitable[T]], patience: float = PATIENCE) -> T:
        """Make a request, again and again while the server is away. It must be safe to repeat."""
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        give_up_at, cancels = loop.time() + patience, task.cancelling()
        while True:
            try:
                return await request()
            except nats.errors.ConnectionClosedError:
                raise BrokerError("the connection to NATS is closed") from None
            except (nats.errors.Error, OSError) as error:
                if isinstance(error, APIError) and not _is_passing(error):
                    raise
                if loop.time() >= give_up_at:
                    raise BrokerError(f"NATS did not answer for {patience:g} s: {error}") from error
            finally:
                # Python 3.11's wait_for, which nats-py uses, can swallow a cancellation.
                if task.cancelling() > cancels and not isinstance(
                    sys.exception(), asyncio.CancelledError
                ):
                    raise asyncio.CancelledError
            await asyncio.sleep(0.25)

    def _notify(self) -> None:
        for callback in list(self.on_change):
            callback()

    async def _note_error(self, error: Exception) -> None:
        if self._connected and type(error) is not type(self._last_error):  # once, not once a try
            logger().warning("trouble with NATS", error=str(error) or type(error).__name__)
        if self._connected or not isinstance(self._last_error, nats.errors.Error):
            self._last_error = error  # a refusal says more than the reset that follows it


def _is_passing(error: APIError) -> bool:
    code = getattr(error, "err_code", None)  # nats-py's key-value errors have none
    # A bare 503 is nats-py's word for "no responders".
    return code in _TRY_AGAIN or (type(error) is ServiceUnavailableError and not code)
