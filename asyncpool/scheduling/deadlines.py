"""The one structure behind timeouts, delays, backoff, expiry, pauses and rates."""

from typing import Any, Final, Protocol

from asyncpool.scheduling.heap import Handle, Heap

# Times this close are equal: sums of floats are not exact.
EPSILON: Final = 1e-9


class Alarmed(Protocol):
    alarm: Handle | None


class Deadlines(Heap):
    """Each target has at most one deadline, whose handle it keeps in `alarm`."""

    __slots__ = ("_added",)

    def __init__(self) -> None:
        super().__init__()
        self._added = 0

    def set(self, target: Alarmed, when: float) -> None:
        if target.alarm is not None:
            if target.alarm[0] == when:
                return
            self.discard(target.alarm)
        self._added += 1
        target.alarm = self.add(when, self._added, target)

    def unset(self, target: Alarmed) -> None:
        if target.alarm is not None:
            self.discard(target.alarm)
            target.alarm = None

    def pop_due(self, now: float) -> tuple[float, Any] | None:
        if not self or self[0][0] > now + EPSILON:
            return None
        when, _, target = self[0]
        self.unset(target)
        return when, target
