"""Keeps a lane still while it is purged, as a stream cannot take a job from under its consumer.

Workers then neither fetch its jobs nor move delayed ones, and they say which they have taken. A
hold is not stored. It lapses unless it is renewed, so a purge that dies stops nothing.
"""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic
from typing import Final

import msgspec

from asyncpool.distributed._store.nats.api import JetStream
from asyncpool.distributed._store.nats.consumers import CONSUMER
from asyncpool.distributed._store.nats.names import Names
from asyncpool.distributed._store.nats.rollcall import TIME_FOR_THE_IDLE, RollCall

LASTS: Final = 5.0
RENEW_EVERY: Final = 0.5
TIME_FOR_THE_BUSY: Final = 3.0  # to own up to delivered jobs, which otherwise count as waiting


class Holds:
    """A worker's side, for one lane."""

    def __init__(self) -> None:
        self._until: dict[str, float] = {}

    def __bool__(self) -> bool:
        return any(until > monotonic() for until in self._until.values())

    def set(self, hold: str, is_held: bool) -> None:
        self._until[hold] = monotonic() + LASTS * is_held
        self._until = {each: at for each, at in self._until.items() if at > monotonic()}


@asynccontextmanager
async def holding(
    js: JetStream, names: Names, roll_call: RollCall, lane: str
) -> AsyncIterator[set[int]]:
    """Gives the numbers of the jobs that workers have taken. A worker that joins adds its own."""
    question, taken = f"{uuid.uuid4().hex} {lane}", set[int]()

    async def hold(expected: int) -> None:
        def suffice(answers: list[bytes]) -> bool:
            taken.update(*map(msgspec.json.decode, answers[-1:]))
            return len(taken) >= expected

        subject = names.to_workers("hold")
        await roll_call.ask(subject, question, suffice, TIME_FOR_THE_IDLE, TIME_FOR_THE_BUSY)

    async def renew() -> None:
        while True:
            await asyncio.sleep(RENEW_EVERY)
            await hold(0)

    renewing = asyncio.create_task(renew())
    try:
        await hold(0)
        consumer = await js.consumer(names.lane(lane).jobs, CONSUMER)
        if consumer is not None and consumer.num_ack_pending > len(taken):
            await hold(consumer.num_ack_pending)
        yield taken
    finally:
        renewing.cancel()
        await asyncio.gather(renewing, return_exceptions=True)
        await roll_call.tell(names.to_workers("release"), question)
