"""Ends jobs from outside: one that is cancelled or too late, or all that wait in a lane."""

import asyncio
from collections.abc import Container
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Final

import msgspec

from asyncpool.distributed import endings, format
from asyncpool.distributed._store.nats.api import JetStream, StoreFull
from asyncpool.distributed._store.nats.connection import Connection
from asyncpool.distributed._store.nats.failed import FailedJobs
from asyncpool.distributed._store.nats.jobs import Found, Jobs
from asyncpool.distributed._store.nats.names import Names, Stream, handle_in
from asyncpool.distributed._store.nats.pauses import holding
from asyncpool.distributed._store.nats.records import ProgressNotes, Results
from asyncpool.distributed._store.nats.rollcall import RollCall
from asyncpool.distributed._store.retries import PATIENCE

PURGED_AT_ONCE: Final = 64


@dataclass
class Ender:
    connection: Connection
    js: JetStream
    names: Names
    roll_call: RollCall
    jobs: Jobs
    results: Results
    notes: ProgressNotes
    failed: FailedJobs

    async def end(self, handle: str, result: format.Result) -> bool:
        found, data = await self.jobs.find(handle), msgspec.json.encode(result)
        if found is None or await self.results.create(handle, data) != data:
            return False
        await self.failed.record(found.lane, handle, found.message.data, data)
        await self._remove(found, handle, data)
        if format.outcome_of(result) == "failed":
            job_id = format.envelope_of(found.message.data).id or handle
            endings.log_failure(job_id, found.lane, result)
        return True

    async def purge(self, lane: str) -> int:
        jobs, delayed, _ = self.names.lane(lane)
        async with holding(self.js, self.names, self.roll_call, lane) as taken:
            last = {stream: await self._last_seq(stream) for stream in (delayed, jobs)}
            total = await self._purge(lane, delayed, last[delayed], spared=())
            return total + await self._purge(lane, jobs, last[jobs], spared=taken)

    async def _last_seq(self, stream: Stream) -> int:
        info = await self.js.stream(stream)
        return info.state.last_seq if info else 0

    async def _purge(self, lane: str, stream: Stream, last: int, spared: Container[int]) -> int:
        total = after = 0
        while batch := await self._read(lane, stream, after, last):
            after = batch[-1].message.seq
            purging = (self._purge_one(each) for each in batch if each.message.seq not in spared)
            for outcome in await asyncio.gather(*purging, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome
                total += outcome
        return total

    async def _read(self, lane: str, stream: Stream, after: int, last: int) -> list[Found]:
        batch: list[Found] = []
        async with aclosing(self.js.walk(stream, after, PATIENCE)) as messages:
            async for message in messages:
                if message.seq > last or len(batch) == PURGED_AT_ONCE:
                    break
                batch.append(Found(lane, stream, message))
        return batch

    async def _purge_one(self, found: Found) -> bool:
        handle = handle_in(found.message.subject)
        progress, _ = await self.notes.read(handle)
        task = format.envelope_of(found.message.data).task
        result = msgspec.json.encode(endings.purged(task, progress))
        try:
            stands = await self.results.create(handle, result)
        except StoreFull:  # which is a reason to purge. Those who wait now still hear of it.
            await self._remove(found, handle, result)
            with suppress(StoreFull):
                await self.results.create(handle, result)
            return True
        if stands == result:
            await self._remove(found, handle, result)
        return stands is result  # an equal one is another purge's, which counts it

    async def _remove(self, found: Found, handle: str, result: bytes) -> None:
        """A job that starts just now is called off too. A delivery after this finds the result."""
        await self.js.delete(found.stream, found.message.seq)
        await self.connection.send(self.names.to_workers("cancel"), handle.encode())
        await self.results.announce(handle, result)
        await self.notes.forget(handle)
