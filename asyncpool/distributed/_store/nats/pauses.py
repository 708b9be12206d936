"""Stops a lane: with a pause, which is stored, or with a hold while it is purged.

A stream cannot take a job from under its consumer. So under a hold, workers neither fetch the
lane's jobs nor move delayed ones, and they say which they have taken. A hold lapses unless it is
renewed, so a purge that dies stops nothing.
"""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic
from typing import Final

import msgspec

from asyncpool.distributed._store.nats.api import JetStream
from asyncpool.distributed._store.nats.layout import CONSUMER, Layout
from asyncpool.distributed._store.nats.names import Names
from asyncpool.distributed._store.nats.records import Cells
from asyncpool.distributed._store.nats.rollcall import TIME_FOR_THE_IDLE, RollCall
from asyncpool.distributed._store.retries import PATIENCE

HOLD_LASTS: Final = 5.0
RENEW_EVERY: Final = 0.5
TIME_FOR_THE_BUSY: Final = 3.0  # to own up to delivered jobs, which otherwise count as waiting


class Pauses:
    """The lanes that are paused. Workers are told of each change, and also look now and then."""

    def __init__(self, js: JetStream, names: Names, layout: Layout, roll_call: RollCall) -> None:
        self._cells = Cells(js, names.progress, "pause")
        self._names = names
        self._layout = layout
        self._roll_call = roll_call

    async def is_paused(self, lane: str) -> bool:
        return (await self._cells.read(lane, PATIENCE))[0] is not None

    async def set(self, lane: str, is_paused: bool) -> None:
        await self._layout.check(self._names.progress)
        if is_paused:
            await self._cells.swap(lane, 0, b"1")  # which does nothing if it is there
        else:
            await self._cells.delete(lane)
        subject = self._names.to_workers("pause" if is_paused else "resume")
        await self._roll_call.ask(subject, lane, lambda _: True, TIME_FOR_THE_IDLE)


class Holds:
    """The holds that a worker has heard of, on one lane."""

    def __init__(self) -> None:
        self._until: dict[str, float] = {}

    def __bool__(self) -> bool:
        return any(until > monotonic() for until in self._until.values())

    def set(self, hold: str, is_held: bool) -> None:
        self._until[hold] = monotonic() + HOLD_LASTS * is_held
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
