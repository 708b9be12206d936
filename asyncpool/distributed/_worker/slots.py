"""A process's `--workers`, which its lanes share by the same arithmetic as those of a pool."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from math import inf
from typing import Final

from asyncpool import Lane
from asyncpool._base.log import guarded
from asyncpool._base.settings import check_together, matches
from asyncpool._base.timers import Timer
from asyncpool._base.waiting import Notifier
from asyncpool._scheduling.lane import LaneState
from asyncpool._scheduling.limits import Capacity
from asyncpool._scheduling.timers import TimerHeap

OVERDRAW_AFTER: Final = 1.0


class Slots:
    """Counts the slots that jobs hold, and those that are set aside for a claim under way.

    A task that gave up its slot to wait goes before any claim. If no slot comes free for a second
    it overdraws, since the tasks that hold the slots may be waiting for a lock that it holds.
    """

    def __init__(
        self, workers: int, lanes: Mapping[str, Lane], on_free: Callable[[], None]
    ) -> None:
        check_together(workers, lanes)
        self.workers = workers
        timers = TimerHeap()
        self.lanes = {
            name: LaneState(index, name, settings, timers)
            for index, (name, settings) in enumerate(lanes.items())
        }
        self._capacity = Capacity(workers, list(self.lanes.values()), (), timers)
        self._on_free = on_free
        self._returning: dict[LaneState, dict[WorkerSlot, None]] = {}
        self._overdrawn: set[WorkerSlot] = set()
        self._may_overdraw_until = -inf  # as one that had overdrawn has just ended
        self._overdraft = Timer()

    def most_for(self, name: str) -> int:
        return self._capacity.most_for(self.lanes[name])

    def set_aside(self, names: Iterable[str], most: int) -> dict[str, int]:
        """Share out up to `most` free slots among these lanes."""
        capacity, lanes = self._capacity, [self.lanes[name] for name in names]
        shares: dict[str, int] = {}
        while most > 0 and (lanes := [each for each in lanes if capacity.free_for(each) > 0]):
            lane = self._fairest(lanes)
            count = 1 if len(lanes) > 1 else min(capacity.free_for(lane), most)
            capacity.count_running(lane, count)
            shares[lane.name] = shares.get(lane.name, 0) + count
            most -= count
        return shares

    def keep(self, name: str, set_aside: int, claimed: int) -> None:
        """Free the slots that a claim did not fill."""
        lane = self.lanes[name]
        self._capacity.count_running(lane, claimed - set_aside)
        if claimed and lane.adaptive is not None:
            lane.adaptive.in_use = lane.running
        self._admit()

    def learn(self, lane: LaneState, error: BaseException | None, seconds: float) -> None:
        """Teach an adaptive limit how an attempt of that length went."""
        if (limit := lane.adaptive) is not None and (
            error is None or guarded("Adaptive.on", matches, limit.settings.on, error)
        ):
            now = asyncio.get_running_loop().time()
            lane.limit = limit.learn(error is not None, now - seconds, now)

    def give_up(self, slot: "WorkerSlot") -> None:
        """Free its slot, or withdraw its request for one."""
        if slot.is_held:
            slot.is_held = False
            self._capacity.count_running(slot.lane, -1)
            if slot in self._overdrawn:
                self._overdrawn.remove(slot)
                self._may_overdraw_until = asyncio.get_running_loop().time() + OVERDRAW_AFTER
            elif self._overdrawn:
                self._overdrawn.pop()  # which has this slot now
            if self._returning:
                self._admit()
            self._on_free()
        elif slot in self._returning.get(slot.lane, ()):
            self._answer(slot)

    def request(self, slot: "WorkerSlot") -> None:
        self._returning.setdefault(slot.lane, {})[slot] = None
        self._admit()

    def _fairest(self, lanes: list[LaneState]) -> LaneState:
        capacity = self._capacity
        lane = min(lanes, key=lambda each: (capacity.share_of(each), capacity.turn_of(each)))
        capacity.count_turn(lane)
        return lane

    def _admit(self) -> None:
        loop = asyncio.get_running_loop()
        while lanes := [lane for lane in self._returning if self._capacity.free_for(lane) > 0]:
            self._grant(self._fairest(lanes))
        if self._returning and loop.time() < self._may_overdraw_until:
            self._overdraw()
        elif self._returning and not self._overdraft.is_set:
            self._overdraft.set(OVERDRAW_AFTER, self._overdraw)

    def _overdraw(self) -> None:
        self._may_overdraw_until = -inf
        self._overdrawn.add(self._grant(self._fairest(list(self._returning))))
        self._admit()

    def _grant(self, lane: LaneState) -> "WorkerSlot":
        slot = next(iter(self._returning[lane]))
        slot.is_held = True
        self._capacity.count_running(lane, 1)
        self._answer(slot)
        self._overdraft.cancel()
        return slot

    def _answer(self, slot: "WorkerSlot") -> None:
        del (line := self._returning[slot.lane])[slot]
        if not line:
            del self._returning[slot.lane]
        if not self._returning:
            self._overdraft.cancel()
        if slot.answered is not None:
            slot.answered.notify()


class WorkerSlot:
    """One job's slot, which it gives up while it waits for other jobs."""

    __slots__ = ("lane", "is_held", "waits", "is_over", "answered", "_slots")

    def __init__(self, slots: Slots, lane: str) -> None:
        self.lane = slots.lanes[lane]
        self.is_held = True
        self.waits = 0
        self.is_over = False
        self.answered: Notifier | None = None
        self._slots = slots

    def leave(self) -> None:
        self.is_over = True
        self._slots.give_up(self)

    @asynccontextmanager
    async def given_up(self, patience: float) -> AsyncIterator[None]:
        """Around a wait, which costs the slot if it outlasts `patience`."""
        timer = asyncio.get_running_loop().call_later(patience, self._slots.give_up, self)
        self.waits += 1
        is_cancelled = False
        try:
            yield
        except (asyncio.CancelledError, GeneratorExit):
            is_cancelled = True
            raise
        finally:
            self.waits -= 1
            timer.cancel()
            if not (self.waits or self.is_held or self.is_over):
                self.answered = self.answered or Notifier()
                self._slots.request(self)
                if not (self.is_held or is_cancelled):
                    await self.answered.wait()
