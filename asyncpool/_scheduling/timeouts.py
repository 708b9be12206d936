"""The clock of each attempt's `timeout`."""

from asyncpool._scheduling.deadlines import Deadlines
from asyncpool._scheduling.entry import Entry


class TimeoutClocks:
    """A clock can be stopped, for time that is not the job's own doing."""

    def __init__(self, deadlines: Deadlines) -> None:
        self._deadlines = deadlines
        self._time_left: dict[Entry, float] = {}  # on the stopped ones

    def stop(self, entry: Entry, now: float) -> None:
        if entry.alarm is not None:
            self._time_left[entry] = entry.alarm[0] - now
            self._deadlines.unset(entry)

    def resume(self, entry: Entry, now: float) -> None:
        if entry in self._time_left:
            self._deadlines.set(entry, now + self._time_left.pop(entry))
