"""The clock of each attempt's `timeout`."""

from asyncpool._scheduling.deadlines import Deadlines
from asyncpool._scheduling.entry import Entry


class TimeoutClocks:
    """A clock can be stopped, for time that is not the job's own doing.

    It runs again once every reason for which it was stopped is over.
    """

    def __init__(self, deadlines: Deadlines) -> None:
        self._deadlines = deadlines
        self._stopped: dict[Entry, tuple[float, set[object]]] = {}  # time left, and reasons
        self._kept: dict[Entry, float] = {}  # the deadlines of preempted attempts

    def stop(self, entry: Entry, reason: object, now: float) -> None:
        if entry in self._stopped:
            self._stopped[entry][1].add(reason)
        elif entry.alarm is not None:
            self._stopped[entry] = entry.alarm[0] - now, {reason}
            self._deadlines.unset(entry)

    def resume(self, entry: Entry, reason: object, now: float) -> None:
        if entry in self._stopped:
            time_left, reasons = self._stopped[entry]
            reasons.discard(reason)
            if not reasons:
                del self._stopped[entry]
                self._deadlines.set(entry, now + time_left)

    def keep(self, entry: Entry, now: float) -> None:
        """Note when its time will be up, for `restore`."""
        if entry in self._stopped:
            self._kept[entry] = now + self._stopped.pop(entry)[0]
        elif entry.alarm is not None:
            self._kept[entry] = entry.alarm[0]

    def restore(self, entry: Entry) -> None:
        if entry in self._kept:
            self._deadlines.set(entry, self._kept.pop(entry))

    def forget(self, entry: Entry) -> None:
        self._kept.pop(entry, None)
        self._stopped.pop(entry, None)
