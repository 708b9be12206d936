"""Keeps several worker processes running."""

import asyncio
import signal
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from asyncpool._base.children import STOP_SIGNALS, Child
from asyncpool._base.lifeline import Parent, die
from asyncpool._base.log import log


class Supervisor:
    """Each process runs `work`. That is sent by pipe, so no command line shows its credentials."""

    def __init__(self, work: Callable[[Parent], object], processes: int) -> None:
        self._work = work
        self._processes = processes
        self._children: set[Child] = set()
        self._stopping = False

    def stop(self) -> None:
        self._stopping = True
        for child in self._children:
            child.tug()

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as group:
            for _ in range(self._processes):
                group.create_task(self._keep_one_running())

    async def _keep_one_running(self) -> None:
        while not self._stopping:
            child = Child(self._work, dies_with_us=False)
            self._children.add(child)
            ending = await asyncio.shield(child.ended)
            self._children.remove(child)
            if isinstance(ending, Exception):
                log.error("cannot start a worker process; trying again", exc_info=ending)
            elif not self._stopping:
                log.error("worker process ended; starting another", pid=child.pid, code=ending)
            if not self._stopping:
                await asyncio.sleep(1)


class StopRequests:
    """Signals, the supervisor's requests and its death. Until `pass_to`, the last two are fatal.

    systemd signals the supervisor and its workers alike. That is one request, and not a second.
    """

    def __init__(self, supervisor: Parent | None) -> None:
        self._counts: Counter[str] = Counter()
        self._receiver: tuple[asyncio.AbstractEventLoop, Callable[[], None]] | None = None
        if supervisor is not None:
            supervisor.watch(partial(self._ask, "supervisor"), partial(self._ask, "its death"))

    def pass_to(self, stop: Callable[[], None]) -> None:
        self._receiver = asyncio.get_running_loop(), stop
        for number in STOP_SIGNALS:
            signal.signal(number, partial(self._ask, "signal"))

    def _ask(self, source: str, *_: object) -> None:
        if self._receiver is None:
            die()  # it is still importing the app, and has no job to lose
        loop, stop = self._receiver
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self._count, source, stop)

    def _count(self, source: str, stop: Callable[[], None]) -> None:
        before = max(self._counts.values(), default=0)
        self._counts[source] += 1
        if self._counts[source] > before:
            stop()
