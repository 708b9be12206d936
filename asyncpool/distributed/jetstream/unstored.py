"""Outcomes that the store has refused. They wait here, with their leases, and hold no worker.

A full store takes no write, yet only a stored result lets a job leave it. To break that circle, a
job that is at least as large as its result is removed first. Until that result is stored it exists
only here, so this is done for as few jobs as it takes.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Final

from asyncpool.distributed.errors import BrokerError
from asyncpool.distributed.jetstream.api import StoreFull
from asyncpool.distributed.jetstream.rollcall import RollCall
from asyncpool.distributed.waiting import wait_at_most
from asyncpool.log import logger

MOST_BYTES: Final = 64 * 1024 * 1024  # then workers wait
OVERHEAD: Final = 4096  # bytes that each outcome counts for, beyond its data
MOST_REMOVED_FIRST: Final = 256
SHORTEST_PAUSE: Final = 0.005
LONGEST_PAUSE: Final = 1.0


@dataclass(eq=False)
class Outcome:
    job_id: str
    size: int
    save: Callable[[], Awaitable[None]]  # safe to repeat
    remove_job: Callable[[], Awaitable[None]] | None = None  # if that would make room for it


class Unstored:
    def __init__(self, roll_call: RollCall, subject: str) -> None:
        self._roll_call = roll_call
        self._subject = subject
        self._removed: deque[Outcome] = deque()  # whose jobs have left the store
        self._removable: deque[Outcome] = deque()
        self._others: deque[Outcome] = deque()
        self._bytes = 0
        self._refusal = ""
        self._added = asyncio.Event()
        self._has_room = asyncio.Event()

    def __bool__(self) -> bool:
        return self._bytes > 0

    @property
    def only_here(self) -> list[str]:
        """The ids of the jobs that the store no longer knows."""
        return [outcome.job_id for outcome in self._removed]

    async def keep(self, outcome: Outcome, refusal: BrokerError) -> None:
        self._refusal = str(refusal)
        (self._others if outcome.remove_job is None else self._removable).append(outcome)
        self._bytes += outcome.size + OVERHEAD
        self._added.set()
        while self._bytes > MOST_BYTES:
            self._has_room.clear()
            await self._has_room.wait()

    async def run(self) -> None:
        while await self._added.wait():
            logger().warning("holding results until NATS takes them", error=self._refusal)
            async with self._roll_call.answering(self._subject, self._holds):
                # A store stays close to full for a while, so one spell covers short gaps.
                while await wait_at_most(self._added, LONGEST_PAUSE):
                    await self._save_all()
                    self._added.clear()
            logger().info("stored the results that were held")

    def _holds(self, _subject: str, job_id: str) -> bool:
        return job_id in self.only_here

    async def _save_all(self) -> None:
        pause = SHORTEST_PAUSE
        while line := self._removed or self._removable or self._others:
            try:
                await line[0].save()
            except BrokerError as refusal:
                if isinstance(refusal, StoreFull) and await self._remove_a_job():
                    pause = SHORTEST_PAUSE
                else:
                    line.rotate(-1)  # a smaller one may fit
                    pause = min(2 * pause, LONGEST_PAUSE)
                await asyncio.sleep(pause)
            else:
                self._bytes -= line.popleft().size + OVERHEAD
                self._has_room.set()
                pause = SHORTEST_PAUSE

    async def _remove_a_job(self) -> bool:
        if not self._removable or len(self._removed) >= MOST_REMOVED_FIRST:
            return False
        self._removed.append(outcome := self._removable.popleft())
        assert outcome.remove_job is not None
        await outcome.remove_job()
        return True
