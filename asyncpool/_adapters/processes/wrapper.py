"""Makes a function into one that runs in another process."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar, overload

from asyncpool._adapters.blocking import check_function, outweighs_cancellation
from asyncpool._adapters.processes import shadowed
from asyncpool._adapters.processes.call import Call, Target
from asyncpool._adapters.processes.cores import Processes, fleet_of
from asyncpool._base import checks
from asyncpool._base.names import name_of

T = TypeVar("T")
P = ParamSpec("P")


@overload
def in_process(
    fn: Callable[P, Coroutine[Any, Any, T]], cores: Processes | None = None
) -> Callable[P, Coroutine[Any, Any, T]]: ...


@overload
def in_process(
    fn: Callable[P, T], cores: Processes | None = None
) -> Callable[P, Coroutine[Any, Any, T]]: ...


def in_process(fn: Callable[..., Any], cores: Processes | None = None) -> Callable[..., Any]:
    """Run a function in one of `cores`, or of a shared default set. All that it needs is pickled.

    A process runs one plain call at a time, or many async ones. Cancelling a plain call kills its
    process, and cancelling an async one cancels its task there. Either way the call returns only
    once that work has ended.
    """
    if isinstance(fn, Processes):
        raise TypeError("in_process() takes the function first: write in_process(fn, cores)")
    check_function("in_process", fn)
    if cores is not None:
        checks.instance("cores", cores, Processes, "a Processes")
    target = Target(fn, name_of(fn), _is_async(fn))

    @wraps(fn, updated=())
    async def call(*args: Any, **kwargs: Any) -> Any:
        fleet = fleet_of(cores)
        remote = Call(target, args, kwargs)
        fleet.place(remote)
        try:
            await remote.ended.wait_out(remote.has_ended, remote.cancel)
        except asyncio.CancelledError:
            if remote.was_cut_short():
                raise
            value, error = remote.outcome()
            if not outweighs_cancellation(error, call):
                raise
        else:
            value, error = remote.outcome()
        if error is None:
            return value
        try:
            raise error
        finally:
            del error  # or its traceback would be a cycle

    call.__qualname__ = target.name
    target.keys = shadowed.note(call, target.name)
    return call


def _is_async(fn: object) -> bool:
    while isinstance(fn, partial):
        fn = fn.func
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)
