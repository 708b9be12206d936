"""Waits with a time limit."""

import asyncio
from contextlib import suppress

from asyncpool._base.loans import Loans


async def wait_at_most(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


class StoppableTimeout:
    """Stops a task's `limit` while the task only waits for a process."""

    def __init__(self, limit: asyncio.Timeout) -> None:
        self._limit = limit
        self._time_left: float | None = None

    def follow(self, loans: Loans) -> None:
        now, when = asyncio.get_running_loop().time(), self._limit.when()
        with suppress(RuntimeError):  # it has expired, or its block is over
            if loans.only_waits and when is not None:
                self._limit.reschedule(None)
                self._time_left = when - now
            elif not loans.only_waits and self._time_left is not None:
                self._limit.reschedule(now + self._time_left)
                self._time_left = None
