"""Runs plain functions as jobs, in anyio's processes."""

import asyncio
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import anyio
import anyio.to_process

from asyncpool._adapters.blocking import check_blocking, without_stop_iteration
from asyncpool._base.names import name_of
from asyncpool._base.waiting import Signal
from asyncpool._core.running import is_the_whole_job

T = TypeVar("T")
P = ParamSpec("P")


def in_process(fn: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Make a CPU-bound function async, in one of at most a process for each CPU.

    The function, its arguments and its result are pickled. Cancelling a call kills its process.
    """
    check_blocking("in_process", fn)
    name = name_of(fn)

    @wraps(fn, updated=())
    async def call(*args: P.args, **kwargs: P.kwargs) -> T:
        # As a decorator, we have taken the name that pickle would find `fn` by.
        decorates = getattr(sys.modules.get(call.__module__), name, None) is call
        target = partial(_call_undecorated, call) if decorates else fn
        request = _pickled(
            partial(target, *args, **kwargs),
            f"{name}() or its arguments, to send to a process "
            "(use a function defined at the top of a module, and plain data)",
        )
        run = partial(anyio.to_process.run_sync, _serve, request, name, cancellable=True)
        try:
            result, error = pickle.loads(await _to_the_end(run, call))
        except anyio.BrokenWorkerProcess as broken:
            raise anyio.BrokenWorkerProcess(
                f"the process that ran {name}() died. If every call does this: it imports "
                "your script with no arguments: move the work under if __name__ == '__main__'"
            ) from broken
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    call.__qualname__ = name
    return call


async def _to_the_end(run: Callable[[], Awaitable[T]], caller: object) -> T:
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


def _call_undecorated(decorated: Any, /, *args: Any, **kwargs: Any) -> Any:
    return decorated.__wrapped__(*args, **kwargs)


def _pickled(value: object, what: str) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise TypeError(f"cannot pickle {what}: {error}") from error


def _serve(request: bytes, name: str) -> bytes:
    """Runs in the worker process. Returns the pickled pair (result, error)."""
    # Ctrl-C reaches the whole process group, but what to stop is the parent's decision.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        with _output_discarded():
            result = without_stop_iteration(pickle.loads(request))
        return _pickled((result, None), f"the result of {name}()")
    except BaseException as error:
        portable = _portable(error, name)
        portable.add_note("In the worker process:\n" + traceback.format_exc().rstrip())
        return pickle.dumps((None, portable))


@contextmanager
def _output_discarded() -> Iterator[None]:
    """Keep C code and subprocesses off anyio's pipes, which they would garble or fill."""
    results = os.dup(1)
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), 1)
        os.dup2(null.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(results, 1)
        os.close(results)


def _portable(error: BaseException, name: str) -> Exception:
    """The error, unless it would not survive pickling or would stop the parent's loop."""
    try:
        if isinstance(error, Exception):
            pickle.loads(pickle.dumps(error))
            return error
        return RuntimeError(f"{name}() raised {error!r}")
    except Exception:
        return RuntimeError(f"{name}() raised {error!r}, which cannot be pickled")
