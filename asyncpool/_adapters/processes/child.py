"""A child's life: say hello, enter the lifespan, serve calls until told to stop, and leave it.

All of it is on the main thread. The loop runs except while plain calls do.
"""

from __future__ import annotations

import asyncio
import faulthandler
import gc
import io
import logging
import os
import pickle
import socket
import sys
from collections import deque
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from inspect import iscoroutine
from typing import Any, Final, TypeVar

from asyncpool._adapters.blocking import without_stop_iteration
from asyncpool._adapters.processes import errors, pickling, transport
from asyncpool._adapters.processes.logs import LogForwarder
from asyncpool._adapters.processes.transport import (
    CANCELLED,
    ERROR,
    IMPORTING,
    VALUE,
    ChildTransport,
    Message,
)
from asyncpool._api.run import new_event_loop
from asyncpool._base.log import EXITS
from asyncpool._base.spawn import Parent
from asyncpool._base.tasks import detach

PAUSE: Final = 0.01  # seconds without a plain call, after which the loop runs again


def serve(parent: Parent, end: socket.socket, left_out: pickling.LeftOut | None) -> None:
    parent.die_with()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    with suppress(Exception):  # there may be no stderr
        faulthandler.enable()
    if left_out is not None:
        pickling.import_again(left_out)
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        pipe = ChildTransport(end, runner.get_loop(), PAUSE)
        forwarder = LogForwarder(
            lambda record: pipe.send_now((transport.RECORD, CALL_ID.get(), record))
        )
        names = frozenset(vars(sys.modules["__main__"]))
        main = pickling.ChildsMain(names, pickling.keys_in_main())
        pipe.send_now((transport.HELLO, main))
        _Server(runner.get_loop(), pipe, forwarder).run()
    logging.root.removeHandler(forwarder)
    pipe.flush()
    pipe.close()


