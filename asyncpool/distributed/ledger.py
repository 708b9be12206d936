"""The list of failed jobs, and each lane's counts."""

import json
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from math import inf
from typing import Literal

import msgspec
from nats.js import api
from nats.js.errors import NotFoundError

from asyncpool import QueueFull
from asyncpool.distributed import wire
from asyncpool.distributed.broker import Broker
from asyncpool.distributed.errors import JobNotFound


class Ledger:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._names = broker.names
        self._ask = broker.link.ask
        self._js = broker.link.js

    async def record(
        self, lane: str, job_id: str, data: bytes, task: str, error: wire.Error
    ) -> None:
        """Keep a failed job's message. Doing so twice leaves one record."""
        summary = wire.Summary(1, task[:64], error.type[:64], error.message[:160], time.time())
        # The standard encoder writes ASCII, as a header needs.
        headers = {wire.FAILURE_HEADER: json.dumps(msgspec.to_builtins(summary))}
        subject, body = self._names.subject("failed", lane, job_id), data[: self._broker.size_limit]
        await self._ask(partial(self._js.publish, subject, body, headers=headers), inf)

    async def failures(self) -> AsyncIterator[tuple[str, str, wire.Summary]]:
        """The lane, id and summary of each failed job, oldest first in each lane."""
        for lane in self._broker.app.lanes:
            stream, subject = (
                self._names.stream("failed", lane),
                self._names.subject("failed", lane),
            )
            read_next, sequence = partial(self._js.get_msg, stream, subject=subject, next=True), 0
            with suppress(NotFoundError):
                while True:
                    record: api.RawStreamMsg = await self._ask(partial(read_next, seq=sequence + 1))
                    assert record.seq and record.subject and record.headers
                    sequence, header = record.seq, record.headers[wire.FAILURE_HEADER]
                    job_id = record.subject.rpartition(".")[2]
                    yield lane, job_id, msgspec.json.decode(header, type=wire.Summary)

    async def retry(self, job_id: str) -> None:
        """Queue a failed job again. Its record goes last, so an interruption loses nothing."""
        broker = self._broker
        lane, record = await self._find(job_id)
        failure = await broker.read(broker.layout.results, job_id)
        await self._ask(partial(broker.layout.results.delete, job_id))
        if not await broker.try_publish(lane, job_id, record.data or b""):
            if failure is not None:
                await broker.store_result(job_id, failure)
            raise QueueFull(f"lane {lane!r} is full: try again later")
        await self._delete(lane, record)

    async def discard(self, job_id: str) -> None:
        await self._delete(*await self._find(job_id))

    async def status(self) -> dict[str, dict[str, int]]:
        lanes = {}
        for lane in self._broker.app.lanes:
            stored = await self._count("jobs", lane)
            consumer = await self._broker.layout.consumer(lane)
            in_flight = min(stored, consumer.num_ack_pending or 0) if consumer else 0
            lanes[lane] = {
                "backlog": stored - in_flight,
                "in_flight": in_flight,
                "failed": await self._count("failed", lane),
            }
        return lanes

    async def _count(self, kind: Literal["jobs", "failed"], lane: str) -> int:
        try:
            info = await self._ask(partial(self._js.stream_info, self._names.stream(kind, lane)))
        except NotFoundError:
            return 0  # nothing has used this lane yet
        return info.state.messages

    async def _find(self, job_id: str) -> tuple[str, api.RawStreamMsg]:
        if (found := await self._broker.find("failed", job_id)) is None:
            raise JobNotFound(f"job {job_id} is not on the list of failed jobs")
        return found

    async def _delete(self, lane: str, record: api.RawStreamMsg) -> None:
        # Up to this record only: the job may have failed again already.
        assert record.seq
        stream = self._names.stream("failed", lane)
        await self._ask(partial(self._js.purge_stream, stream, record.seq + 1, record.subject))
