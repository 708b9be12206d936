"""A pipe from a parent to its child. The system closes it when the parent dies, however it does."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, NoReturn

if sys.platform == "linux":
    import fcntl

_held: set[Any] = set()  # the parent's ends


class Lifeline:
    """The parent's side. If it `is_fatal`, it carries no message, and its end kills the child."""

    def __init__(self, is_fatal: bool) -> None:
        self._reader, self._writer = Pipe(duplex=False)
        self._is_fatal = is_fatal
        _held.add(self._writer)

    def for_child(self) -> "Parent":
        return Parent(self._reader)

    def child_has_started(self, pid: int) -> None:
        if sys.platform == "linux" and self._is_fatal:
            # The kernel does the killing, as a thread cannot while C code holds the GIL.
            fcntl.fcntl(self._reader, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(self._reader, fcntl.F_SETFL, os.O_ASYNC)
            fcntl.fcntl(self._reader, fcntl.F_SETOWN, pid)
        self._reader.close()

    def tug(self) -> None:
        with suppress(OSError):  # the child has ended
            self._writer.send_bytes(b"")

    def close(self) -> None:
        _held.discard(self._writer)
        self._reader.close()
        self._writer.close()


class Parent:
    """The child's side."""

    def __init__(self, reader: Any) -> None:
        self._reader = reader

    def watch(self, on_tug: Callable[[], object], on_death: Callable[[], object]) -> None:
        """Both are called in another thread."""

        def listen() -> None:
            with suppress(EOFError, OSError):
                while True:
                    self._reader.recv_bytes()
                    on_tug()
            on_death()

        threading.Thread(target=listen, name="asyncpool lifeline", daemon=True).start()

    def die_with(self) -> None:
        """For a fatal lifeline. The processes that this one started die too."""
        if sys.platform == "linux":
            while not fcntl.fcntl(self._reader, fcntl.F_GETOWN) and not self._reader.poll(0.001):
                pass  # the parent names this process as the one to kill, and must not undo this:
            fcntl.fcntl(self._reader, fcntl.F_SETOWN, -os.getpid())
        self.watch(die, die)


def die() -> NoReturn:
    """End this child at once, with its group."""
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _let_go_in_fork() -> None:
    """Or a fork that outlived the parent would keep the parent's children alive."""
    while _held:
        _held.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_fork)
