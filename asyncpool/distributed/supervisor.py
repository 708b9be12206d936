"""Keeps several worker processes running."""

import asyncio
import signal
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from asyncpool._base.children import STOP_SIGNALS, Child
from asyncpool._base.lifeline import Parent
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


def stop_when_asked(stop: Callable[[], None], supervisor: Parent | None) -> None:
    """Call `stop` for each signal, for each of the supervisor's, and if the supervisor is killed.

    systemd signals the supervisor and its workers alike. That is one request, and not a second.
    """
    loop = asyncio.get_running_loop()
    requests: Counter[str] = Counter()

    def count(source: str) -> None:
        before = max(requests.values(), default=0)
        requests[source] += 1
        if requests[source] > before:
            stop()

    def ask(source: str, *_: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(count, source)

    for number in STOP_SIGNALS:
        signal.signal(number, partial(ask, "signal"))
    if supervisor is not None:
        supervisor.watch(partial(ask, "supervisor"), partial(ask, "its death"))
