"""The two buckets: each job's result, and the progress of those that have come back."""

import asyncio
from typing import Final

import msgspec

from asyncpool.distributed import wire
from asyncpool.distributed.jetstream.api import JetStream, Refused, Stored
from asyncpool.distributed.jetstream.connection import RETRY_EVERY, Connection
from asyncpool.distributed.jetstream.layout import Layout
from asyncpool.distributed.jetstream.names import Names

WRONG_LAST_SEQUENCE: Final = frozenset({10071, 10164})
OPERATION: Final = "KV-Operation"  # marks a deleted key
# Every client that waits for anything hears every announcement, so only a small result is in it.
LARGEST_ANNOUNCED: Final = 512


class Results:
    def __init__(self, connection: Connection, js: JetStream, names: Names) -> None:
        self._connection = connection
        self._js = js
        self._bucket = names.results
        self._done = names.done

    async def read(self, job_id: str) -> bytes | None:
        return _value(await self._js.last(self._bucket, job_id))

    async def create(self, job_id: str, result: bytes) -> bytes:
        """Store a result unless there is one already, and return the one that stands."""
        last_seq = 0
        while True:
            headers = {"Nats-Expected-Last-Subject-Sequence": str(last_seq)}
            try:
                await self._js.publish(self._bucket.subject(job_id), result, headers)
                return result
            except Refused as error:
                if error.code not in WRONG_LAST_SEQUENCE:
                    raise
            found = await self._js.last(self._bucket, job_id)
            if (first := _value(found)) is not None:
                return first
            if found is None:  # the other write is still under way
                await asyncio.sleep(RETRY_EVERY)
            last_seq = found.seq if found else 0

    async def delete(self, job_id: str) -> None:
        await self._js.publish(self._bucket.subject(job_id), b"", {OPERATION: "DEL"})

    async def announce(self, job_id: str, result: bytes) -> None:
        if len(result) <= LARGEST_ANNOUNCED:
            await self._connection.send(f"{self._done}.{job_id}", result)
        else:
            await self._connection.send(f"{self._done}.{job_id}.stored")


class ProgressNotes:
    def __init__(self, js: JetStream, names: Names, layout: Layout) -> None:
        self.bucket = names.progress
        self._js = js
        self._layout = layout

    async def read(self, job_id: str) -> tuple[wire.Progress, int]:
        """With the number that `delete` needs, which is 0 if nothing is noted."""
        found = await self._js.last(self.bucket, job_id, size=100)
        data = _value(found)
        progress = msgspec.json.decode(data, type=wire.Progress) if data else wire.Progress(1)
        return progress, found.seq if found else 0

    async def write(self, job_id: str, progress: wire.Progress) -> int:
        return await self._js.publish(self.bucket.subject(job_id), msgspec.json.encode(progress))

    async def delete(self, job_id: str, seq: int) -> None:
        if not seq:
            return
        if self._layout.seen[self.bucket].get(
            "deny_delete"
        ):  # as format 1 made it; a purge is slower
            selection = {"filter": self.bucket.subject(job_id), "seq": seq + 1}
            await self._js.call(f"STREAM.PURGE.{self.bucket.name}", selection)
        else:
            await self._js.delete(self.bucket, seq)


def _value(found: Stored | None) -> bytes | None:
    return None if found is None or OPERATION in found.headers else found.data
