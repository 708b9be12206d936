"""Puts jobs into their streams, and finds them there."""

import asyncio
import uuid
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from math import inf
from typing import Final

import nats.errors

from asyncpool import Lane
from asyncpool.distributed import wire
from asyncpool.distributed.jetstream.api import JetStream, Refused, StoreFull
from asyncpool.distributed.jetstream.connection import PATIENCE, Connection, NoAnswer, NotNow
from asyncpool.distributed.jetstream.layout import Layout
from asyncpool.distributed.jetstream.names import Stream
from asyncpool.distributed.jetstream.room import Room
from asyncpool.distributed.jetstream.space import Space

# On a job that may be stored twice, and on one that a worker moved. It is due if it is in a lane.
COPY: Final = "Asyncpool-Copy"
STORE_FAILED: Final = 10077
YIELD_TO_WORKERS: Final = 0.5  # seconds in which results have the space that a full store frees


class Jobs:
    def __init__(
        self,
        lanes: Mapping[str, Lane],
        connection: Connection,
        js: JetStream,
        layout: Layout,
        space: Space,
    ) -> None:
        self._connection = connection
        self._js = js
        self._layout = layout
        self._space = space
        self._quiet_until = -inf
        self._rooms: dict[Stream, Room] = {}
        for lane, settings in lanes.items():
            jobs, delayed, _ = layout.lanes[lane]
            size = settings.queue_size if isinstance(settings.queue_size, int) else inf
            for stream, bound in ((jobs, size), (delayed, inf)):
                rejects = settings.overflow == "reject"
                self._rooms[stream] = Room(lane, bound, rejects, partial(layout.check, stream))

    async def submit(self, lane: str, job_id: str, data: bytes, delayed: bool) -> None:
        streams, loop = self._layout.lanes[lane], asyncio.get_running_loop()
        stream = streams.delayed if delayed else streams.jobs

        async def publish() -> int:
            if (wait := self._quiet_until - loop.time()) > 0:
                await asyncio.sleep(wait)
            try:
                await self._space.take(len(data))
                return await self._put(stream, job_id, data, uuid.uuid4().hex, False, PATIENCE)
            except StoreFull:
                self._quiet_until = loop.time() + YIELD_TO_WORKERS
                raise

        await self._rooms[stream].admit(publish)

    async def copy(self, lane: str, job_id: str, data: bytes, source: Stream, seq: object) -> None:
        """Store a job again where its time says, full lane or not. The caller removes the first.

        Copies of the same `seq` that are made at about the same time are stored once.
        """
        streams = self._layout.lanes[lane]
        stream = streams.delayed if wire.seconds_until_due(data) > 0 else streams.jobs
        await self._put(stream, job_id, data, f"{job_id}.{source.name}.{seq}", True, inf)

    async def exists(self, job_id: str) -> bool:
        for jobs, delayed, _ in self._layout.lanes.values():
            for stream in (jobs, delayed, jobs):  # the way that it moves, so it cannot slip past
                if await self._js.last(stream, job_id):
                    return True
        return False

    async def _put(
        self, stream: Stream, job_id: str, data: bytes, message_id: str, copy: bool, patience: float
    ) -> int:
        async def attempt() -> int:
            nonlocal message_id, copy
            headers = {"Nats-Msg-Id": message_id}
            if copy:
                headers[COPY] = "1"
            copy = True
            try:
                if seq := await self._js.publish_once(stream.subject(job_id), data, headers):
                    return seq
            except NotNow as error:
                if _blames_the_stream(error):
                    with suppress(NoAnswer):
                        await self._layout.check(stream, 0)
                raise
            # 2.10 calls an id that it only ever proposed, or refused, a duplicate of number 0.
            message_id = uuid.uuid4().hex
            raise NotNow("the job was acknowledged, but not stored")

        return await self._connection.ask(attempt, patience)


def _blames_the_stream(error: NotNow) -> bool:
    """It may be gone, or have been given a limit again."""
    cause = error.__cause__
    if isinstance(cause, Refused):
        return cause.code == STORE_FAILED
    return isinstance(cause, nats.errors.NoRespondersError)
