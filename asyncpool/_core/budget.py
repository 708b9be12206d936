"""How much memory the process may take while its garbage is left lying."""

import mmap
import os
import sys
from contextlib import suppress
from typing import Final, Literal, TypeAlias

HEADROOM: Final = 1.3  # times what the program has been seen to need
REAL_GROWTH: Final = 1.1  # times the most that garbage has taken it to
BYTES_PER_JOB: Final = 3_000  # the lightest running job takes 2,100
STILL_GROWING: Final = 1.02

# Python collects when more objects are made than freed, and so not while many jobs are ending.
Advice: TypeAlias = Literal["wait", "collect", "as usual"]


class MemoryBudget:
    """Freed memory stays resident, so only growth under the usual collector counts as need."""

    def __init__(self) -> None:
        self._statm: int | None = None
        if sys.platform == "linux":
            # Kept open: each system call costs a thread a wait for the interpreter's lock.
            with suppress(OSError):
                self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        self._at_first = self._resident()
        self._limit = self._paced_peak = self._collected_at = 0.0
        self._advice: Advice = "as usual"

    def advise(self, running: int) -> Advice:
        resident = self._resident()
        if self._advice == "wait":
            self._paced_peak = max(self._paced_peak, resident)
        elif resident > self._paced_peak * REAL_GROWTH:
            self._limit = max(self._limit, resident * HEADROOM)
        self._limit = max(self._limit, self._at_first + running * BYTES_PER_JOB)
        if 0 < resident < self._limit:
            self._advice = "wait"
        elif resident > self._collected_at * STILL_GROWING:
            self._advice, self._collected_at = "collect", resident
        else:
            self._advice = "as usual"
        return self._advice

    def note_usual_collector(self) -> None:
        self._advice = "as usual"

    def close(self) -> None:
        if self._statm is not None:
            os.close(self._statm)

    def _resident(self) -> int:
        """In bytes, or 0 where that cannot be known."""
        if sys.platform == "darwin":
            import resource

            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # the peak, which serves
        if self._statm is None:
            return 0
        return int(os.pread(self._statm, 128, 0).split()[1]) * mmap.PAGESIZE
