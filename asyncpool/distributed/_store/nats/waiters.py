"""Everyone in this process who awaits a result: one subscription, and a few readers.

A worker announces each result that it stores. The bucket is read too, at growing intervals and
after an outage, since an announcement can be missed.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Final

from nats.aio.msg import Msg

from asyncpool.distributed._store.nats.connection import Connection
from asyncpool.distributed._store.nats.records import Results
from asyncpool.distributed.errors import BrokerError, JobNotFound
from asyncpool.distributed.waiting import settle

READERS: Final = 16
LONGEST_POLL: Final = 30.0
LISTEN_ON_FOR: Final = 1.0  # seconds after the last wait, as another often follows
# A new leader can answer before it has caught up, so a job must be missed twice, this far apart.
SECOND_OPINION_AFTER: Final = 0.25
ANNOUNCED, FIRST_LOOK, POLL, NOT_QUEUED = range(4)  # in order of urgency


@dataclass(eq=False, slots=True)
class _Wait:
    handle: str
    known_to_exist: bool
    futures: set[asyncio.Future[bytes]] = field(default_factory=set)
    queued_as: int = NOT_QUEUED
    pause: float = 1.0
    missed: bool = False
    timer: asyncio.TimerHandle | None = None


class Waiters:
    def __init__(
        self,
        connection: Connection,
        done: str,
        results: Results,
        look_further: Callable[[str], Awaitable[bytes | bool]],
    ) -> None:
        self._connection = connection
        self._done = done
        self._results = results
        self._look_further = look_further  # for a result, or else whether the job exists
        self._waits: dict[str, _Wait] = {}
        self._to_read: asyncio.PriorityQueue[tuple[int, int, str]] = asyncio.PriorityQueue()
        self._order = count()
        self._serving: asyncio.Task[None] | None = None
        connection.on_reconnect.append(self._poll_all)

    async def result(self, handle: str, known_to_exist: bool) -> bytes:
        self._connection.check_open()
        if (wait := self._waits.get(handle)) is None:
            wait = self._waits[handle] = _Wait(handle, known_to_exist)
            self._queue(wait, FIRST_LOOK)
        future: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        wait.futures.add(future)
        if self._serving is None:
            self._serving = asyncio.create_task(self._serve())
        try:
            return await future
        finally:
            wait.futures.remove(future)
            if not wait.futures:
                self._forget(wait)

    async def close(self) -> None:
        self._fail_all(BrokerError("the connection to NATS is closed"))
        if (serving := self._serving) is not None:
            serving.cancel()
            await asyncio.wait([serving])

    async def _serve(self) -> None:
        """Runs while anyone waits, so that a client that only submits hears no announcements."""
        tasks, subscription = [], None
        try:
            subscription = await self._connection.subscribe(f"{self._done}.>", self._on_done)
            tasks = [asyncio.create_task(self._read()) for _ in range(READERS)]
            while True:
                await asyncio.sleep(LISTEN_ON_FOR)
                self._connection.check_open()
                if not self._waits:
                    break
        except BrokerError as error:
            self._fail_all(error)
        finally:
            self._serving = None
            for task in tasks:
                task.cancel()
            if subscription is not None:
                await self._connection.unsubscribe(subscription)
                await asyncio.wait(tasks)

    async def _on_done(self, announcement: Msg) -> None:
        handle = announcement.subject[len(self._done) + 1 :].partition(".")[0]
        if (wait := self._waits.get(handle)) is None:
            return
        if announcement.data:
            self._settle(wait, announcement.data)
        else:
            self._queue(wait, ANNOUNCED)

    async def _read(self) -> None:
        while True:
            urgency, _, handle = await self._to_read.get()
            if (wait := self._waits.get(handle)) is None or wait.queued_as != urgency:
                continue
            wait.queued_as = NOT_QUEUED
            try:
                await self._look(wait)
            except Exception as error:
                self._settle(wait, error)

    async def _look(self, wait: _Wait) -> None:
        found = await self._results.read(wait.handle) or True
        if found is True and (not wait.known_to_exist or wait.pause == LONGEST_POLL):
            found = await self._look_further(wait.handle)
        if isinstance(found, bytes):
            self._settle(wait, found)
        elif found:
            self._poll_after(wait, wait.pause)
            wait.pause = min(2 * wait.pause, LONGEST_POLL)
            wait.known_to_exist, wait.missed = True, False
        elif wait.missed:
            raise JobNotFound(wait.handle)
        else:
            wait.missed = True
            self._poll_after(wait, 5 if wait.known_to_exist else SECOND_OPINION_AFTER)

    def _queue(self, wait: _Wait, urgency: int) -> None:
        if urgency < wait.queued_as:
            wait.queued_as = urgency
            self._to_read.put_nowait((urgency, next(self._order), wait.handle))

    def _poll_after(self, wait: _Wait, seconds: float) -> None:
        if wait.timer is not None:
            wait.timer.cancel()
        if self._waits.get(wait.handle) is wait:
            wait.timer = asyncio.get_running_loop().call_later(seconds, self._queue, wait, POLL)

    def _poll_all(self) -> None:
        for wait in self._waits.values():
            self._queue(wait, POLL)

    def _fail_all(self, error: Exception) -> None:
        for wait in list(self._waits.values()):
            self._settle(wait, error)

    def _settle(self, wait: _Wait, outcome: bytes | Exception) -> None:
        self._forget(wait)
        settle(wait.futures, outcome)

    def _forget(self, wait: _Wait) -> None:
        if wait.timer is not None:
            wait.timer.cancel()
        if self._waits.get(wait.handle) is wait:
            del self._waits[wait.handle]
