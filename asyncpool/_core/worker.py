"""The workers: each registers as idle, receives a job, waits for it, settles it, and repeats.

A worker is a coroutine with no Task. Its `send` is its inbox, as an unbuffered channel would be in
Go: the dispatcher sends it a job, and that job's Task wakes it through the same inbox when done.
"""

from collections.abc import Callable, Generator
from typing import Any, Final, TypeAlias

from asyncpool._core.attempts import Attempts
from asyncpool._scheduling.entry import Entry

Inbox: TypeAlias = Callable[[Any], object]

MAX_IDLE_WORKERS: Final = 1024  # idle ones that are kept, beyond as many as are busy
TRIM_BATCH: Final = 1024


def worker(idle: list[Inbox], attempts: Attempts) -> Generator[None, Any, None]:
    """Run one job after another. Only `idle` refers to an idle worker, so leaving that ends it."""
    while True:
        job, inbox = yield
        attempts.start(job, inbox)
        yield  # until the job's Task is done
        attempts.finish(job)
        idle.append(inbox)
        job = inbox = None


class Workers:
    """Starts workers on demand, and stops a surplus of idle ones."""

    def __init__(self, attempts: Attempts) -> None:
        self._idle: list[Inbox] = []
        self._attempts = attempts

    def give(self, jobs: list[Entry]) -> None:
        """Send each job to a worker."""
        idle = self._idle
        for job in jobs:
            if idle:
                inbox = idle.pop()
            else:
                inbox = worker(idle, self._attempts).send
                inbox(None)
            inbox((job, inbox))

    def trim(self, busy: int) -> bool:
        """Stop some of the surplus, and return whether there is more."""
        surplus = len(self._idle) - busy - MAX_IDLE_WORKERS
        if surplus > 0:
            del self._idle[-min(surplus, TRIM_BATCH) :]
        return surplus > TRIM_BATCH

    def stop_all(self) -> None:
        self._idle.clear()
