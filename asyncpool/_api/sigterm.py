"""Lets SIGTERM unwind a program, as Ctrl-C does, before it kills it."""

import asyncio
import atexit
import signal
import sys
import threading
from collections.abc import Coroutine
from contextlib import suppress
from types import TracebackType
from typing import Any, Final, Self, TypeVar

from asyncpool._base.signals import OwnHandler

T = TypeVar("T")

STATUS: Final = 128 + signal.SIGTERM  # as a shell reports it


class Termination:
    """A signal handler for as long as its block runs, if the program has none of its own."""

    def __init__(self) -> None:
        self._main: asyncio.Task[Any] | None = None
        self._was_asked = False

    def __enter__(self) -> Self:
        is_unhandled = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        if is_unhandled and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, OwnHandler(self))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if getattr(signal.getsignal(signal.SIGTERM), "func", None) is self:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self._was_asked:
            # Not `atexit`, which runs only once every other thread has ended.
            threading._register_atexit(_die)  # type: ignore[attr-defined]  # noqa: SLF001
            if error is None or isinstance(error, asyncio.CancelledError):
                raise SystemExit(STATUS) from None

    def __call__(self, *_: object) -> None:
        is_first, self._was_asked = not self._was_asked, True
        if not (is_first and self._main is not None and self._main.cancel()):
            raise SystemExit(STATUS)
        self._main.get_loop().call_soon_threadsafe(lambda: None)  # it may be asleep

    async def cancelling(self, main: Coroutine[Any, Any, T]) -> T:
        self._main = asyncio.current_task()
        return await main


def _die() -> None:
    """Python does the same after a `KeyboardInterrupt`, so that a supervisor learns the cause."""
    import multiprocessing

    if multiprocessing.parent_process() is None:  # a forked child's would be its parent's
        atexit._run_exitfuncs()  # noqa: SLF001
    for stream in sys.stdout, sys.stderr:
        with suppress(Exception):
            stream.flush()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
