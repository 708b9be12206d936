"""Keeps several worker processes running, and replaces those that retire."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Final

from asyncpool import PoolError
from asyncpool._base.log import log
from asyncpool._base.spawn import Parent, Subprocess
from asyncpool._base.waiting import Notifier
from asyncpool.distributed._cli.health import HealthRegistry, Heartbeat
from asyncpool.distributed._worker.worker import Retirement
from asyncpool.distributed.waiting import wait_at_most

RESTART_AFTER: Final = 1.0
MOST_LINGERING: Final = 2  # retired processes in a slot, before each further one stretches the next
STRETCH: Final = 10
LAST_WORDS: Final = 1.0  # seconds; a process that it started may hold its pipe open


@dataclass(eq=False)
class _Process:
    child: Subprocess
    slot: int
    retirement: Retirement | None = None
    is_stopping: bool = False


class Supervisor:
    """Each process runs `work`. That is sent by pipe, so no command line shows its credentials.

    Its last argument is how many times the usual number of jobs the process is to take.
    """

    def __init__(
        self,
        work: Callable[[Parent, Connection, int], object],
        processes: int,
        health: HealthRegistry,
    ) -> None:
        self._work = work
        self._slots = processes
        self._health = health
        self._processes: set[_Process] = set()
        self._changed = Notifier()
        self._stopping = self._has_failed = False

    def stop(self, kill_after: float) -> None:
        self._stopping = True
        for process in self._processes:
            process.child.request_stop()
        asyncio.get_running_loop().call_later(kill_after, self._kill_the_deaf)

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as group:
            for slot in range(self._slots):
                group.create_task(self._keep_filled(slot, group))
        if self._has_failed:
            raise PoolError("a worker process failed as it stopped")

    def _kill_the_deaf(self) -> None:
        """One that has heard the request sees to its own end, however its tasks behave."""
        for process in self._processes:
            if not process.is_stopping:
                log.error("a worker process does not answer; killing it", pid=process.child.pid)
                self._has_failed = True
                process.child.kill()

    async def _keep_filled(self, slot: int, group: asyncio.TaskGroup) -> None:
        while not self._stopping:
            reader, writer = Pipe(duplex=False)
            process = _Process(
                Subprocess(self._work, writer, self._stretch(slot), dies_with_us=False), slot
            )
            self._processes.add(process)
            group.create_task(self._see_out(process, reader, writer))
            while process in self._processes and not self._has_made_way(process):
                await self._changed.wait()
            self._health.expect_successor(slot, is_planned := self._has_made_way(process))
            if not (is_planned or self._stopping):
                await asyncio.sleep(RESTART_AFTER)

    def _stretch(self, slot: int) -> int:
        """Tasks that await jobs keep their processes alive, and only a successor can free them."""
        lingering = sum(process.slot == slot for process in self._processes)
        if lingering <= MOST_LINGERING:
            return 1
        stretch: int = STRETCH ** (lingering - MOST_LINGERING)
        log.warning("retired processes still wait, so the next takes more jobs", times=stretch)
        return stretch

    def _has_made_way(self, process: _Process) -> bool:
        """Only one in a slot may work on beside its successor, or long jobs would pile up."""
        others = (x for x in self._processes if x.slot == process.slot and x is not process)
        if process.retirement == "overdue":
            return all(other.retirement == "idle" for other in others)
        return process.retirement == "idle"

    async def _see_out(self, process: _Process, reader: Connection, writer: Connection) -> None:
        loop, is_silent = asyncio.get_running_loop(), asyncio.Event()

        def listen() -> None:
            with reader, suppress(RuntimeError):  # the loop has closed
                with suppress(EOFError, OSError):
                    while True:
                        loop.call_soon_threadsafe(self._hear, process, reader.recv())
                loop.call_soon_threadsafe(is_silent.set)

        threading.Thread(target=listen, name="asyncpool heartbeat", daemon=True).start()
        ending = await asyncio.shield(process.child.ended)
        writer.close()
        await wait_at_most(is_silent, LAST_WORDS)
        self._processes.remove(process)
        self._health.remove(process)
        self._changed.notify()
        if isinstance(ending, Exception):
            log.error("cannot start a worker process; trying again", exc_info=ending)
        elif self._stopping:
            self._has_failed |= (ending or 0) > 0
        elif not (ending == 0 and process.retirement):
            log.error("worker process ended; starting another", pid=process.child.pid, code=ending)

    def _hear(self, process: _Process, heartbeat: Heartbeat) -> None:
        if process in self._processes:
            self._health.post(process, process.slot, heartbeat)
            process.retirement, process.is_stopping = heartbeat.retirement, heartbeat.is_stopping
            self._changed.notify()
