"""The time that running jobs get when a block is left by cancellation."""

from typing import Final

from asyncpool._core.clock import Clock

_STAMPS: Final = "_asyncpool_grace_began"


class Grace:
    def __init__(self, clock: Clock, seconds: float | None) -> None:
        self._clock = clock
        self._seconds = seconds

    def left_after(self, error: BaseException) -> float | None:
        """One cancellation that leaves a map and then its pool gets the grace once, not twice."""
        if not self._seconds:
            return self._seconds
        now = self._clock.now()
        began: float = vars(error).setdefault(_STAMPS, {}).setdefault(id(self), now)
        return max(0.0, began + self._seconds - now)