class _Server:
    """Acts on the parent's messages."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, pipe: ChildTransport, forwarder: LogForwarder
    ) -> None:
        self._loop = loop
        self._pipe = pipe
        self._forwarder = forwarder
        self._context = copy_context()
        self._runner = CallRunner(loop, pipe, self._context, forwarder)
        self._inbox: deque[transport.Message] = deque()

    def run(self) -> None:
        lifespan = LifespanRunner(
            self._loop, self._context, partial(self._report, transport.LIFESPAN_ENDED)
        )
        _, pickled = self._next_order(is_busy=False)
        try:
            if pickled is not None:
                lifespan.enter(self._load(pickled))
        except BaseException as error:
            self._report(transport.FAILED_TO_START, error)
            return
        self._pipe.send_now((transport.READY,))
        while (order := self._next_order(is_busy=True))[0] == transport.PLAIN:
            self._runner.run_plain(*order)
            del order  # with its arguments
        run_to_end(self._loop.create_task(self._runner.cancel_all()))
        lifespan.leave()

    def _report(self, kind: int, error: BaseException) -> None:
        self._pipe.send_now((kind, errors.pack(error, "lifespan")))

    def _load(self, pickled: bytes) -> object:
        try:
            with self._forwarder.importing():
                lifespan = pickle.loads(pickled)
        except Exception as error:
            raise pickling.cannot("unpickle", "the lifespan", error) from error
        self._forwarder.replace_imported_handlers()
        return self._context.run(lifespan)

    def _next_order(self, is_busy: bool) -> transport.Message:
        """The next message that must be acted on outside the loop."""
        while is_busy and not self._inbox:  # starting the loop costs more than a short call
            messages = self._pipe.receive_blocking()
            is_busy = messages is not None
            self._inbox += messages or ()
            del messages
        if self._inbox and self._inbox[0][0] == transport.PLAIN:
            return self._inbox.popleft()
        serving = self._loop.create_task(self._serve_on_loop())
        detach(serving)  # from a call that cancels all tasks, or waits for them
        return run_to_end(serving)

    async def _serve_on_loop(self) -> transport.Message:
        inbox = self._inbox
        while True:
            while inbox:
                kind = inbox[0][0]
                if kind == transport.ASYNC:
                    self._runner.start(*inbox.popleft())
                elif kind == transport.CANCEL:
                    self._runner.cancel(inbox.popleft()[1])
                elif kind == transport.LOGGERS:
                    self._forwarder.follow(inbox.popleft()[1])
                elif kind == transport.PING:
                    inbox.popleft()
                    self._pipe.send((transport.PONG,))
                else:
                    return inbox.popleft()
            await asyncio.sleep(0)  # reading need not yield, and a flood would starve the calls
            inbox += await self._pipe.receive()


T = TypeVar("T")

HUGE: Final = 16 << 20  # bytes, after which an idle process collects what may hold on to them
COLLECT_AFTER: Final = 0.1  # seconds

CALL_ID: Final[ContextVar[int | None]] = ContextVar("asyncpool.call", default=None)


def run_to_end(awaited: asyncio.Future[T]) -> T:
    """Run the loop until this is done. An exit in any task stops the loop, but must end no more."""
    while not awaited.done():
        with suppress(*EXITS):
            awaited.get_loop().run_until_complete(awaited)
    return awaited.result()


class CallRunner:
    """Runs calls, each in a copy of the lifespan's `context`, and sends back what they come to."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        pipe: ChildTransport,
        context: Context,
        forwarder: LogForwarder,
    ) -> None:
        self._loop = loop
        self._pipe = pipe
        self._context = context
        self._forwarder = forwarder
        self._pid = os.getpid()
        self._loaded: set[str] = set()  # the names of functions
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._cancelled: set[int] = set()
        self._collection: asyncio.TimerHandle | None = None

    def run_plain(self, _: int, call_id: int, name: str, fn: bytes, arguments: bytes) -> None:
        """Call a plain function.

        The loop is not running, so the function may run one of its own.
        """
        context = self._context_for(call_id)
        try:
            work = self._load(name, fn, arguments)
            value = context.run(without_stop_iteration, work)
            if iscoroutine(value):  # a plain decorator has hidden an async function
                task = self._loop.create_task(value, context=context)
                value = run_to_end(task)
            reply = self._value(call_id, name, value)
        except BaseException as error:
            reply = self._error(call_id, name, error)
        _flush_output()
        self._pipe.send_now(reply)
        self._note_size(arguments)

    def start(self, _: int, call_id: int, name: str, fn: bytes, arguments: bytes) -> None:
        work = self._run(call_id, name, fn, arguments)
        self._tasks[call_id] = self._loop.create_task(
            work, name=name, context=self._context_for(call_id)
        )

    def cancel(self, call_id: int) -> None:
        if (task := self._tasks.get(call_id)) is not None:
            task.cancel()
            if call_id not in self._cancelled:
                self._cancelled.add(call_id)
                task.add_done_callback(partial(self._cancelled_task_ended, call_id))

    async def cancel_all(self) -> None:
        tasks = list(self._tasks.values())
        for call_id in self._tasks.keys() - self._cancelled:
            self.cancel(call_id)
        if tasks:
            await asyncio.wait(tasks)

    async def _run(self, call_id: int, name: str, fn: bytes, arguments: bytes) -> None:
        try:
            reply = self._value(call_id, name, await self._load(name, fn, arguments)())
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and call_id in self._cancelled:
                raise
            reply = self._error(call_id, name, error)
        del self._tasks[call_id]
        self._pipe.send(reply)
        self._note_size(arguments)

    def _cancelled_task_ended(self, call_id: int, _: object) -> None:
        """Answer for a cancelled call, which may never have started."""
        self._cancelled.remove(call_id)
        if self._tasks.pop(call_id, None) is not None:
            self._pipe.send((CANCELLED, call_id, None))

    def _context_for(self, call_id: int) -> Context:
        context = self._context.copy()
        context.run(CALL_ID.set, call_id)
        return context

    def _load(self, name: str, fn: bytes, arguments: bytes) -> Callable[[], Any]:
        """Unpickle a call.

        A first import is off the job's clock, as a kill would only repeat it.
        """
        if name in self._loaded:
            return self._unpickle(name, fn, arguments)
        self._loaded.add(name)
        self._pipe.send_now((IMPORTING, True))
        try:
            with self._forwarder.importing():
                return self._unpickle(name, fn, arguments)
        finally:
            self._pipe.send_now((IMPORTING, False))

    def _unpickle(self, name: str, fn: bytes, arguments: bytes) -> Callable[[], Any]:
        what = "the function {}"
        try:
            function = pickle.loads(fn)
            what = "the arguments of {}()"
            args, kwargs = pickle.loads(arguments)
        except Exception as error:
            raise pickling.cannot("unpickle", what.format(name), error) from error
        self._forwarder.replace_imported_handlers()
        return partial(function, *args, **kwargs)

    def _value(self, call_id: int, name: str, value: object) -> Message:
        self._exit_if_forked(0)
        try:
            data = pickling.dumps(value)
        except Exception as error:
            raise pickling.cannot("pickle", f"the result of {name}()", error) from error
        self._note_size(data)
        return VALUE, call_id, data

    def _error(self, call_id: int, name: str, error: BaseException) -> Message:
        code = (error.code or 0) if isinstance(error, SystemExit) else 1
        self._exit_if_forked(code if isinstance(code, int) else 1)
        return ERROR, call_id, errors.pack(error, name)

    def _exit_if_forked(self, code: int) -> None:
        """End a fork that comes back from the call, since it must not answer for that."""
        if os.getpid() != self._pid:
            os._exit(code)

    def _note_size(self, data: bytes) -> None:
        if len(data) > HUGE:
            if self._collection is not None:
                self._collection.cancel()
            self._collection = self._loop.call_later(COLLECT_AFTER, gc.collect)


