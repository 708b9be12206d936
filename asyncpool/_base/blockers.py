"""What a task is blocked on, through asyncio's own ways of waiting for other tasks.

asyncio has no public call for this before Python 3.14, so it reads private attributes. If one of
them goes, less is seen, and nothing is wrong.
"""

import asyncio
from collections import deque
from collections.abc import Iterable
from typing import Any

from asyncpool._base.stacks import frames_of


def blockers_of(task: asyncio.Future[Any]) -> set[object]:
    """The tasks and futures that must all get on before this task can, itself among them."""
    found: set[object] = set()
    frontier: list[Any] = [task]
    while frontier:
        waiter = frontier.pop()
        if waiter in found or not asyncio.isfuture(waiter) or waiter.done():
            continue
        awaited = _awaited_by(waiter)
        if awaited is not None:
            found.add(waiter)
            frontier += awaited
    return found


def interrupt(waiter: asyncio.Future[Any], error: Exception) -> None:
    """Have a blocked task, or whoever awaits a future, raise this."""
    future = getattr(waiter, "_fut_waiter", waiter)
    if future is not None and not future.done():
        future.set_exception(error)


def _awaited_by(waiter: Any) -> Iterable[object] | None:
    """None means that it is not blocked, or has a way out."""
    if not hasattr(waiter, "_fut_waiter"):
        return getattr(waiter, "_children", ())  # of a gather
    future = getattr(waiter, "_fut_waiter", None)
    if future is None or future.done():
        return None
    for frame in deque(frames_of(waiter), maxlen=1):
        if str(frame.f_globals.get("__name__")).startswith(("asyncio.", "anyio.")):
            names = frame.f_locals
            if names.get("timeout") or names.get("return_when") == asyncio.FIRST_COMPLETED:
                return None
            return [future, *names.get("fs", ()), *getattr(names.get("self"), "_tasks", ())]
    return [future]
