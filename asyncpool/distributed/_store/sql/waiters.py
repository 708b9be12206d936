"""Everyone in this process who awaits a result. One task reads for them all."""

import asyncio
from collections.abc import Sequence
from contextvars import Context
from functools import partial
from itertools import islice
from math import inf
from typing import Final

from asyncpool.distributed._store.sql import records
from asyncpool.distributed._store.sql.database import ENDED, MISSED, Database
from asyncpool.distributed.errors import BrokerError, JobNotFound
from asyncpool.distributed.waiting import settle, wait_at_most

READ_AT_ONCE: Final = 100
POLLED_IN_A_SECOND: Final = 1000  # so that many waits are polled less often


class Waiters:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._waits: dict[str, set[asyncio.Future[bytes]]] = {}
        self._announced: dict[str, None] = {}  # these are read first
        self._to_poll: dict[str, None] = {}
        self._stirred = asyncio.Event()
        self._serving: asyncio.Task[None] | None = None
        self._is_listening = False

    async def result(self, handle: str) -> bytes:
        self._database.check_open()
        if not self._is_listening:
            self._is_listening = True
            self._database.listen(self._hear)
        loop = asyncio.get_running_loop()
        future: asyncio.Future[bytes] = loop.create_future()
        futures = self._waits.setdefault(handle, set())
        futures.add(future)
        self._to_poll[handle] = None
        self._stirred.set()
        if self._serving is None:
            self._serving = loop.create_task(self._serve(), context=Context())
        try:
            return await future
        finally:
            futures.remove(future)
            if not futures:
                del self._waits[handle]
            if not self._waits:
                self._stirred.set()

    async def close(self) -> None:
        if (serving := self._serving) is not None:
            serving.cancel()
            await asyncio.wait([serving])
        for futures in self._waits.values():
            settle(futures, BrokerError(f"the connection to {self._database.name} is closed"))

    def _hear(self, news: Sequence[str]) -> None:
        if not self._waits:
            return
        self._announced |= {w[1:]: None for w in news if w[0] == ENDED and w[1:] in self._waits}
        if MISSED in news:
            self._to_poll |= dict.fromkeys(self._waits)
        if self._announced or self._to_poll:
            self._stirred.set()

    async def _serve(self) -> None:
        loop = asyncio.get_running_loop()
        polled_at = loop.time()
        try:
            while self._waits:
                self._stirred.clear()
                pause = max(self._database.poll_every, len(self._waits) / POLLED_IN_A_SECOND)
                if line := self._announced or self._to_poll:
                    await self._read(line)
                elif not await wait_at_most(self._stirred, polled_at + pause - loop.time()):
                    self._to_poll, polled_at = dict.fromkeys(self._waits), loop.time()
        finally:
            self._serving = None
            self._announced, self._to_poll = {}, {}

    async def _read(self, line: dict[str, None]) -> None:
        handles = list(islice(line, READ_AT_ONCE))
        for handle in handles:
            del line[handle]
        # A wait that begins during the read may be for a newer job than the read sees.
        waits = {handle: set(self._waits[handle]) for handle in handles if handle in self._waits}
        try:
            found = await self._database.read(partial(records.results, handles=[*waits]), inf)
        except BrokerError as error:
            for futures in waits.values():
                settle(futures, error)
            return
        for handle, futures in waits.items():
            if handle not in found:
                settle(futures, JobNotFound(handle))
            elif (result := found[handle]) is not None:
                settle(futures, result)
