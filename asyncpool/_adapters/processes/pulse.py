"""Tells whether a process's loop is blocked, while it has async calls."""

from collections.abc import Callable
from time import monotonic
from typing import Final

from asyncpool._adapters.processes import wire
from asyncpool._base.alarm import Alarm

INTERVAL: Final = 0.2  # seconds


class Pulse:
    def __init__(self, send: Callable[[wire.Message], None]) -> None:
        self.is_missing = False
        self._asked_at: float | None = None  # until it answers
        self._alarm = Alarm()
        self._send = send

    def start(self) -> None:
        self._alarm.set(INTERVAL, self._check)

    def stop(self) -> None:
        self._alarm.unset()

    def answered(self) -> None:
        self.is_missing, self._asked_at = False, None

    def silent_for(self) -> float:
        return 0 if self._asked_at is None else monotonic() - self._asked_at

    def _check(self) -> None:
        if self._asked_at is None:
            self._asked_at = monotonic()
            self._send((wire.PING,))
        else:
            self.is_missing = True
        self.start()
