"""What became of a job, and how many there are. Only the workers know which of them are running."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass
from typing import Final

import msgspec

from asyncpool.distributed import wire
from asyncpool.distributed.jetstream.api import JetStream
from asyncpool.distributed.jetstream.consumers import CONSUMER
from asyncpool.distributed.jetstream.failed import FailedJobs
from asyncpool.distributed.jetstream.jobs import Found, Jobs
from asyncpool.distributed.jetstream.layout import Layout
from asyncpool.distributed.jetstream.names import Names, Stream
from asyncpool.distributed.jetstream.records import ProgressNotes, Results
from asyncpool.distributed.jetstream.rollcall import RollCall
from asyncpool.distributed.store import Counts, Unfinished

LOOK_AGAIN_AFTER: Final = 0.05


@dataclass
class Inquiries:
    js: JetStream
    names: Names
    layout: Layout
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
            return Unfinished(b"", wire.Progress(1), True) if late is True else late or None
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

    async def counts(self) -> dict[str, Counts]:
        lanes, delivered = {}, 0
        for lane, (jobs, delayed, failed) in (await self.layout.every_lane()).items():
            counts = Counts(await self._count(jobs), await self._count(delayed))
            counts.failed = await self._count(failed)
            if consumer := await self.js.consumer(jobs, CONSUMER):
                delivered += min(consumer.num_ack_pending, counts.ready)
            if lane in self.layout.lanes or counts != Counts():
                lanes[lane] = counts
        if delivered:
            backing_off = await self.notes.count_put_off()
            running = await self._census(delivered - backing_off.total())
            for lane, counts in lanes.items():
                counts.running = min(running[lane], counts.ready)
                put_off = min(backing_off[lane], counts.ready - counts.running)
                counts.delayed += put_off
                counts.ready -= counts.running + put_off
        return lanes

    async def _ending(self, handle: str) -> bytes | None:
        return await self.results.read(handle) or await self.failed.result_of(handle)

    async def _is_running(self, handle: str, found: Found) -> bool:
        if found.stream != self.names.lane(found.lane).jobs:
            return False
        consumer = await self.js.consumer(found.stream, CONSUMER)
        if consumer is None or consumer.delivered.stream_seq < found.message.seq:
            return False
        return await self.roll_call.anyone(self.names.to_workers("running"), handle)

    async def _census(self, expected: int) -> Counter[str]:
        def total(answers: list[bytes]) -> Counter[str]:
            return sum((Counter(msgspec.json.decode(answer)) for answer in answers), Counter[str]())

        if expected <= 0:
            return Counter()
        subject = self.names.to_workers("census")
        return total(await self.roll_call.ask(subject, "", lambda a: total(a).total() >= expected))

    async def _count(self, stream: Stream) -> int:
        info = await self.js.stream(stream)
        return info.state.messages if info else 0  # nothing has used this lane yet
