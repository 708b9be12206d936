"""Saves the outcomes of attempts. Their jobs keep their leases meanwhile, and hold no worker.

One that the store refuses is kept and tried again. A full store takes no write, yet only a stored
result lets a job leave it. The reserve (see `Space`) is spent to break that circle.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import islice
from typing import Final

from asyncpool._base.log import log
from asyncpool.distributed._store.nats.api import StoreFull
from asyncpool.distributed._store.nats.space import Space
from asyncpool.distributed.errors import BrokerError
from asyncpool.distributed.waiting import wait_at_most

MOST_BYTES_KEPT: Final = 64 * 1024 * 1024  # then no more jobs are claimed
OVERHEAD: Final = 4096  # bytes that each outcome counts for, beyond its data
MOST_TRIED_AT_ONCE: Final = 128
SHORTEST_PAUSE: Final = 0.005
LONGEST_PAUSE: Final = 1.0
# By then those who submit have been refused too, and leave the freed space to results.
SPEND_RESERVE_AT_PAUSE: Final = 0.1


@dataclass(eq=False, slots=True)
class Outcome:
    handle: str
    size: int  # with its job's
    frees_space: bool
    save: Callable[[], Awaitable[None]]  # safe to repeat
    hand_back: Callable[[float], Awaitable[None]]


class Outcomes:
    def __init__(self, space: Space, at_once: int) -> None:
        self._space = space
        self._at_once = at_once
        self._first_tries: set[asyncio.Task[None]] = set()
        # Those that were refused, in the order of their next tries:
        self._freeing: deque[Outcome] = deque()
        self._others: deque[Outcome] = deque()
        self._bytes_kept = 0
        self._refusal = ""
        self._refused = asyncio.Event()
        self._caught_up = asyncio.Event()

    def __bool__(self) -> bool:
        return bool(self._first_tries or self._bytes_kept)

    def add(self, outcome: Outcome) -> None:
        task = asyncio.create_task(self._try_first(outcome))
        self._first_tries.add(task)
        task.add_done_callback(self._on_tried)

    async def catch_up(self, seconds: float) -> bool:
        """Wait until few enough are unsaved to claim more jobs. False if the time ran out."""
        self._caught_up.clear()
        return not self._is_behind() or await wait_at_most(self._caught_up, seconds)

    async def run(self) -> None:
        while await self._refused.wait():
            log.warning("holding results until NATS takes them", error=self._refusal)
            # A store stays close to full for a while, so one spell covers short gaps.
            while await wait_at_most(self._refused, LONGEST_PAUSE):
                await self._try_again()
                self._refused.clear()
            log.info("stored the results that were held")

    async def finish_first_tries(self) -> None:
        await asyncio.gather(*self._first_tries, return_exceptions=True)

    async def close(self) -> None:
        for task in self._first_tries:
            task.cancel()
        await self.finish_first_tries()

    def _is_behind(self) -> bool:
        return len(self._first_tries) > self._at_once or self._bytes_kept > MOST_BYTES_KEPT

    def _note_progress(self) -> None:
        if not self._is_behind():
            self._caught_up.set()

    def _on_tried(self, task: asyncio.Task[None]) -> None:
        self._first_tries.remove(task)
        self._note_progress()

    async def _try_first(self, outcome: Outcome) -> None:
        if (refusal := await self._save(outcome)) is not None:
            (self._freeing if outcome.frees_space else self._others).append(outcome)
            self._bytes_kept += outcome.size + OVERHEAD
            self._refusal = str(refusal)
            self._refused.set()

    async def _try_again(self) -> None:
        """Until none is left. One at a time while the store refuses, and more as it relents."""
        pause, width = SHORTEST_PAUSE, 1
        while line := self._freeing or self._others:
            refusals = await asyncio.gather(*map(self._save, list(islice(line, width))))
            for refusal in refusals:
                if refusal is None:
                    self._bytes_kept -= line.popleft().size + OVERHEAD
                else:
                    line.rotate(-1)  # a smaller one may fit
            if None in refusals:
                pause, width = SHORTEST_PAUSE, min(2 * refusals.count(None), MOST_TRIED_AT_ONCE)
                self._note_progress()
                continue
            pause, width = min(2 * pause, LONGEST_PAUSE), 1
            is_stuck = pause > SPEND_RESERVE_AT_PAUSE and isinstance(refusal, StoreFull)
            if is_stuck and await self._space.spend_reserve():
                pause = SHORTEST_PAUSE
            await asyncio.sleep(pause)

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
