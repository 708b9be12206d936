"""Saves the outcomes of attempts. Their jobs keep their leases meanwhile, and hold no worker.

One that the store refuses is kept and tried again. A full store takes no write, yet only a stored
result lets a job leave it. To break that circle, a job that is at least as large as its result is
removed first. Until that result is stored it exists only here, so this is done for as few jobs as
it takes.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Final

from asyncpool._base.log import log
from asyncpool.distributed._store.nats.api import ACCOUNT_FULL, StoreFull
from asyncpool.distributed._store.nats.rollcall import RollCall
from asyncpool.distributed._store.nats.space import Space
from asyncpool.distributed.errors import BrokerError
from asyncpool.distributed.waiting import wait_at_most

MOST_BYTES_KEPT: Final = 64 * 1024 * 1024  # then workers wait
OVERHEAD: Final = 4096  # bytes that each outcome counts for, beyond its data
MOST_REMOVED_BLINDLY: Final = 256  # a server does not say how far over its own limit it is
MOST_TRIED_AT_ONCE: Final = 128
LAST_CHANCE: Final = 5.0  # seconds past the grace, for results that exist only here
SHORTEST_PAUSE: Final = 0.005
LONGEST_PAUSE: Final = 1.0


@dataclass(eq=False, slots=True)
class Outcome:
    handle: str
    size: int
    job_size: int
    save: Callable[[], Awaitable[None]]  # safe to repeat
    remove_job: Callable[[], Awaitable[None]] | None  # if that would make room for it
    hand_back: Callable[[float], Awaitable[None]]

    @property
    def footprint(self) -> int:
        return self.size + self.job_size + OVERHEAD


class Outcomes:
    def __init__(self, roll_call: RollCall, subject: str, space: Space, at_once: int) -> None:
        self._roll_call = roll_call
        self._subject = subject
        self._space = space
        self._turns = asyncio.Semaphore(at_once)
        self._first_tries: set[asyncio.Task[None]] = set()
        # Those that were refused, in the order of their next tries:
        self._removed: deque[Outcome] = deque()  # whose jobs have left the store
        self._removable: deque[Outcome] = deque()
        self._others: deque[Outcome] = deque()
        self._bytes_kept = 0
        self._refusal = ""
        self._refused = asyncio.Event()
        self._has_room = asyncio.Event()

    def __bool__(self) -> bool:
        return bool(self._first_tries or self._bytes_kept)

    async def add(self, outcome: Outcome) -> None:
        """Waits only if the store has fallen behind. If that is cancelled, nothing is added."""
        await self._turns.acquire()
        task = asyncio.create_task(self._try_first(outcome))
        self._first_tries.add(task)
        task.add_done_callback(self._first_tries.discard)

    async def run(self) -> None:
        while await self._refused.wait():
            log.warning("holding results until NATS takes them", error=self._refusal)
            async with self._roll_call.answering(self._subject, self._is_only_here):
                # A store stays close to full for a while, so one spell covers short gaps.
                while await wait_at_most(self._refused, LONGEST_PAUSE):
                    await self._try_again(self._removed, self._removable, self._others)
                    self._refused.clear()
            log.info("stored the results that were held")

    async def close(self) -> None:
        for task in self._first_tries:
            task.cancel()
        await asyncio.gather(*self._first_tries, return_exceptions=True)
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_CHANCE):
                await self._try_again(self._removed)
        if ids := [outcome.handle for outcome in self._removed]:
            log.error("these jobs ran, but NATS had no space for their results", ids=ids)

    def _is_only_here(self, _subject: str, handle: str) -> bool:
        return any(outcome.handle == handle for outcome in self._removed)

    async def _try_first(self, outcome: Outcome) -> None:
        try:
            if (refusal := await self._save(outcome)) is None:
                return
            (self._others if outcome.remove_job is None else self._removable).append(outcome)
            self._bytes_kept += outcome.footprint
            self._refusal = str(refusal)
            self._refused.set()
            while self._bytes_kept > MOST_BYTES_KEPT:
                self._has_room.clear()
                await self._has_room.wait()
        finally:
            self._turns.release()

    async def _try_again(self, *lines: deque[Outcome]) -> None:
        """Until these are empty. One at a time while the store refuses, and more as it relents."""
        pause, width = SHORTEST_PAUSE, 1
        while line := next(filter(None, lines), None):
            refusals = await asyncio.gather(*map(self._save, list(islice(line, width))))
            for refusal in refusals:
                if refusal is None:
                    self._bytes_kept -= line.popleft().footprint
                    self._has_room.set()
                else:
                    line.rotate(-1)  # a smaller one may fit
            if None in refusals:
                pause, width = SHORTEST_PAUSE, min(2 * refusals.count(None), MOST_TRIED_AT_ONCE)
                continue
            made_room = isinstance(refusal, StoreFull) and await self._make_room(refusal)
            pause, width = SHORTEST_PAUSE if made_room else min(2 * pause, LONGEST_PAUSE), 1
            await asyncio.sleep(pause)

    async def _make_room(self, refusal: StoreFull) -> bool:
        """Remove at least one job, unless that would put its result at risk in vain."""
        if not self._removable:
            return False
        excess = 0.0
        if refusal.code == ACCOUNT_FULL:
            try:
                excess = await self._space.excess()
            except BrokerError:
                return False
            results = sum(outcome.size for outcome in (*self._removed, *self._removable))
            if sum(outcome.job_size for outcome in self._removable) - results < excess:
                return False
        elif len(self._removed) >= MOST_REMOVED_BLINDLY:
            return False
        freed = 0
        while self._removable and freed <= max(excess, 0):
            self._removed.append(outcome := self._removable.popleft())
            assert outcome.remove_job is not None
            await outcome.remove_job()
            freed += outcome.job_size
        await asyncio.sleep(self._space.lag / 2)  # or the same excess would be removed again
        return True

    async def _save(self, outcome: Outcome) -> BrokerError | None:
        """Returns the refusal, if the outcome must be kept."""
        try:
            await outcome.save()
        except BrokerError as refusal:
            return refusal
        except Exception as error:
            log.error("cannot record a job's outcome", id=outcome.handle, exc_info=error)
            await outcome.hand_back(5)
        return None
