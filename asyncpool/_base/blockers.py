"""What a task is blocked on, through the usual ways of waiting for other tasks.

asyncio has no public call for this before Python 3.14, so it reads private attributes and frames.
"""

import asyncio
import gc
from collections.abc import Iterator, Mapping
from math import inf
from types import MethodType
from typing import Any, Final, NamedTuple

import anyio

from asyncpool._base.stacks import await_chain

DEEPEST: Final = 50  # tasks that await each other


class _Awaited(NamedTuple):
    members: list[Any]
    any_will_do: bool = False  # the first to end could end the wait


def holding_up(waiter: Any, endless: Mapping[Any, int], depth: int = 0) -> list[Any]:
    """Those of `endless` that keep a task or future from ending. None does if it has a way out.

    `endless` holds tasks and futures that wait for what will never come, and for how many such.
    """
    if depth > DEEPEST or waiter.done() or _has_time_limit(waiter):
        return []
    awaited = _awaited_by(waiter)
    futures = [member for member in awaited.members if asyncio.isfuture(member)]
    found = [holding_up(future, endless, depth + 1) for future in futures]
    others = len(awaited.members) - len(futures)
    if awaited.any_will_do and not (all(found) and others <= endless.get(waiter, 0)):
        return []
    return [each for some in found for each in some] + [waiter] * (waiter in endless)


def tasks_behind(waiter: Any, depth: int = 0) -> Iterator[asyncio.Task[Any]]:
    """The unfinished tasks that it waits for, however indirectly."""
    for member in _awaited_by(waiter).members if depth <= DEEPEST else ():
        if asyncio.isfuture(member) and not member.done():
            if isinstance(member, asyncio.Task):
                yield member
            yield from tasks_behind(member, depth + 1)


def raise_in(waiter: asyncio.Future[Any], error: Exception) -> None:
    """Have a blocked task, or whoever awaits a future, raise this."""
    future = getattr(waiter, "_fut_waiter", waiter)
    if future is not None and not future.done():
        future.set_exception(error)


def _awaited_by(waiter: Any) -> _Awaited:
    if not hasattr(waiter, "_fut_waiter"):
        return _Awaited(list(getattr(waiter, "_children", ())))  # of a gather
    library, names = _innermost(waiter)
    if library == "asyncio" and "fs" in names:
        return _Awaited(list(names["fs"]), names.get("return_when") == asyncio.FIRST_COMPLETED)
    if library == "asyncio" and "fut" in names:  # wait_for, in Python 3.11
        return _Awaited([names["fut"]])
    if library in ("asyncio", "anyio") and hasattr(names.get("self"), "_tasks"):
        # Any task in one of anyio's groups can cancel it.
        return _Awaited(list(getattr(names["self"], "_tasks", ())), library == "anyio")
    future = getattr(waiter, "_fut_waiter", None)
    return _Awaited([] if future is None else [future])


def _innermost(task: Any) -> tuple[str, Mapping[str, Any]]:
    """The library in which it waits, and the local names there if that is asyncio or anyio."""
    for _, frame in list(await_chain(task))[-1:]:
        library = str(frame.f_globals.get("__name__")).partition(".")[0]
        if library in ("asyncio", "anyio"):
            return library, frame.f_locals
    return "", {}


def _has_time_limit(task: Any) -> bool:
    """A `with` block's manager is in no variable, but the collector sees it."""
    if _innermost(task)[1].get("timeout") is not None:
        return True
    holders = [link for link, _ in await_chain(task)]
    seen = set(map(id, holders))
    while holders:
        for found in gc.get_referents(holders.pop()):
            held: Any = found.__self__ if type(found) is MethodType else found
            if issubclass(type(held), asyncio.Timeout) and held.when() is not None:
                return True
            if issubclass(type(held), anyio.CancelScope) and held.deadline < inf:
                return True
            if type(held).__module__ == "contextlib" and id(held) not in seen:
                seen.add(id(held))
                holders.append(getattr(held, "gen", None))  # such as that of `anyio.fail_after`
    return False