def _flush_output() -> None:
    """Write out a line that is not yet ended, which a later kill would lose."""
    with suppress(Exception):
        sys.stdout.flush()


class LifespanRunner:
    """Holds the context manager around a child's calls.

    An async one is entered and left in one task, as cancel scopes and task groups need.

    `on_error` gets what it raises once it has been entered, which may be long before `leave`.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        context: Context,
        on_error: Callable[[BaseException], None],
    ) -> None:
        self._loop = loop
        self._context = context
        self._on_error = on_error
        self._manager: AbstractContextManager[object] | None = None
        self._holder: asyncio.Task[None] | None = None
        self._entered: asyncio.Future[BaseException | None] = loop.create_future()
        self._over = asyncio.Event()

    def enter(self, manager: object) -> None:
        if isinstance(manager, AbstractAsyncContextManager):
            self._holder = self._loop.create_task(self._hold(manager), context=self._context)
            detach(self._holder)
            if (error := run_to_end(self._entered)) is not None:
                raise error
        elif isinstance(manager, AbstractContextManager):
            self._context.run(manager.__enter__)
            self._manager = manager
        else:
            if asyncio.iscoroutine(manager):
                manager.close()
            raise TypeError(
                f"lifespan() returned {type(manager).__name__}, not a context manager: "
                "use contextlib.contextmanager or asynccontextmanager"
            )

    def leave(self) -> None:
        self._over.set()
        try:
            if self._holder is not None:
                run_to_end(self._holder)
            elif self._manager is not None:
                self._context.run(self._manager.__exit__, None, None, None)
        except BaseException as error:
            self._on_error(error)

    async def _hold(self, manager: AbstractAsyncContextManager[object]) -> None:
        try:
            async with manager:
                self._entered.set_result(None)
                await self._over.wait()
        except BaseException as error:
            (self._on_error if self._entered.done() else self._entered.set_result)(error)
