"""Pausing and resuming the pool, a lane or a key."""

from collections.abc import Hashable

from asyncpool._scheduling.capacity import Capacity
from asyncpool._scheduling.keys import Key
from asyncpool._scheduling.lane import LaneState
from asyncpool._scheduling.throttle import Gate


def pause(
    capacity: Capacity,
    lane: LaneState | None,
    key: Hashable,
    until: float | None,
    now: float,
    firm: bool = False,
) -> None:
    """Pause until then, or resume if `until` is None. With no lane, this is for the pool."""
    gates: list[Gate] = [capacity if lane is None else lane]
    if key is not None:
        gates = [each.keys.named(key) for each in (capacity.lanes if lane is None else [lane])]
    for gate in gates:
        if until is None:
            gate.resume()
        else:
            gate.pause(until, firm)
        if isinstance(gate, Key):
            gate.table.refresh(gate, now)
    capacity.review()


def lift_all(capacity: Capacity, now: float) -> None:
    capacity.lift()
    for lane in capacity.lanes:
        lane.lift()
        for key in [key for key in lane.keys.known.values() if key.is_paused(now)]:
            key.lift()
            lane.keys.refresh(key, now)
    capacity.review()
