"""Cancels the async calls of one process, and deals with those that will not end."""

from collections.abc import Callable, Sized
from typing import Final

from asyncpool._adapters.processes import wire
from asyncpool._adapters.processes.call import Call
from asyncpool._adapters.processes.pulse import INTERVAL, Pulse
from asyncpool._base.alarm import Alarm
from asyncpool._base.log import log
from asyncpool._core.running import LAST_CHANCE, cleanup_of

# Seconds from a second cancellation to the kill, which should come before a pool abandons the job.
UNTIL_STUCK: Final = LAST_CHANCE / 2


class Cancellations:
    """A call is cancelled again when its time to clean up is over, as a job is. After that it is
    stuck: only a kill can end it, and that waits until it would harm no other call.
    """

    def __init__(
        self,
        calls: Sized,
        pulse: Pulse,
        cleanup: float | None,
        send: Callable[[wire.Message], None],
        retire: Callable[[], None],
        kill: Callable[[str], None],
    ) -> None:
        self.alarms: dict[int, Alarm] = {}  # of every call that is cancelled
        self._twice: set[int] = set()
        self._stuck: set[int] = set()
        self._watch = Alarm()
        self._pulse = pulse
        self._calls = calls
        self._cleanup = cleanup
        self._send = send
        self._retire = retire
        self._kill = kill

    def cancel(self, call: Call) -> None:
        self._send((wire.CANCEL, call.id))
        if call.id not in self.alarms:
            alarm = self.alarms[call.id] = Alarm()
            alarm.set(cleanup_of(call.job, self._cleanup), self.cancel, call)
        elif call.id not in self._twice:
            self._twice.add(call.id)
            self.alarms[call.id].set(UNTIL_STUCK, self._give_up, call)

    def call_ended(self, call_id: int) -> None:
        """Any call, whether it was cancelled or not."""
        if call_id in self.alarms:
            self.alarms.pop(call_id).unset()
            self._twice.discard(call_id)
            self._stuck.discard(call_id)
        self._kill_if_all_are_stuck()
        if not self._stuck:
            self._watch.unset()

    def close(self) -> None:
        for alarm in (*self.alarms.values(), self._watch):
            alarm.unset()

    def _give_up(self, call: Call) -> None:
        self._stuck.add(call.id)
        if len(self._stuck) == 1:
            log.error("cancelled call will not end; replacing its process", call=call.target.name)
            self._retire()
            self._watch.set(self._cleanup, self._kill_if_blocked)
        self._kill_if_all_are_stuck()

    def _kill_if_all_are_stuck(self) -> None:
        if self._stuck and len(self._stuck) == len(self._calls):
            self._kill("its calls would not end")

    def _kill_if_blocked(self) -> None:
        """The other calls on a loop that is blocked for good would never end."""
        assert self._cleanup is not None
        if self._pulse.is_missing and self._pulse.silent_for() >= self._cleanup:
            self._kill(f"its event loop was blocked for over {self._cleanup:g} s")
        else:
            self._watch.set(INTERVAL, self._kill_if_blocked)
