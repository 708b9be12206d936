"""The stored steps of the jobs that this process runs. Each write is fenced by its job's claim."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from typing import Any, Final
from weakref import WeakValueDictionary

from asyncpool.distributed._store.interface import ClaimedJob, StepRecord
from asyncpool.distributed._store.retries import RETRY_EVERY, LogOnce
from asyncpool.distributed._store.sql.coalescing import Coalescer
from asyncpool.distributed._store.sql.database import (
    MESSAGE,
    MISSED,
    Database,
    GaveWay,
    NotAllowed,
    Request,
    Rows,
    Step,
    step,
    stored_name,
)
from asyncpool.distributed.errors import BrokerError
from asyncpool.distributed.waiting import wait_at_most

PAGE: Final = 500  # records in one read
LARGE: Final = 2048  # bytes, from which a value is read only when it is needed
READS_AT_ONCE: Final = 25
WRITES_AT_ONCE: Final = 100

_OF_JOB: Final = "FROM asyncpool_steps WHERE job = :handle AND app = :app"
_READ: Final = f"""
SELECT kind, name, CASE WHEN length(value) < {LARGE} THEN value END, due_at, length(value)
{_OF_JOB} AND {{}} ORDER BY kind, name LIMIT {PAGE}
"""
_PAGE: Final = _READ.format("(kind, name) > (:kind, :name)")
_MESSAGES: Final = _READ.format("kind = 'message' AND name IN (:names)")
_VALUE: Final = f"SELECT value {_OF_JOB} AND kind = :kind AND name = :name"
_IS_HELD: Final = "id = :handle AND app = :app AND claim = :claim"
# It locks the job, so that whoever takes that over has either seen this row or kept it out.
_INSERT: Final = f"""
INSERT INTO asyncpool_steps (job, app, kind, name, stored_at, due_at, value)
SELECT id, app, :kind, :name, :now, :due_at, :value FROM asyncpool_jobs WHERE {_IS_HELD} {{}}
ON CONFLICT (job, app, kind, name) DO UPDATE SET kind = excluded.kind RETURNING job
"""
_FORGIVE: Final = f"UPDATE asyncpool_jobs SET crashes = 0 WHERE {_IS_HELD} AND crashes > 0"


class SqlStepLog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._insert = _INSERT.format(database.for_update)
        self._reads: Coalescer[Step, Rows] = Coalescer(self._read_all, READS_AT_ONCE)
        self._writes: Coalescer[Step, Rows] = Coalescer(self._write_all, WRITES_AT_ONCE)
        self._news: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()  # by word
        self._is_listening = False
        self._warning = LogOnce("holding steps until the store answers")

    async def load(self, job: ClaimedJob) -> list[StepRecord]:
        records, kind, name = [], "", ""
        while True:
            rows = await self._reads.add(step(_PAGE, handle=job.handle, kind=kind, name=name))
            records += _records_in(rows)
            if len(rows) < PAGE:
                return records
            kind, name, *_ = rows[-1]

    async def value_of(self, job: ClaimedJob, record: StepRecord) -> bytes | None:
        reading = step(_VALUE, handle=job.handle, kind=record.kind, name=stored_name(record.name))
        rows = await self._reads.add(reading, record.size or 0)
        return rows[0][0] if rows else None

    async def save(self, job: ClaimedJob, record: StepRecord) -> bool:
        return bool(await self._writes.add(self._saving(job, record), len(record.value or b"")))

    async def messages(self, job: ClaimedJob, names: Sequence[str]) -> list[StepRecord]:
        reading = step(_MESSAGES, handle=job.handle, names=list(map(stored_name, names)))
        return _records_in(await self._reads.add(reading))

    async def time_out(self, job: ClaimedJob, name: str) -> list[StepRecord]:
        closing = self._saving(job, StepRecord("message", name))
        with suppress(GaveWay):
            await self._run(Request([closing], gives_way=True))
        return await self.messages(job, [name])

    async def next_look(self, job: ClaimedJob) -> None:
        if not self._is_listening:
            self._is_listening = True
            self._database.listen(self._hear)
        news = job.receipt.news = self._news.setdefault(MESSAGE + job.handle, asyncio.Event())
        await wait_at_most(news, min(self._database.poll_every, 1))
        news.clear()

    async def close(self) -> None:
        await self._reads.close()
        await self._writes.close()

    def _saving(self, job: ClaimedJob, record: StepRecord) -> Step:
        given: dict[str, Any] = record._asdict() | {"name": stored_name(record.name)}
        sql = f"{self._insert};{_FORGIVE}" if job.crashes else self._insert
        return step(sql, handle=job.handle, claim=job.receipt.claim, **given)

    async def _read_all(self, reads: list[Step]) -> list[Rows]:
        return await self._run(Request(reads=reads, is_large=True))

    async def _write_all(self, writes: list[Step]) -> list[Rows]:
        """In the order in which others lock jobs."""
        order = sorted(range(len(writes)), key=lambda index: writes[index].parameters["handle"])
        answers = await self._run(Request([writes[index] for index in order]))
        return [rows for _, rows in sorted(zip(order, answers, strict=True))]

    async def _run(self, request: Request) -> list[Rows]:
        """To give up would fail a job, or repeat its work, for a fault of the store's."""
        while True:
            try:
                answers = await self._database.run(request, inf)
            except (GaveWay, NotAllowed):
                raise
            except BrokerError as error:
                self._database.check_open()
                self._warning.log(error)
                await asyncio.sleep(RETRY_EVERY)
            else:
                self._warning.reset()
                return answers

    def _hear(self, words: Sequence[str]) -> None:
        for word in [*self._news] if MISSED in words else words if self._news else ():
            if (news := self._news.get(word)) is not None:
                news.set()


def _records_in(rows: Rows) -> list[StepRecord]:
    return [StepRecord(kind, json.loads(name), *rest) for kind, name, *rest in rows]
