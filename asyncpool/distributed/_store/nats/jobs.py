"""Puts jobs into their streams, and finds them there."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import starmap
from math import inf
from typing import Final, NamedTuple

import msgspec
import nats.errors

from asyncpool import Lane
from asyncpool.distributed import format
from asyncpool.distributed._store.bound import QueueBound
from asyncpool.distributed._store.interface import NewJob
from asyncpool.distributed._store.nats.api import JetStream, Refused, Stored, StoreFull
from asyncpool.distributed._store.nats.connection import Connection
from asyncpool.distributed._store.nats.layout import Layout
from asyncpool.distributed._store.nats.names import LaneStreams, Names, Stream
from asyncpool.distributed._store.nats.records import Cells
from asyncpool.distributed._store.nats.space import Space
from asyncpool.distributed._store.retries import PATIENCE, NoAnswer, TransientError

# On a job that may be stored twice, and on one that a worker moved. It is due if it is in a lane.
COPY: Final = "Asyncpool-Copy"
STORE_FAILED: Final = 10077
YIELD_TO_WORKERS: Final = 0.5  # seconds in which results have the space that a full store frees
# Less than the two minutes in which a stream knows a repeated message id.
RESERVED_FOR: Final = 60.0
TRACE_AGAIN_AFTER: Final = 0.5  # a reservation also expires with the shortest result_ttl


class Found(NamedTuple):
    lane: str
    stream: Stream
    message: Stored


class Reservation(msgspec.Struct):
    """Sends all who submit one id at about the same time to one stream, with one message id."""

    lane: str
    delayed: bool
    at: float


class Jobs:
    def __init__(
        self,
        lanes: Mapping[str, Lane],
        connection: Connection,
        js: JetStream,
        names: Names,
        layout: Layout,
        space: Space,
    ) -> None:
        self._connection = connection
        self._js = js
        self._names = names
        self._layout = layout
        self._reservations = Cells(js, names.results, "id")
        self._space = space
        self._quiet_until = -inf
        self.rooms: dict[str, QueueBound] = {}
        self._unbounded: dict[Stream, QueueBound] = {}  # these only limit what is in flight
        for lane, settings in lanes.items():
            jobs, delayed, _ = layout.lanes[lane]
            size = settings.queue_size if isinstance(settings.queue_size, int) else inf
            rejects = settings.overflow == "reject"
            self.rooms[lane] = QueueBound(lane, size, rejects, partial(self._measure, jobs))
            for stream in jobs, delayed:
                self._unbounded[stream] = QueueBound(
                    lane, inf, False, partial(self._measure, stream)
                )

    async def submit(self, job: NewJob, trace: Callable[[str], Awaitable[object]]) -> None:
        """`trace` finds an earlier job with its id, and a reservation any that comes after that."""

        async def is_found() -> bool:
            job.is_new = not (found := await trace(job.handle))
            if isinstance(found, bytes):
                job.found_as = format.outcome_of(format.decode_result(found))
            return not job.is_new

        if job.name is not None and await is_found():
            return
        traced_at = time.monotonic()
        loop, is_delayed = asyncio.get_running_loop(), job.not_before is not None
        usual = _stream_for(self._layout.lanes[job.lane], is_delayed)

        async def publish() -> int:
            if (wait := self._quiet_until - loop.time()) > 0:
                await asyncio.sleep(wait)
            try:
                await self._space.take(len(job.data))
                stream, message_id = usual, uuid.uuid4().hex
                if job.name is not None:
                    if time.monotonic() > traced_at + TRACE_AGAIN_AFTER and await is_found():
                        return 0
                    stream, message_id = await self._reserve(job, is_delayed)
                seq = await self._put(stream, job.handle, job.data, message_id, False, PATIENCE)
                return seq if stream == usual else 0
            except StoreFull:
                self._space.note_full()
                self._quiet_until = loop.time() + YIELD_TO_WORKERS
                raise

        room = self.rooms[job.lane] if job.needs_room else self._unbounded[usual]
        await room.admit(publish, job.instead_of_room)

    async def copy(self, lane: str, handle: str, data: bytes, source: Stream, seq: object) -> None:
        """Store a job again where its time says, full lane or not. The caller removes the first.

        Copies of the same `seq` that are made at about the same time are stored once.
        """
        stream = _stream_for(self._names.lane(lane), seconds_until_due(data) > 0)
        await self._put(stream, handle, data, f"{handle}.{source.name}.{seq}", True, inf)

    async def find(self, handle: str) -> Found | None:
        async def search(lane: str, streams: LaneStreams) -> Found | None:
            # The way that it moves, so that it cannot slip past.
            for stream in streams.jobs, streams.delayed, streams.jobs:
                if message := await self._js.last(stream, handle):
                    return Found(lane, stream, message)
            return None

        lanes = await self._layout.every_lane()
        return next(filter(None, await asyncio.gather(*starmap(search, lanes.items()))), None)

    async def _measure(self, stream: Stream, patience: float) -> tuple[int, int]:
        state = (await self._layout.check(stream, patience)).state
        return state.last_seq, state.messages

    async def _reserve(self, job: NewJob, delayed: bool) -> tuple[Stream, str]:
        handle, lane = job.handle, job.lane
        while True:
            job.is_new = False
            stored, revision = await self._reservations.read(handle)
            first = msgspec.json.decode(stored, type=Reservation) if stored else None
            if first is None or first.at < time.time() - RESERVED_FOR:
                first, job.is_new = Reservation(lane, delayed, time.time()), True
                value = msgspec.json.encode(first)
                revision = await self._reservations.swap(handle, revision, value)
            if revision:
                stream = _stream_for(self._names.lane(first.lane), first.delayed)
                return stream, f"{handle}.{first.at}"

    async def _put(
        self, stream: Stream, handle: str, data: bytes, message_id: str, copy: bool, patience: float
    ) -> int:
        async def attempt() -> int:
            nonlocal message_id, copy
            headers = {"Nats-Msg-Id": message_id}
            if copy:
                headers[COPY] = "1"
            copy = True
            try:
                if seq := await self._js.publish_once(stream.subject(handle), data, headers):
                    return seq
            except TransientError as error:
                if _blames_the_stream(error):
                    with suppress(NoAnswer):
                        await self._layout.check(stream, 0)
                raise
            # 2.10 calls an id that it only ever proposed, or refused, a duplicate of number 0.
            message_id = uuid.uuid4().hex
            raise TransientError("the job was acknowledged, but not stored")

        return await self._connection.with_retries(attempt, patience)


def seconds_until_due(message: bytes) -> float:
    return (format.envelope_of(message).not_before or 0) - time.time()


def _stream_for(streams: LaneStreams, delayed: bool) -> Stream:
    return streams.delayed if delayed else streams.jobs


def _blames_the_stream(error: TransientError) -> bool:
    """It may be gone, or have been given a limit again."""
    cause = error.__cause__
    if isinstance(cause, Refused):
        return cause.code == STORE_FAILED
    return isinstance(cause, nats.errors.NoRespondersError)
