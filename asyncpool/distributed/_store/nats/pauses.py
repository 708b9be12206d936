"""The lanes that are paused. Workers are told of each change, and also look now and then."""

from asyncpool.distributed._store.nats.api import JetStream
from asyncpool.distributed._store.nats.cells import Cells
from asyncpool.distributed._store.nats.layout import Layout
from asyncpool.distributed._store.nats.names import Names
from asyncpool.distributed._store.nats.rollcall import TIME_FOR_THE_IDLE, RollCall
from asyncpool.distributed._store.retries import PATIENCE


class Pauses:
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
