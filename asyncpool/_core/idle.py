"""The queue of idle workers. Workers are hired on demand, and a surplus is dismissed."""

import asyncio
from typing import Final

from asyncpool._core.attempts import Attempts
from asyncpool._core.inbox import Inbox
from asyncpool._core.worker import dismiss, hire
from asyncpool._scheduling.entry import Entry

SPARE_WORKERS: Final = 1024  # idle ones that are kept, beyond as many as are busy
DISMISS_AT_ONCE: Final = 1024


class IdleWorkers:
    def __init__(self, attempts: Attempts) -> None:
        self._queue: asyncio.Queue[Inbox] = asyncio.Queue()
        self._attempts = attempts
        self._hired = 0

    def give(self, jobs: list[Entry]) -> None:
        """Send each job to a worker."""
        missing = len(jobs) - self._queue.qsize()
        while missing > 0:
            hire(self._queue, self._attempts)
            self._hired += 1
            missing -= 1
        next_idle = self._queue.get_nowait
        for job in jobs:
            inbox = next_idle()
            inbox(job)

    def trim(self, busy: int) -> bool:
        """Dismiss some of the surplus. Returns whether there is more."""
        if self._hired <= SPARE_WORKERS:
            return False
        surplus = self._queue.qsize() - busy - SPARE_WORKERS
        if surplus > 0:
            self._dismiss(min(surplus, DISMISS_AT_ONCE))
        return surplus > DISMISS_AT_ONCE

    def dismiss_all(self) -> None:
        self._dismiss(self._queue.qsize())

    def _dismiss(self, count: int) -> None:
        self._hired -= count
        dismiss(self._queue, count)
