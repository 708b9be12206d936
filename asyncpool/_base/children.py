"""The one way to start a process: a fresh interpreter, from `multiprocessing`, in its own group."""

import asyncio
import multiprocessing
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from asyncpool._base.lifeline import Lifeline, Parent
from asyncpool._base.nobody import nobody
from asyncpool._base.signals import STOP_SIGNALS, OwnHandler

_starting = threading.Lock()  # `multiprocessing` reaps every ended child whenever it starts one


class Child:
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
        self._lifeline = Lifeline(is_fatal=dies_with_us)
        # Unlike `atexit`, this runs before `multiprocessing` waits for its children.
        self._at_exit = multiprocessing.util.Finalize(None, self.kill, exitpriority=0)
        keeper = threading.Thread(
            target=self._keep, args=(target, args), name="asyncpool child", daemon=True
        )
        try:
            keeper.start()
        except RuntimeError as error:
            self._report(error)

    def tug(self) -> None:
        with self._lock:
            self._lifeline.tug()

    def kill(self) -> None:
        if os.getpid() != self._parent_pid:
            return  # a fork has inherited this object
        with self._lock:
            self._is_doomed = True
            if self.pid is not None and not self._is_reaped:
                with suppress(OSError):
                    os.kill(self.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
                _kill_group(self.pid)

    def _keep(self, target: Callable[..., object], args: tuple[object, ...]) -> None:
        try:
            code = self._start_and_reap(target, args)
        except Exception as error:
            self._report(error.with_traceback(None))  # whose frames hold descriptors open
        else:
            self._report(code)

    def _start_and_reap(self, *work: object) -> int | None:
        """Its descriptors close on return. `close()` would break others who list the children."""
        arguments = self._lifeline.for_child(), *work
        process = multiprocessing.get_context("spawn").Process(target=_main, args=arguments)
        try:
            with _starting, _fit_to_start():
                process.start()
        except BrokenPipeError as error:  # it died before it had read its orders
            return _reap_unstarted(error)
        assert process.pid is not None
        self.pid = process.pid
        self._lifeline.child_has_started(self.pid)
        if self._is_doomed:
            self.kill()
        process.join()
        with self._lock:
            self._is_reaped = True
        _kill_group(self.pid)
        with _starting:
            return process.exitcode

    def _report(self, ending: int | Exception | None) -> None:
        self._at_exit.cancel()
        with self._lock:
            self._lifeline.close()
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.ended.set_result, ending)


def describe(code: int | None) -> str:
    """How a process ended, to follow "it"."""
    if code is None:
        return "ended, and other code took its exit status"
    if code >= 0:
        return f"exited with code {code}"
    name = {each.value: each.name for each in signal.Signals}.get(-code, f"signal {-code}")
    return f"was killed by {name}" + (", as when memory runs out" if name == "SIGKILL" else "")


def _reap_unstarted(error: BrokenPipeError) -> int | None:
    """`multiprocessing` leaves it a zombie, and only the traceback still has its handle."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "_launch":
            code: int | None = frame.f_locals["self"].wait()
            return code
    raise error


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
            multiprocessing.resource_tracker.ensure_running()  # now, as it unblocks the signals
            # The child inherits this thread's mask, which covers it until it has its handlers.
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        yield


def _main(parent: Parent, target: Callable[..., object], args: tuple[Any, ...]) -> None:
    # Not SIG_IGN, which the commands that it runs would inherit.
    for number in STOP_SIGNALS:
        signal.signal(number, OwnHandler(nobody))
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
