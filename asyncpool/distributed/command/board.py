"""What the processes of one worker command last said. Any thread may read it."""

import threading
from collections.abc import Iterable
from time import monotonic
from typing import Final, NamedTuple

from asyncpool.distributed.command.vitals import BEAT_EVERY, PING_EVERY, Family, Vitals

LONGEST_SILENCE: Final = 5.0  # of a loop or of the store, unless the lease is shorter
TIME_TO_SUCCEED: Final = 60.0  # for a process to start, after one that retired


class _Post(NamedTuple):
    slot: int
    vitals: Vitals
    at: float


class Board:
    def __init__(self, slots: int, lease: float) -> None:
        self._patience = min(lease, LONGEST_SILENCE)
        self._excused_until = [0.0] * slots
        self._posts: dict[object, _Post] = {}  # by process
        self._departed: list[Family] = []  # their counters, so that no total ever falls
        self._changed = threading.Condition()

    def post(self, process: object, slot: int, vitals: Vitals) -> None:
        with self._changed:
            if process not in self._posts:
                self._excused_until[slot] = 0
            self._posts[process] = _Post(slot, vitals, monotonic())
            self._changed.notify_all()

    def expect_successor(self, slot: int, is_expected: bool) -> None:
        with self._changed:
            self._excused_until[slot] = monotonic() + TIME_TO_SUCCEED if is_expected else 0

    def remove(self, process: object) -> None:
        with self._changed:
            if (last := self._posts.pop(process, None)) is not None:
                totals = [family for family in last.vitals.metrics if family.kind != "gauge"]
                self._departed = _add_up([*self._departed, *totals])

    def troubles(self) -> list[str]:
        with self._changed:
            now, posts, troubles = monotonic(), self._posts.values(), []
            for slot, excused_until in enumerate(self._excused_until):
                if now > excused_until and all(post.slot != slot for post in posts):
                    troubles.append("a worker process is not ready")
            for post in posts:
                if (silence := now - post.at) > self._patience:
                    troubles.append(f"an event loop has been blocked for {silence:.0f} s")
                elif (silence := post.vitals.store_silent_for) > self._patience + PING_EVERY:
                    troubles.append(f"the store has not answered for {silence:.0f} s")
            return troubles

    def metrics(self) -> list[Family]:
        """It waits a moment for each process's next word, which counts all that came before."""
        asked_at = monotonic()
        with self._changed:
            posts = self._posts.values()
            self._changed.wait_for(lambda: all(x.at > asked_at for x in posts), 2 * BEAT_EVERY)
            return _add_up([*(f for post in posts for f in post.vitals.metrics), *self._departed])


def _add_up(families: Iterable[Family]) -> list[Family]:
    totals: dict[str, Family] = {}
    for family in families:
        samples = totals.setdefault(family.name, family._replace(samples={})).samples
        for sample, value in family.samples.items():
            samples[sample] = samples.get(sample, 0) + value
    return list(totals.values())
