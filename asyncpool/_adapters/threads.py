"""Runs plain functions as jobs, in anyio's threads."""

from collections.abc import Callable, Coroutine
from functools import partial, wraps
from math import inf
from typing import Any, ParamSpec, TypeVar

import anyio
import anyio.to_thread

from asyncpool._adapters.blocking import check_blocking, to_the_end, without_stop_iteration
from asyncpool._base.names import name_of

T = TypeVar("T")
P = ParamSpec("P")


def in_thread(fn: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Make a blocking function async. Only the pool limits how many threads run.

    A thread cannot be stopped, so a cancelled call waits until it returns. The function may
    poll `anyio.from_thread.check_cancelled()` to return early.
    """
    check_blocking("in_thread", fn)

    @wraps(fn, updated=())
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        work = partial(without_stop_iteration, partial(fn, *args, **kwargs))
        unlimited = anyio.CapacityLimiter(inf)
        return await to_the_end(partial(anyio.to_thread.run_sync, work, limiter=unlimited), call)

    call.__qualname__ = name_of(fn)
    return call
