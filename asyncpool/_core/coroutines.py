"""The coroutines of the dispatcher and of an attempt, which are apart as they cannot be compiled.

An attempt's frames end up in tracebacks, so they must not refer to the job. That cycle would put
off logging an unread failure.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from inspect import isawaitable
from typing import TYPE_CHECKING, Any

from asyncpool._base.durable import NotRetried
from asyncpool._base.functions import name_of
from asyncpool._base.hooks import Attempt, Wrapped, Wrapper, with_own_error
from asyncpool._core.record import CURRENT, interruption_of

if TYPE_CHECKING:
    from asyncpool._core.pool import PoolCore


class NotAwaitable(TypeError, NotRetried):
    """A job's function returned something that cannot be awaited."""


async def dispatch(core: PoolCore) -> None:
    """The dispatcher's task: do a round, and sleep until there is more to do."""
    clock, dispatcher, task = core.clock, core.dispatcher, core.dispatcher_task
    if task.task is None:
        await asyncio.sleep(0)  # an eager task factory started us inside `submit`
    while True:
        now = clock.now()
        if dispatcher.do_round(now):
            await asyncio.sleep(0)
        elif (wakeup := task.fall_asleep(now)) is not None:
            await wakeup
        else:
            return


async def call(fn: Callable[..., object], args: tuple[Any, ...]) -> object:
    awaitable = fn(*args)
    if not isawaitable(awaitable):
        raise NotAwaitable(
            f"{name_of(fn)}() returned {type(awaitable).__name__}, which cannot be awaited: "
            "a job is an async def with no yield, or asyncpool.in_thread(fn)"
        )
    return await awaitable


async def call_wrapped(
    fn: Callable[..., object],
    args: tuple[Any, ...],
    attempt: Attempt,
    wrappers: tuple[Wrapper, ...],
) -> object:
    wrapped = Wrapped("wrapper", wrappers, attempt)
    own: BaseException | None = None
    seen: BaseException | None = None
    try:
        return await call(fn, args)
    except asyncio.CancelledError:
        seen = interruption_of(CURRENT.get())
        raise
    except BaseException as error:
        own = seen = error
        raise
    finally:
        with_own_error(own, partial(wrapped.exit, seen))
        del own, seen
