"""What threads and processes share."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio

from asyncpool._base.names import name_of
from asyncpool._base.waiting import Signal
from asyncpool._core.running import is_the_whole_job

T = TypeVar("T")


def check_blocking(adapter: str, fn: object) -> None:
    if inspect.iscoroutinefunction(fn):
        raise TypeError(f"{name_of(fn)} is async already: submit it without {adapter}()")
    if not callable(fn):
        raise TypeError(f"{adapter}() takes a function: write submit({adapter}(fn), arg)")


async def to_the_end(run: Callable[[], Awaitable[T]], caller: object) -> T:
    """Turn a native cancellation into anyio's kind, and wait for `run` to act on it."""
    scope, finished = anyio.CancelScope(), Signal()

    async def scoped() -> Any:
        with scope:
            return await run()

    task = asyncio.create_task(scoped())
    task.add_done_callback(lambda _: finished.notify())
    try:
        await finished.wait_out(task.done, lambda _: scope.cancel())
    except asyncio.CancelledError:
        task.result()  # an error of the function's own is not lost to the cancellation
        # Work that was done counts, unless more of the job follows, which must not go on.
        if scope.cancelled_caught or not is_the_whole_job(caller):
            raise
    return task.result()  # type: ignore[no-any-return]


def without_stop_iteration(work: Callable[[], T]) -> T:
    try:
        return work()
    except StopIteration as error:  # a future cannot carry it
        raise RuntimeError("the function raised StopIteration") from error
