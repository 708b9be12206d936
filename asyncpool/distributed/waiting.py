"""Waits with a time limit, and the ending of waits."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from copy import copy
from typing import Any, Final

STEPS: Final = 20


async def wait_at_most(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


@asynccontextmanager
async def silence_limit(seconds: float) -> AsyncIterator[Callable[[], None]]:
    """A timeout that the function it gives starts afresh.

    Time is counted in steps, so that a stall of our own loop is not blamed on the server.
    """
    loop, steps = asyncio.get_running_loop(), 0
    timer: asyncio.TimerHandle

    def step() -> None:
        nonlocal timer, steps
        if (steps := steps + 1) < STEPS:
            timer = loop.call_later(seconds / STEPS, step)
        else:
            limit.reschedule(loop.time())

    def start_afresh() -> None:
        nonlocal steps
        steps = 0

    async with asyncio.timeout(None) as limit:
        timer = loop.call_later(seconds / STEPS, step)
        try:
            yield start_afresh
        finally:
            timer.cancel()


def settle(futures: Iterable[asyncio.Future[Any]], outcome: object) -> None:
    """Each gets an exception of its own, as raising one changes it."""
    for future in futures:
        if future.done():
            continue
        if isinstance(outcome, Exception):
            future.set_exception(copy(outcome))
        else:
            future.set_result(outcome)
