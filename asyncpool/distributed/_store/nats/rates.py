"""One lane's rate. A job's cost is known only once it is fetched, so its start is booked then."""

import time
from collections.abc import Sequence
from math import inf

from asyncpool import Rate
from asyncpool.distributed._store.nats.api import StoreFull
from asyncpool.distributed._store.nats.cells import Cells
from asyncpool.distributed._store.rates import LOOKAHEAD, RateState


class SharedRate:
    def __init__(self, lane: str, rates: tuple[Rate, ...], cells: Cells) -> None:
        self.closed_until = -inf  # Unix time
        self._lane = lane
        self._rates = rates
        self._cells = cells
        self._usual_cost = 1.0
        self._unsaved: str | None = None  # a full store must drain too, at this process's pace

    async def allowance(self, count: int) -> int:
        """How many are worth fetching now."""
        pace, _ = await self._read()
        starts = self._plan(pace, [self._usual_cost] * count)
        self.closed_until = -inf if starts else pace.opens_at(0) - LOOKAHEAD / 2
        return len(starts)

    async def book(self, costs: Sequence[float]) -> list[float]:
        """When each may start. It leaves out those that another process has left no room for."""
        self._usual_cost = costs[-1]
        while True:
            pace, revision = await self._read()
            if not (starts := self._plan(pace, costs)):
                return starts
            try:
                if await self._cells.swap(self._lane, revision, pace.encode().encode()):
                    self._unsaved = None
                    return starts
            except StoreFull:
                self._unsaved = pace.encode()
                return starts

    async def _read(self) -> tuple[RateState, int]:
        stored, revision = await self._cells.read(self._lane)
        return RateState(self._rates, self._unsaved or stored), revision

    def _plan(self, pace: RateState, costs: Sequence[float]) -> list[float]:
        """A costly job may get a time that is far off, so that cheap ones cannot starve it."""
        starts: list[float] = []
        now = time.time()
        for cost in costs:
            if max([pace.opens_at(0), *starts[-1:]]) > now + LOOKAHEAD:
                break
            starts.append(max(now, pace.opens_at(cost)))
            pace.take(cost, starts[-1])
        return starts
