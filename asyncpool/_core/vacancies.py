"""Tells streams when a lane has a worker with nothing to do."""

from collections.abc import Callable

from asyncpool._scheduling.capacity import Capacity
from asyncpool._scheduling.lane import LaneState


class Vacancies:
    def __init__(self, capacity: Capacity) -> None:
        self.wanted: dict[LaneState, dict[Callable[[], None], None]] = {}
        self.capacity = capacity

    def exists_in(self, lane: LaneState) -> bool:
        return self.capacity.free_for(lane) > lane.startable()

    def tell_of_next(self, lane: LaneState, call: Callable[[], None]) -> None:
        self.wanted.setdefault(lane, {})[call] = None

    def forget(self, lane: LaneState, call: Callable[[], None]) -> None:
        self.wanted.get(lane, {}).pop(call, None)

    def announce(self) -> None:
        for lane in list(self.wanted):
            if self.exists_in(lane):
                for call in self.wanted.pop(lane):
                    call()
