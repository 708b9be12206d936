"""Runs calls in a child, and sends back what they come to."""

import asyncio
import gc
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, ContextVar
from functools import partial
from inspect import iscoroutine
from typing import Any, Final, TypeVar

from asyncpool._adapters.blocking import without_stop_iteration
from asyncpool._adapters.processes import errors, pickling
from asyncpool._adapters.processes.logs import Forwarder
from asyncpool._adapters.processes.pipe import Pipe
from asyncpool._adapters.processes.wire import CANCELLED, ERROR, IMPORTING, VALUE, Message
from asyncpool._base.log import EXITS

T = TypeVar("T")

HUGE: Final = 16 << 20  # bytes, after which an idle process collects what may hold on to them
COLLECT_AFTER: Final = 0.1  # seconds

CALL_ID: Final[ContextVar[int | None]] = ContextVar("asyncpool.call", default=None)


def run_to_end(awaited: asyncio.Future[T]) -> T:
    """An exit in any task stops the loop. It reaches that task's awaiter, and must end no more."""
    while not awaited.done():
        with suppress(*EXITS):
            awaited.get_loop().run_until_complete(awaited)
    return awaited.result()


class Execution:
    """Each call runs in a copy of `context`, which is the lifespan's."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        pipe: Pipe,
        context: Context,
        forwarder: Forwarder,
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
        """The loop is not running, so the function may run one of its own."""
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
        """It may never have started."""
        self._cancelled.remove(call_id)
        if self._tasks.pop(call_id, None) is not None:
            self._pipe.send((CANCELLED, call_id, None))

    def _context_for(self, call_id: int) -> Context:
        context = self._context.copy()
        context.run(CALL_ID.set, call_id)
        return context

    def _load(self, name: str, fn: bytes, arguments: bytes) -> Callable[[], Any]:
        """An import may take longer than a job's timeout, and a kill would only repeat it."""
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
        """A fork that comes back from the call must not answer for it."""
        if os.getpid() != self._pid:
            os._exit(code)

    def _note_size(self, data: bytes) -> None:
        if len(data) > HUGE:
            if self._collection is not None:
                self._collection.cancel()
            self._collection = self._loop.call_later(COLLECT_AFTER, gc.collect)


def _flush_output() -> None:
    """A line that is not yet ended would be lost to a later kill."""
    with suppress(Exception):
        sys.stdout.flush()
