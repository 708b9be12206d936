"""A child's life: say hello, enter the lifespan, serve calls until told to stop, and leave it.

All of it is on the main thread. The loop runs except while plain calls do.
"""

import asyncio
import faulthandler
import io
import logging
import pickle
import socket
import sys
from collections import deque
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Final

from asyncpool._adapters.processes import errors, main_module, pickling, shadowed, wire
from asyncpool._adapters.processes.execution import CALL_ID, Execution, run_to_end
from asyncpool._adapters.processes.lifespan import Lifespan
from asyncpool._adapters.processes.logs import Forwarder
from asyncpool._adapters.processes.pipe import Pipe
from asyncpool._api.runner import new_event_loop
from asyncpool._base.detached import detach
from asyncpool._base.lifeline import Parent

PAUSE: Final = 0.01  # seconds without a plain call, after which the loop runs again


def serve(parent: Parent, end: socket.socket, left_out: main_module.LeftOut | None) -> None:
    parent.die_with()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    with suppress(Exception):  # there may be no stderr
        faulthandler.enable()
    if left_out is not None:
        main_module.import_again(left_out)
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        pipe = Pipe(end, runner.get_loop(), PAUSE)
        forwarder = Forwarder(lambda record: pipe.send_now((wire.RECORD, CALL_ID.get(), record)))
        names = frozenset(vars(sys.modules["__main__"]))
        main = main_module.ChildsMain(names, shadowed.keys_in_main())
        pipe.send_now((wire.HELLO, main))
        _Server(runner.get_loop(), pipe, forwarder).run()
    logging.root.removeHandler(forwarder)
    pipe.flush()
    pipe.close()


class _Server:
    def __init__(self, loop: asyncio.AbstractEventLoop, pipe: Pipe, forwarder: Forwarder) -> None:
        self._loop = loop
        self._pipe = pipe
        self._forwarder = forwarder
        self._context = copy_context()
        self._execution = Execution(loop, pipe, self._context, forwarder)
        self._inbox: deque[wire.Message] = deque()

    def run(self) -> None:
        lifespan = Lifespan(self._loop, self._context, partial(self._report, wire.LIFESPAN_ENDED))
        _, pickled = self._next_order(is_busy=False)
        try:
            if pickled is not None:
                lifespan.enter(self._load(pickled))
        except BaseException as error:
            self._report(wire.FAILED_TO_START, error)
            return
        self._pipe.send_now((wire.READY,))
        while (order := self._next_order(is_busy=True))[0] == wire.PLAIN:
            self._execution.run_plain(*order)
            del order  # with its arguments
        run_to_end(self._loop.create_task(self._execution.cancel_all()))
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

    def _next_order(self, is_busy: bool) -> wire.Message:
        """The next message that must be acted on outside the loop."""
        while is_busy and not self._inbox:  # starting the loop costs more than a short call
            messages = self._pipe.receive_blocking()
            is_busy = messages is not None
            self._inbox += messages or ()
            del messages
        if self._inbox and self._inbox[0][0] == wire.PLAIN:
            return self._inbox.popleft()
        serving = self._loop.create_task(self._serve_on_loop())
        detach(serving)  # from a call that cancels all tasks, or waits for them
        return run_to_end(serving)

    async def _serve_on_loop(self) -> wire.Message:
        inbox = self._inbox
        while True:
            while inbox:
                kind = inbox[0][0]
                if kind == wire.ASYNC:
                    self._execution.start(*inbox.popleft())
                elif kind == wire.CANCEL:
                    self._execution.cancel(inbox.popleft()[1])
                elif kind == wire.LOGGERS:
                    self._forwarder.follow(inbox.popleft()[1])
                elif kind == wire.PING:
                    inbox.popleft()
                    self._pipe.send((wire.PONG,))
                else:
                    return inbox.popleft()
            await asyncio.sleep(0)  # reading need not yield, and a flood would starve the calls
            inbox += await self._pipe.receive()
