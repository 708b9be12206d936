"""Small values in a bucket, which many processes change by compare-and-swap."""

from hashlib import blake2s
from math import inf
from typing import Final

from asyncpool.distributed._store.nats.api import JetStream, Refused
from asyncpool.distributed._store.nats.names import Stream

WRONG_LAST_SEQUENCE: Final = frozenset({10071, 10164})


class Cells:
    """Their keys are `KIND.HASH`, which no job's handle can be."""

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
