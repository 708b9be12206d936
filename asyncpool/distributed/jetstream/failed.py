"""The list of failed jobs."""

import json
import time
from collections.abc import AsyncIterator
from typing import Final

import msgspec

from asyncpool.distributed import wire
from asyncpool.distributed.errors import JobNotFound
from asyncpool.distributed.jetstream.api import JetStream, Stored
from asyncpool.distributed.jetstream.connection import PATIENCE, Connection
from asyncpool.distributed.jetstream.layout import Layout
from asyncpool.distributed.jetstream.names import job_id_in

SUMMARY: Final = "Asyncpool-Failure"


class FailedJobs:
    def __init__(self, connection: Connection, js: JetStream, layout: Layout) -> None:
        self._connection = connection
        self._js = js
        self._lanes = layout.lanes

    async def record(self, lane: str, job_id: str, data: bytes, stored: bytes) -> None:
        """Keep a job's message, if its result is a failure. Doing so twice leaves one record."""
        result = msgspec.json.decode(stored, type=wire.Result)
        if (error := result.error) is None:
            return
        summary = wire.Summary(
            1, result.task[:64], error.type[:64], error.message[:160], time.time()
        )
        # The standard encoder writes ASCII, as a header needs.
        headers = {SUMMARY: json.dumps(msgspec.to_builtins(summary))}
        body = data[: self._connection.size_limit]
        await self._js.publish(self._lanes[lane].failed.subject(job_id), body, headers)

    async def list(self) -> AsyncIterator[tuple[str, str, wire.Summary]]:
        """The lane, id and summary of each failed job, oldest first in each lane."""
        for lane, streams in self._lanes.items():
            async for record in self._js.walk(streams.failed, patience=PATIENCE):
                summary = msgspec.json.decode(record.headers[SUMMARY], type=wire.Summary)
                yield lane, job_id_in(record.subject), summary

    async def find(self, job_id: str) -> tuple[str, Stored]:
        for lane, streams in self._lanes.items():
            if record := await self._js.last(streams.failed, job_id):
                return lane, record
        raise JobNotFound(f"job {job_id} is not on the list of failed jobs")

    async def delete(self, lane: str, record: Stored) -> None:
        """This record only: the job may have failed again already."""
        await self._js.delete(self._lanes[lane].failed, record.seq)

    async def discard(self, job_id: str) -> None:
        await self.delete(*await self.find(job_id))
