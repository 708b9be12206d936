"""One app's jobs and results in a database."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from functools import partial
from typing import Final, Self

from asyncpool.distributed import format
from asyncpool.distributed._store.bound import QueueBound
from asyncpool.distributed._store.interface import (
    Failure,
    LaneCounts,
    Located,
    NewJob,
    QueueCounts,
    StoreSettings,
    Unfinished,
)
from asyncpool.distributed._store.sql import adding, changes, operating, records, schema
from asyncpool.distributed._store.sql.batches import Batches
from asyncpool.distributed._store.sql.database import Database, Transaction
from asyncpool.distributed._store.sql.session import SqlSession
from asyncpool.distributed._store.sql.waiters import READ_AT_ONCE, Waiters
from asyncpool.distributed.errors import JobNotFound

# The default of a NATS server, so that what works on one store works on all.
SIZE_LIMIT: Final = 1024 * 1024 - 4096


class SqlStore:
    size_limit = SIZE_LIMIT

    def __init__(self, app: StoreSettings, database: Database) -> None:
        self._app = app
        self._database = database
        self._waiters = Waiters(database)
        self._new: Batches[NewJob, None] = Batches(self._insert)
        # Apart, as one of these waits while a caller's open transaction has the same id.
        self._named: Batches[NewJob, None] = Batches(self._insert)
        self._look_ups: Batches[str, bytes | Unfinished | None] = Batches(
            lambda handles: database.read(partial(records.look_up, handles=handles)), READ_AT_ONCE
        )
        self._added = dict.fromkeys(app.lanes, 0)
        self._rooms = {
            name: QueueBound(
                name, size, lane.overflow == "reject", partial(self._measure, name), False
            )
            for name, lane in app.lanes.items()
            if isinstance(size := lane.queue_size, int)
        }

    @classmethod
    @asynccontextmanager
    async def connect(cls, app: StoreSettings, database: Database) -> AsyncIterator[Self]:
        store = cls(app, database)
        try:
            await database.open()
            await schema.ensure(database)
            yield store
        finally:
            try:
                for part in store._new, store._named, store._look_ups, store._waiters:
                    await part.close()
            finally:
                await database.close()

    async def prepare(self) -> None:
        """Connecting has made the tables, and they hold no setting."""

    def check_options(self, given: Collection[str]) -> None:
        if "connection" in given and not self._database.takes_connections:
            raise TypeError("connection needs the PostgreSQL store")

    async def now(self) -> float:
        return await self._database.now()

    async def submit(self, job: NewJob) -> None:
        self._database.check_open()
        room = self._rooms.get(job.lane) if job.needs_room else None
        if room and job.name is not None and room.may_be_full() and await self.look_up(job.handle):
            return
        if job.connection is not None:
            if room:  # first, as nothing bounds how long the caller's connection may wait
                await room.admit(partial(self._count, job), job.instead_of_room)
            await self._database.write_within(job.connection, partial(_insert_checked, job=job))
        elif room:
            await room.admit(partial(self._add, job), job.instead_of_room)
        else:
            await self._add(job)

    async def _add(self, job: NewJob) -> int:
        if job.after:
            await self._database.write(partial(_insert_checked, job=job))
        else:
            await (self._new if job.name is None else self._named).add(job, len(job.data))
        return await self._count(job)

    async def _count(self, job: NewJob) -> int:
        self._added[job.lane] += job.needs_room
        return self._added[job.lane]

    async def _insert(self, jobs: list[NewJob]) -> None:
        await self._database.write(partial(adding.insert, jobs=jobs))

    async def _measure(self, lane: str, patience: float) -> tuple[int, int]:
        count = partial(adding.places_taken, lane=lane)
        return self._added[lane], await self._database.read(count, patience)

    async def result(self, handle: str, known_to_exist: bool) -> bytes:
        return await self._waiters.result(handle)

    async def look_up(self, handle: str) -> bytes | Unfinished | None:
        return await self._look_ups.add(handle)

    async def end(self, handle: str, result: format.Result, even_if_running: bool) -> bool:
        ended = False  # by any try, as the answer to a commit can be lost

        async def work(tx: Transaction) -> None:
            nonlocal ended
            ttl = self._app.result_ttl
            if await changes.end(tx, [(handle, result)], ttl, even_if_running):
                ended = True
            elif ended and (stored := (await records.results(tx, [handle])).get(handle)):
                ended = format.decode_result(stored).cause == result.cause

        await self._database.write(work)
        return ended

    async def last_tick(self, schedule: str, otherwise: float) -> float:
        return await self._database.write(lambda tx: records.tick(tx, schedule, otherwise, False))

    async def note_tick(self, schedule: str, tick: float) -> None:
        await self._database.write(lambda tx: records.tick(tx, schedule, tick, True))

    async def locate(self, handle: str) -> Located | None:
        return await self._database.read(partial(records.locate, handle=handle))

    async def ping(self) -> None:
        """As a writer, since a store that is locked or read-only can still be read."""
        await self._database.write(lambda tx: tx.rows("DELETE FROM asyncpool_jobs WHERE false"))

    async def counts(self) -> QueueCounts:
        lanes, workers = await self._database.read(operating.census)
        return QueueCounts({lane: LaneCounts() for lane in self._app.lanes} | lanes, workers)

    async def outlook(self, within: float) -> tuple[bool, bool]:
        """Whether any waiting job could start that soon, and whether any job is running."""
        return await self._database.read(partial(operating.outlook, within=within))

    async def set_paused(self, lane: str, is_paused: bool) -> None:
        await self._database.write(partial(operating.set_paused, lane=lane, is_paused=is_paused))

    async def purge(self, lane: str) -> int:
        return await operating.purge(self._database, lane, self._app.result_ttl)

    async def failures(self) -> AsyncIterator[Failure]:
        after = "", 0.0, ""
        while page := await self._database.read(partial(records.failures, after=after)):
            for job in page.values():
                yield job
            after = next(reversed(page))

    async def retry(self, handle: str) -> bool:
        if (found := await self._database.read(partial(records.failure, handle=handle))) is None:
            return False
        lane, message = found[0], format.without_time_limits(found[1])
        if lane in self._rooms:
            await self._rooms[lane].check_for_a_place()
        return await self._database.write(partial(records.retry, handle=handle, message=message))

    async def discard(self, handle: str) -> bool:
        ttl = self._app.result_ttl
        return await self._database.write(partial(records.discard, handle=handle, ttl=ttl))

    async def open_session(self, worker: format.Presence, lease: float) -> SqlSession:
        session = SqlSession(self._app, self._database, self._waiters, worker, lease)
        await session.open()
        return session


async def _insert_checked(tx: Transaction, job: NewJob) -> None:
    if job.after:
        kept = await adding.kept_among(tx, [job.handle, *job.after])
        if job.handle not in kept and (missing := len(set(job.after) - kept)):
            raise JobNotFound(
                f"{missing} of the jobs in after cannot be found: "
                "an id is wrong, or its result has expired"
            )
    await adding.insert(tx, [job])
