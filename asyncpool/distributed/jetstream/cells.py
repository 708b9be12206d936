"""Small values in a bucket, which many processes change by compare-and-swap."""

from hashlib import blake2s
from typing import Final

from asyncpool.distributed.jetstream.api import JetStream, Refused
from asyncpool.distributed.jetstream.names import Stream

WRONG_LAST_SEQUENCE: Final = frozenset({10071, 10164})


class Cells:
    """Their keys are `KIND.HASH`, which no job's handle can be."""

    def __init__(self, js: JetStream, bucket: Stream, kind: str) -> None:
        self._js = js
        self._bucket = bucket
        self._kind = kind

    async def read(self, name: str) -> tuple[bytes | None, int]:
        """With its revision, which is 0 if there is none."""
        found = await self._js.last(self._bucket, self._key(name), size=1000)
        return (None, 0) if found is None else (found.data, found.seq)

    async def swap(self, name: str, revision: int, value: bytes) -> int:
        """Returns the new revision, or 0 if another process was quicker."""
        return await swap(self._js, self._bucket.subject(self._key(name)), revision, value)

    def _key(self, name: str) -> str:
        return f"{self._kind}.{blake2s(name.encode(), digest_size=16).hexdigest()}"


async def swap(js: JetStream, subject: str, revision: int, value: bytes) -> int:
    try:
        headers = {"Nats-Expected-Last-Subject-Sequence": str(revision)}
        return await js.publish(subject, value, headers)
    except Refused as error:
        if error.code not in WRONG_LAST_SEQUENCE:
            raise
        return 0
