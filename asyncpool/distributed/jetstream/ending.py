"""Ends jobs from outside: one that is cancelled or too late, or all that wait in a lane."""

import asyncio
import time
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Final

import msgspec

from asyncpool.distributed import endings, wire
from asyncpool.distributed.jetstream.api import JetStream, StoreFull
from asyncpool.distributed.jetstream.connection import Connection
from asyncpool.distributed.jetstream.failed import FailedJobs
from asyncpool.distributed.jetstream.inquiries import Inquiries
from asyncpool.distributed.jetstream.jobs import Found, Jobs
from asyncpool.distributed.jetstream.names import Names, Stream, handle_in
from asyncpool.distributed.jetstream.records import ProgressNotes, Results
from asyncpool.distributed.outages import PATIENCE

PURGED_AT_ONCE: Final = 64


@dataclass
class Ender:
    connection: Connection
    js: JetStream
    names: Names
    inquiries: Inquiries
    jobs: Jobs
    results: Results
    notes: ProgressNotes
    failed: FailedJobs

    async def end(self, handle: str, result: wire.Result) -> bool:
        found = await self.jobs.find(handle)
        return found is not None and await self._end(found, handle, msgspec.json.encode(result))

    async def purge(self, lane: str) -> int:
        jobs, delayed, _ = self.names.lane(lane)
        states = {stream: await self.js.stream(stream) for stream in (delayed, jobs)}
        total = 0
        for stream, info in states.items():
            after = 0
            while info and (batch := await self._read(lane, stream, after, info.state.last_seq)):
                after = batch[-1].message.seq
                for outcome in await asyncio.gather(
                    *map(self._purge_one, batch), return_exceptions=True
                ):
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
        is_backing_off = (progress.due_at or 0) > time.time()
        if not is_backing_off and await self.inquiries.is_running(handle, found):
            return False
        task = wire.envelope_of(found.message.data).task
        result = msgspec.json.encode(endings.purged(task, progress))
        try:
            return await self._end(found, handle, result)
        except StoreFull:  # which is a reason to purge. Those who wait now still hear of it.
            await self._remove(found, handle, result)
            with suppress(StoreFull):
                await self.results.create(handle, result)
            return True

    async def _end(self, found: Found, handle: str, result: bytes) -> bool:
        if await self.results.create(handle, result) != result:
            return False
        await self.failed.record(found.lane, handle, found.message.data, result)
        await self._remove(found, handle, result)
        return True

    async def _remove(self, found: Found, handle: str, result: bytes) -> None:
        """A job that starts just now is called off too. A delivery after this finds the result."""
        await self.js.delete(found.stream, found.message.seq)
        await self.connection.send(self.names.to_workers("cancel"), handle.encode())
        await self.results.announce(handle, result)
        await self.notes.forget(handle)
