"""Finds the jobs that a consumer will not deliver as it should, and puts them right.

A stream and its consumer are saved apart, so a killed server can bring back finished jobs, or
forget that it owes a delivery. And format 1 left delayed jobs in their lanes. Every step copies
before it deletes and can be repeated, so a sweep may be interrupted anywhere.
"""

import asyncio
import time
import uuid
from dataclasses import dataclass, field
from typing import Final

from asyncpool._base.log import log
from asyncpool.distributed import format
from asyncpool.distributed._store.nats.api import ConsumerInfo, JetStream, Stored
from asyncpool.distributed._store.nats.failed import FailedJobs
from asyncpool.distributed._store.nats.jobs import COPY, Jobs, seconds_until_due
from asyncpool.distributed._store.nats.layout import CONSUMER, Layout
from asyncpool.distributed._store.nats.names import Names, Stream, handle_in
from asyncpool.distributed._store.nats.records import ProgressNotes, Results
from asyncpool.distributed._store.nats.rollcall import RollCall

MIGRATED: Final = "asyncpool format 2"  # describes a delayed stream once its lane has none left
OVERDUE: Final = 15.0  # seconds after which a delayed job counts as forgotten
AT_ONCE: Final = 32
NOTES_IN_A_TURN: Final = 16
REST_FACTOR: Final = 10  # a sweep that finds nothing is followed by a rest this much longer


@dataclass
class Sweeper:
    js: JetStream
    names: Names
    layout: Layout
    roll_call: RollCall
    jobs: Jobs
    results: Results
    notes: ProgressNotes
    failed: FailedJobs
    # The consumer's state at the last turn, if it did not add up. Once could be a race.
    _suspect: dict[Stream, ConsumerInfo] = field(default_factory=dict)
    _rest_until: dict[Stream, float] = field(default_factory=dict)
    _notes_seen: int = 0

    async def migrate(self, lane: str) -> None:
        """Move the delayed jobs that a worker of format 1 has seen. The rest move when fetched."""
        jobs, delayed, _ = self.layout.lanes[lane]
        if self.layout.seen[delayed].get("description") == MIGRATED:
            return
        consumer = await self.js.consumer(jobs, CONSUMER)
        if (
            consumer
            and consumer.num_ack_pending
            and await self._sweep(lane, jobs, consumer) is None
        ):
            return
        await self.layout.update(
            delayed, await self.layout.check(delayed), {"description": MIGRATED}
        )

    async def inspect(self, lane: str, stream: Stream) -> None:
        loop = asyncio.get_running_loop()
        before = await self.js.stream(stream)
        consumer = await self.js.consumer(stream, CONSUMER)
        after = await self.js.stream(stream)
        earlier = self._suspect.pop(stream, None)
        if not (before and consumer and after):
            return
        state, stored = after.state, min(before.state.messages, after.state.messages)
        is_ahead = consumer.delivered.stream_seq > state.last_seq
        has_skipped = stored > 0 and state.first_seq <= consumer.ack_floor.stream_seq
        if not (
            is_ahead or has_skipped or stored > consumer.num_pending + consumer.num_ack_pending
        ):
            return
        self._suspect[stream] = consumer
        if earlier is None:
            return
        if earlier.delivered.stream_seq > state.last_seq:
            log.warning("replacing a consumer that is ahead of its stream", stream=stream.name)
            del self._suspect[stream]
            await self.js.call(f"CONSUMER.DELETE.{stream.name}.{CONSUMER}")
        elif (began := loop.time()) >= self._rest_until.get(stream, 0):
            in_vain = await self._sweep(lane, stream, earlier) == 0
            rest = REST_FACTOR * (loop.time() - began) if in_vain else 0
            self._rest_until[stream] = loop.time() + rest

    async def sweep_notes(self) -> None:
        """A worker that had lost its lease can note progress on a job that has finished."""
        kept = 0
        async for note in self.js.walk(self.notes.bucket, self._notes_seen):
            handle, self._notes_seen = handle_in(note.subject), note.seq
            if await self.results.read(handle) is not None:
                await self.notes.delete(handle, note.seq)
            elif (kept := kept + 1) == NOTES_IN_A_TURN:
                return
        self._notes_seen = 0

    async def _sweep(self, lane: str, stream: Stream, consumer: ConsumerInfo) -> int | None:
        """How many jobs it put right, or None if another worker is at it."""
        subject = f"{self.names.sweepers}.{format.token(lane)}"
        rank = f"{time.time():.6f}{uuid.uuid4()}"
        async with self.roll_call.answering(subject, lambda _, other: rank < other):
            if await self.roll_call.anyone(subject, rank):
                return None
            mended, batch = 0, []
            async for message in self.js.walk(stream):
                if message.seq > consumer.delivered.stream_seq:
                    break
                batch.append(message)
                if len(batch) == AT_ONCE:
                    mended += await self._mend_all(lane, stream, batch, consumer)
                    batch.clear()
            mended += await self._mend_all(lane, stream, batch, consumer)
        if mended:
            log.info("put stray jobs right", stream=stream.name, jobs=mended)
        return mended

    async def _mend_all(
        self, lane: str, stream: Stream, batch: list[Stored], consumer: ConsumerInfo
    ) -> int:
        floor = consumer.ack_floor.stream_seq
        mending = (self._mend(lane, stream, message, message.seq <= floor) for message in batch)
        outcomes = await asyncio.gather(*mending, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return outcomes.count(True)

    async def _mend(self, lane: str, stream: Stream, message: Stored, skipped: bool) -> bool:
        handle, wait = handle_in(message.subject), seconds_until_due(message.data)
        if stream == self.layout.lanes[lane].delayed:
            if not (skipped or wait < -OVERDUE):
                return False
            misplaced = True
        else:
            misplaced = skipped or (wait > 0 and COPY not in message.headers)
        if (result := await self.results.read(handle)) is not None:
            await self.failed.record(lane, handle, message.data, result)
        elif misplaced:
            await self.jobs.copy(lane, handle, message.data, stream, message.seq)
        else:
            return False
        await self.js.delete(stream, message.seq)
        return True
