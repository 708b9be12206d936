"""Starts, kills and reaps child processes, for `Processes` and for the command's workers.

Each is a fresh interpreter from `multiprocessing`, in its own process group.
"""

from __future__ import annotations

import asyncio
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import Context
from multiprocessing import Pipe
from typing import Any, NoReturn

from asyncpool._base.cpython import (
    before_children_are_joined,
    reap_unstarted,
    start_resource_tracker,
)
from asyncpool._base.functions import noop
from asyncpool._base.signals import STOP_SIGNALS, OwnHandler
from asyncpool._base.waiting import call_from_thread

if sys.platform == "linux":
    import fcntl

_held: set[Any] = set()  # the parent's ends


class ParentPipe:
    """The parent's end of a pipe to its child, which the system closes when the parent dies.

    If it `is_fatal`, it carries no message, and its end kills the child.
    """

    def __init__(self, is_fatal: bool) -> None:
        self._reader, self._writer = Pipe(duplex=False)
        self._is_fatal = is_fatal
        _held.add(self._writer)

    def for_child(self) -> Parent:
        return Parent(self._reader)

    def child_has_started(self, pid: int) -> None:
        if sys.platform == "linux" and self._is_fatal:
            # The kernel does the killing, as a thread cannot while C code holds the GIL.
            fcntl.fcntl(self._reader, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(self._reader, fcntl.F_SETFL, os.O_ASYNC)
            fcntl.fcntl(self._reader, fcntl.F_SETOWN, pid)
        self._reader.close()

    def request_stop(self) -> None:
        with suppress(OSError):  # the child has ended
            self._writer.send_bytes(b"")

    def close(self) -> None:
        _held.discard(self._writer)
        self._reader.close()
        self._writer.close()


class Parent:
    """The child's end of a `ParentPipe`."""

    def __init__(self, reader: Any) -> None:
        self._reader = reader

    def watch(self, on_stop_request: Callable[[], object], on_death: Callable[[], object]) -> None:
        """Call one or the other, in another thread, when the parent asks for a stop or dies."""

        def listen() -> None:
            with suppress(EOFError, OSError):
                while True:
                    self._reader.recv_bytes()
                    on_stop_request()
            on_death()

        threading.Thread(target=listen, name="asyncpool lifeline", daemon=True).start()

    def die_with(self) -> None:
        """Die when the parent does, with the processes that this one started. For a fatal pipe."""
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
    """Close our pipes, or a fork that outlived the parent would keep its children alive."""
    while _held:
        _held.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_fork)


_starting = threading.Lock()  # `multiprocessing` reaps every ended child whenever it starts one


class Subprocess:
    """Runs `target(parent, *args)`, deaf to SIGINT and SIGTERM. A thread starts and reaps it.

    `ended` gets its exit code, or the error that kept it from starting. By then the processes
    that it left in its group are killed. It is killed itself if this program exits.
    """

    def __init__(self, target: Callable[..., object], *args: object, dies_with_us: bool) -> None:
        self.pid: int | None = None
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[int | Exception | None] = self._loop.create_future()
        self._parent_pid = os.getpid()
        self._is_doomed = self._is_reaped = False
        self._lock = threading.Lock()  # so that a reaped child's pid gets no signal
        self._pipe = ParentPipe(is_fatal=dies_with_us)
        self._spare_at_exit = before_children_are_joined(self.kill)
        reaper = threading.Thread(
            target=self._supervise, args=(target, args), name="asyncpool child", daemon=True
        )
        try:
            Context().run(reaper.start)  # with no GIL, a thread would inherit ours, and keep a job
        except RuntimeError as error:
            self._report(error)

    def request_stop(self) -> None:
        with self._lock:
            self._pipe.request_stop()

    def kill(self) -> None:
        if os.getpid() != self._parent_pid:
            return  # a fork has inherited this object
        with self._lock:
            self._is_doomed = True
            if self.pid is not None and not self._is_reaped:
                with suppress(OSError):
                    os.kill(self.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
                _kill_group(self.pid)

    def _supervise(self, target: Callable[..., object], args: tuple[object, ...]) -> None:
        try:
            code = self._start_and_reap(target, args)
        except Exception as error:
            self._report(error.with_traceback(None))  # whose frames hold descriptors open
        else:
            self._report(code)

    def _start_and_reap(self, *work: object) -> int | None:
        """Start it and wait for its exit code.

        Its descriptors close on return. `close()` would break others who list the children.
        """
        arguments = self._pipe.for_child(), *work
        process = multiprocessing.get_context("spawn").Process(target=_main, args=arguments)
        try:
            with _starting, _fit_to_start():
                process.start()
        except BrokenPipeError as error:  # it died before it had read its orders
            return reap_unstarted(error)
        assert process.pid is not None
        self.pid = process.pid
        self._pipe.child_has_started(self.pid)
        if self._is_doomed:
            self.kill()
        process.join()
        with self._lock:
            self._is_reaped = True
        _kill_group(self.pid)
        with _starting:
            return process.exitcode

    def _report(self, ending: int | Exception | None) -> None:
        self._spare_at_exit()
        with self._lock:
            self._pipe.close()
        call_from_thread(self._loop, self.ended.set_result, ending)


def describe(code: int | None) -> str:
    """How a process ended, to follow "it"."""
    if code is None:
        return "ended, and other code took its exit status"
    if code >= 0:
        return f"exited with code {code}"
    name = {each.value: each.name for each in signal.Signals}.get(-code, f"signal {-code}")
    return f"was killed by {name}" + (", as when memory runs out" if name == "SIGKILL" else "")


def _kill_group(pid: int) -> None:
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)


@contextmanager
def _fit_to_start() -> Iterator[None]:
    this, main = multiprocessing.current_process(), sys.modules["__main__"]
    with ExitStack() as undo:
        if this.daemon:  # it may have no children lest they be orphaned, which ours cannot be
            this.daemon = False
            undo.callback(setattr, this, "daemon", True)
        if multiprocessing.get_start_method(allow_none=True) is None:  # starting would fix it
            undo.callback(multiprocessing.set_start_method, None, force=True)
        if getattr(main, "__file__", None) == "<stdin>":  # the child would try to open that
            undo.callback(setattr, main, "__file__", vars(main).pop("__file__"))
        if sys.platform != "win32":
            start_resource_tracker()  # now, as it unblocks the signals
            # The child inherits this thread's mask, which covers it until it has its handlers.
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        yield


def _main(parent: Parent, target: Callable[..., object], args: tuple[Any, ...]) -> None:
    # Not SIG_IGN, which the commands that it runs would inherit.
    for number in STOP_SIGNALS:
        signal.signal(number, OwnHandler(noop))
    if sys.platform != "win32":
        os.setsid()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    target(parent, *args)


def _reset_in_fork() -> None:
    global _starting
    _starting = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_fork)
