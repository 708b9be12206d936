"""The one structure behind timeouts, delays, backoff, expiry, pauses and rates."""

from __future__ import annotations

from math import inf
from typing import TYPE_CHECKING, Final

from asyncpool._base.numbers import EPSILON
from asyncpool._scheduling.heap import Handle, Heap

if TYPE_CHECKING:
    from asyncpool._scheduling.entry import Entry


MAX_SHARING: Final = 256  # finding a dict's first item costs a step for each one deleted before it


class Timed:
    """What can be in the heap: a job, its `Deadline` or a throttle. `TimerHeap` owns `timer`."""

    __slots__ = ("timer",)

    timer: Handle | None


class TimerHeap(Heap):
    """The times at which jobs and throttles need attention, earliest first.

    Each target has at most one, whose handle it keeps in `timer`. A handle's item is a dict of
    targets: jobs that start together share one place in the heap.
    """

    __slots__ = ("_added", "_latest")

    def __init__(self) -> None:
        Heap.__init__(self)
        self._added = 0
        self._latest: Handle = []

    def set(self, target: Timed, when: float) -> None:
        if target.timer is not None:
            if target.timer[0] == when:
                return
            self.unset(target)
        handle = self._latest
        if len(handle) == 3 and handle[0] == when and len(handle[2]) < MAX_SHARING:
            handle[2][target] = None
        else:
            self._added += 1
            handle = self._latest = self.add(when, self._added, {target: None})
        target.timer = handle

    def unset(self, target: Timed) -> None:
        handle = target.timer
        if handle is not None:
            target.timer = None
            del handle[2][target]
            if not handle[2]:
                self.discard(handle)

    def earliest(self) -> float:
        return self.handles[0][0] if self.live else inf

    def pop_due(self, now: float) -> tuple[float, Timed] | None:
        if not self.live or self.handles[0][0] > now + EPSILON:
            return None
        when, _, targets = self.handles[0]
        target = next(iter(targets))
        self.unset(target)
        return when, target

    def targets(self) -> list[Timed]:
        return [target for targets in self.items() for target in targets.copy()]


class TimeoutClocks:
    """Stops and restarts the clock of an attempt's `timeout`, for time that is not its doing.

    A clock runs again once every reason for which it was stopped is over.
    """

    def __init__(self, timers: TimerHeap) -> None:
        self._timers = timers
        self._stopped: dict[Entry, tuple[float, set[object]]] = {}  # time left, and reasons
        self._kept: dict[Entry, float] = {}  # the deadlines of preempted attempts

    def stop(self, entry: Entry, reason: object, now: float) -> None:
        if entry in self._stopped:
            self._stopped[entry][1].add(reason)
        elif entry.timer is not None:
            self._stopped[entry] = entry.timer[0] - now, {reason}
            self._timers.unset(entry)

    def resume(self, entry: Entry, reason: object, now: float) -> None:
        if entry in self._stopped:
            time_left, reasons = self._stopped[entry]
            reasons.discard(reason)
            if not reasons:
                del self._stopped[entry]
                self._timers.set(entry, now + time_left)

    def keep(self, entry: Entry, now: float) -> None:
        """Note when its time will be up, for `restore`."""
        if entry in self._stopped:
            self._kept[entry] = now + self._stopped.pop(entry)[0]
        elif entry.timer is not None:
            self._kept[entry] = entry.timer[0]

    def restore(self, entry: Entry) -> None:
        if entry in self._kept:
            self._timers.set(entry, self._kept.pop(entry))

    def forget(self, entry: Entry) -> None:
        self._kept.pop(entry, None)
        self._stopped.pop(entry, None)
