"""Requests that ride out a store's interruptions."""

import asyncio
from collections.abc import Awaitable, Callable
from math import inf
from typing import Final, TypeVar

from asyncpool._base.log import log
from asyncpool.distributed.errors import BrokerError
from asyncpool.distributed.waiting import wait_at_most

T = TypeVar("T")

PATIENCE: Final = 30.0  # seconds that a request is retried for, which outlasts an election
WARN_AFTER: Final = 10.0
RETRY_EVERY: Final = 0.25


class TransientError(Exception):
    """A request failed for a reason that passes."""


class NoAnswer(BrokerError):
    """That reason did not pass in time."""

    reason = ""


class Retrier:
    def __init__(self, store: str, pause: float = RETRY_EVERY) -> None:
        self._store = store
        self._pause = pause
        self._warned_at = -inf

    async def with_retries(
        self, request: Callable[[], Awaitable[T]], patience: float = PATIENCE
    ) -> T:
        """Repeat a request while it raises `TransientError`. It must be safe to repeat."""
        loop = asyncio.get_running_loop()
        began = loop.time()
        while True:
            try:
                return await request()
            except TransientError as error:
                now = loop.time()
                if now >= began + patience:
                    failure = NoAnswer(f"{self._store} was not ready for {PATIENCE:g} s: {error}")
                    failure.reason = str(error)
                    raise failure from None
                if now >= max(began + WARN_AFTER, self._warned_at + PATIENCE):
                    self._warned_at = now
                    log.warning(f"waiting for {self._store}", error=str(error))
            await asyncio.sleep(self._pause)


class LogOnce:
    """Logs a trouble once, and not at each try."""

    def __init__(self, event: str, **fields: object) -> None:
        self._event = event
        self._fields = fields
        self._last = ""

    def log(self, error: Exception) -> None:
        if self._last != str(error):
            self._last = str(error)
            log.warning(self._event, **self._fields, error=self._last)

    def reset(self) -> None:
        self._last = ""


async def keep_doing(
    chore: Callable[[], Awaitable[None]],
    every: float | Callable[[], float],
    sooner: asyncio.Event | None = None,
    *,
    rest: float,
    check_open: Callable[[], None],
) -> None:
    """Through any refusal, until the connection is closed. Turns begin at least `rest` apart."""
    sooner, warning = sooner or asyncio.Event(), LogOnce("cannot look after the app's jobs")
    loop = asyncio.get_running_loop()
    while True:
        sooner.clear()
        began = loop.time()
        try:
            await chore()
            warning.reset()
        except BrokerError as error:
            check_open()
            warning.log(error)
        period = every() if callable(every) else every
        if (wait := began + min(period, rest) - loop.time()) > 0:
            await asyncio.sleep(wait)
        if (wait := began + period - loop.time()) > 0:
            await wait_at_most(sooner, wait)
