"""What became of a job. Only the workers know whether it is running."""

import asyncio
import time
from dataclasses import dataclass
from typing import Final

from asyncpool.distributed import format
from asyncpool.distributed._store.interface import Unfinished
from asyncpool.distributed._store.nats.api import JetStream
from asyncpool.distributed._store.nats.consumers import CONSUMER
from asyncpool.distributed._store.nats.failed import FailedJobs
from asyncpool.distributed._store.nats.jobs import Found, Jobs
from asyncpool.distributed._store.nats.names import Names
from asyncpool.distributed._store.nats.records import ProgressNotes, Results
from asyncpool.distributed._store.nats.rollcall import RollCall

LOOK_AGAIN_AFTER: Final = 0.05


@dataclass
class Inquiries:
    js: JetStream
    names: Names
    roll_call: RollCall
    jobs: Jobs
    results: Results
    notes: ProgressNotes
    failed: FailedJobs

    async def trace(self, handle: str) -> bytes | Found | None:
        """A job leaves its stream only once it has a result, so this asks in that order."""
        return await self.jobs.find(handle) or await self._ending(handle)

    async def result_or_existence(self, handle: str) -> bytes | bool:
        """For a job that had no result a moment ago."""
        if isinstance(found := await self.trace(handle), bytes):
            return found
        if found is not None or await self.roll_call.anyone(self.names.unstored, handle):
            return True
        return await self.results.read(handle) or False

    async def look_up(self, handle: str) -> bytes | Unfinished | None:
        found = await self.results.read(handle) or await self.trace(handle)
        if found is None:
            late = await self.result_or_existence(handle)
            return Unfinished(b"", format.Progress(1), True) if late is True else late or None
        if isinstance(found, bytes):
            return found
        asking: asyncio.Task[bool] | None = None
        try:
            while True:  # no worker answers for a job that has just ended or been put off
                is_denied = asking is not None and asking.done() and not asking.result()
                progress, _ = await self.notes.read(handle)
                if result := await self.results.read(handle):
                    return result
                if (progress.due_at or 0) > time.time() or is_denied:
                    return Unfinished(found.message.data, progress, False)
                asking = asking or asyncio.create_task(self._is_running(handle, found))
                if (await asyncio.wait([asking], timeout=LOOK_AGAIN_AFTER))[0] and asking.result():
                    return Unfinished(found.message.data, progress, True)
        finally:
            if asking is not None:
                asking.cancel()

    async def _ending(self, handle: str) -> bytes | None:
        return await self.results.read(handle) or await self.failed.result_of(handle)

    async def _is_running(self, handle: str, found: Found) -> bool:
        if found.stream != self.names.lane(found.lane).jobs:
            return False
        consumer = await self.js.consumer(found.stream, CONSUMER)
        if consumer is None or consumer.delivered.stream_seq < found.message.seq:
            return False
        return await self.roll_call.anyone(self.names.to_workers("running"), handle)
