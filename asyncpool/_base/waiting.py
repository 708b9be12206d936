"""Ways to wait that stay cheap with many waiters, and safe under cancellation."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Final

import anyio


class Deadlock(RuntimeError):
    """Thrown into a wait that could never end."""


_INTERRUPTIONS: Final = (asyncio.CancelledError, Deadlock)


def wake(future: asyncio.Future[None], *_: object) -> None:
    if not future.done():
        future.set_result(None)


def call_from_thread(
    loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: object
) -> None:
    """Have the loop make a call, in an empty context, unless it has closed."""
    try:
        loop.call_soon_threadsafe(callback, *args, context=Context())
    except RuntimeError:
        pass


class Notifier:
    """Wakes whoever waits at that moment. Unlike `asyncio.Event`, a waiter leaves in O(1)."""

    __slots__ = ("waiters",)

    def __init__(self) -> None:
        self.waiters: dict[asyncio.Future[None], None] = {}

    def notify(self) -> None:
        for future in self.waiters:
            wake(future)
        self.waiters.clear()

    async def wait(self) -> None:
        future = asyncio.get_running_loop().create_future()
        self.waiters[future] = None
        try:
            await future
        finally:
            self.waiters.pop(future, None)

    async def wait_through_cancellation(
        self, done: Callable[[], bool], on_cancel: Callable[[BaseException], object]
    ) -> None:
        """Wait for `done()`. Each interruption goes to `on_cancel`; the first is raised after."""
        try:
            while not done():
                await self.wait()
        except _INTERRUPTIONS as first:
            on_cancel(first)
            # Unshielded, a cancelled anyio scope would cancel this wait at every loop step.
            with anyio.CancelScope(shield=True):
                while not done():
                    try:
                        await self.wait()
                    except _INTERRUPTIONS as another:
                        on_cancel(another)
            raise
