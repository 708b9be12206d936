"""The two buckets: each job's result, the progress of some, and small shared values."""

import asyncio
import time
from collections import Counter
from hashlib import blake2s
from math import inf
from typing import Final

import msgspec

from asyncpool.distributed import format
from asyncpool.distributed._store.nats.api import JetStream, Refused, Stored
from asyncpool.distributed._store.nats.connection import Connection
from asyncpool.distributed._store.nats.layout import Layout
from asyncpool.distributed._store.nats.names import Names, Stream
from asyncpool.distributed._store.retries import PATIENCE, RETRY_EVERY

OPERATION: Final = "KV-Operation"  # marks a deleted key
LANE: Final = "Asyncpool-Lane"
# Every client that waits for anything hears every announcement, so only a small result is in it.
LARGEST_ANNOUNCED: Final = 512

WRONG_LAST_SEQUENCE: Final = frozenset({10071, 10164})


class Results:
    def __init__(self, connection: Connection, js: JetStream, names: Names) -> None:
        self._connection = connection
        self._js = js
        self._bucket = names.results
        self._done = names.done

    async def read(self, handle: str) -> bytes | None:
        return _value(await self._js.last(self._bucket, handle))

    async def read_with_revision(self, handle: str) -> tuple[bytes | None, int]:
        found = await self._js.last(self._bucket, handle)
        return _value(found), found.seq if found else 0

    async def create(self, handle: str, result: bytes) -> bytes:
        """Store a result unless there is one already, and return the one that stands."""
        last_seq = 0
        while True:
            if await swap(self._js, self._bucket.subject(handle), last_seq, result):
                return result
            found = await self._js.last(self._bucket, handle)
            if (first := _value(found)) is not None:
                return first
            if found is None:  # the other write is still under way
                await asyncio.sleep(RETRY_EVERY)
            last_seq = found.seq if found else 0

    async def delete(self, handle: str, revision: int) -> bool:
        """False if it has changed since."""
        subject = self._bucket.subject(handle)
        return bool(await swap(self._js, subject, revision, b"", {OPERATION: "DEL"}))

    async def announce(self, handle: str, result: bytes) -> None:
        if len(result) <= LARGEST_ANNOUNCED:
            await self._connection.send(f"{self._done}.{handle}", result)
        else:
            await self._connection.send(f"{self._done}.{handle}.stored")


class ProgressNotes:
    def __init__(self, js: JetStream, names: Names, layout: Layout) -> None:
        self.bucket = names.progress
        self._js = js
        self._layout = layout

    async def read(self, handle: str) -> tuple[format.Progress, int]:
        """With the number that `delete` needs, which is 0 if nothing is noted."""
        found = await self._js.last(self.bucket, handle, size=1000)
        return format.decode_progress(_value(found)), found.seq if found else 0

    async def write(self, handle: str, lane: str, progress: format.Progress) -> int:
        headers = {LANE: format.token(lane)} if progress.due_at else None
        data = msgspec.json.encode(progress)
        return await self._js.publish(self.bucket.subject(handle), data, headers)

    async def count_put_off(self) -> Counter[str]:
        """The jobs that wait for a retry, by lane. It reads every note."""
        counts: Counter[str] = Counter()
        async for note in self._js.walk(self.bucket, patience=PATIENCE):
            if lane := note.headers.get(LANE):
                due_at = format.decode_progress(note.data).due_at or 0
                counts[format.name_in(lane)] += due_at > time.time()
        return counts

    async def forget(self, handle: str) -> None:
        await self.delete(handle, (await self.read(handle))[1])

    async def delete(self, handle: str, seq: int) -> None:
        if not seq:
            return
        # As format 1 made it. A purge is slower.
        config = self._layout.seen.get(self.bucket)
        if (config or (await self._layout.check(self.bucket)).config).get("deny_delete"):
            selection = {"filter": self.bucket.subject(handle), "seq": seq + 1}
            await self._js.call(f"STREAM.PURGE.{self.bucket.name}", selection)
        else:
            await self._js.delete(self.bucket, seq)


def _value(found: Stored | None) -> bytes | None:
    return None if found is None or OPERATION in found.headers else found.data


class Cells:
    """Small values that many processes change by compare-and-swap, under keys `KIND.HASH`."""

    def __init__(self, js: JetStream, bucket: Stream, kind: str) -> None:
        self._js = js
        self._bucket = bucket
        self._kind = kind

    async def read(self, name: str, patience: float = inf) -> tuple[bytes | None, int]:
        """With its revision, which is 0 if there is none."""
        found = await self._js.last(self._bucket, self._key(name), 1000, patience)
        return (None, 0) if found is None else (found.data, found.seq)

    async def swap(self, name: str, revision: int, value: bytes) -> int:
        """Returns the new revision, or 0 if another process was quicker."""
        return await swap(self._js, self._bucket.subject(self._key(name)), revision, value)

    async def delete(self, name: str) -> None:
        """This needs no space, and works on the bucket as format 1 made it."""
        which = {"filter": self._bucket.subject(self._key(name))}
        await self._js.call(f"STREAM.PURGE.{self._bucket.name}", which)

    def _key(self, name: str) -> str:
        return f"{self._kind}.{blake2s(name.encode(), digest_size=16).hexdigest()}"


async def swap(
    js: JetStream, subject: str, revision: int, value: bytes, headers: dict[str, str] | None = None
) -> int:
    try:
        headers = {"Nats-Expected-Last-Subject-Sequence": str(revision), **(headers or {})}
        return await js.publish(subject, value, headers)
    except Refused as error:
        if error.code not in WRONG_LAST_SEQUENCE:
            raise
        return 0
