"""Spaces garbage collections in proportion to the running jobs, for as long as memory allows."""

from __future__ import annotations

import gc
import mmap
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Final, Literal, TypeAlias

HEADROOM: Final = 1.3  # times what the program has been seen to need
REAL_GROWTH: Final = 1.1  # times the most that garbage has taken it to
BYTES_PER_JOB: Final = 3_000  # the lightest running job takes 2,100
STILL_GROWING: Final = 1.02

# Python collects when more objects are made than freed, and so not while many jobs are ending.
Advice: TypeAlias = Literal["wait", "collect", "as usual"]


class MemoryBudget:
    """Says how much memory the process may take while its garbage is left lying.

    Freed memory stays resident, so only growth under the usual collector counts as need.
    """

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
        """The resident memory in bytes, or 0 where that cannot be known."""
        if sys.platform == "darwin":
            import resource

            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # the peak, which serves
        if self._statm is None:
            return 0
        return int(os.pread(self._statm, 128, 0).split()[1]) * mmap.PAGESIZE


SMALL: Final = 500  # running jobs that the collector copes with by itself
# More than a running job allocates, so that starting jobs alone sets off no collection.
OBJECTS_PER_JOB: Final = 25
# Python's own, by version. Any others are the program's choice.
DEFAULT_THRESHOLDS: Final = {(700, 10, 10), (2000, 10, 10), (2000, 10, 0)}
WATCH_EVERY: Final = 0.005


class _Collector:
    """Sets the thresholds of Python's collector. There is one for the whole process."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.running = 0
        self.users = 0
        self._usual = gc.get_threshold()
        self._ours: tuple[int, int, int] | None = None  # while these are in force
        self._budget: MemoryBudget | None = None
        self._is_watched = False

    def enter(self) -> None:
        with self.lock:
            self._budget = self._budget or MemoryBudget()
            self.users += 1
            self.adjust()

    def leave(self) -> None:
        with self.lock:
            self.users -= 1
            self.adjust()
            if not self.users and self._budget is not None:
                self._budget.close()
                self._budget = None

    def adjust(self) -> bool:
        """Set the thresholds, under the lock. Returns whether memory needs watching."""
        is_wanted = self.users > 0 and self.running > SMALL
        advice = "as usual"
        if self._budget is not None:
            if is_wanted:
                advice = self._budget.advise(self.running)
            else:
                self._budget.note_usual_collector()
        if (current := gc.get_threshold()) != self._ours:
            self._usual, self._ours = current, None
        if self._usual not in DEFAULT_THRESHOLDS:
            return False
        if advice != "as usual":
            # A threshold of 1 has the loop's thread collect, where finalisers expect to run.
            young = OBJECTS_PER_JOB * self.running if advice == "wait" else 1
            self._ours = (young, *self._usual[1:])
            gc.set_threshold(*self._ours)
        elif self._ours is not None:
            self._ours = None
            gc.set_threshold(*self._usual)
        if is_wanted and not self._is_watched:
            self._is_watched = True
            threading.Thread(target=self._watch, name="asyncpool paced_gc", daemon=True).start()
        return is_wanted

    def reset_in_child(self) -> None:
        """Start afresh in a forked process, which has neither the jobs nor the thread."""
        self.lock, self.running, self._is_watched = threading.RLock(), 0, False
        if self._budget is not None:
            self._budget.close()
            self._budget = MemoryBudget()
        self.adjust()

    def _watch(self) -> None:
        """Watch memory from a thread, as one step of a busy loop can make gigabytes of garbage."""
        while True:
            time.sleep(WATCH_EVERY)
            with self.lock:
                if not self.adjust():
                    self._is_watched = False
                    return


_collector = _Collector()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_collector.reset_in_child)


class GcPacer:
    """Keeps one pool's share of the count of running jobs, roughly."""

    def __init__(self) -> None:
        self._reported = self._low = 0
        self._high = 256

    def report(self, running: int) -> None:
        if self._low <= running <= self._high:
            return
        self._low, self._high = (running + 1) // 2, running * 9 // 8 + 256
        with _collector.lock:
            _collector.running += running - self._reported
            self._reported = running
            if _collector.users:
                _collector.adjust()


@contextmanager
def paced_gc() -> Iterator[None]:
    """Collect garbage less often while many jobs run, and restore the settings afterwards.

    With 200,000 running jobs the default settings spend half the time rescanning them. They come
    back whenever garbage takes up memory. Thresholds that the program has set are left alone.
    """
    _collector.enter()
    try:
        yield
    finally:
        _collector.leave()
