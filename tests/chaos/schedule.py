"""Deals the faults. The seed fixes their order, targets and lengths; recoveries vary in time.

A fault is `async fault(random, announce)`. It calls `announce(details)` as it strikes, with
`victim=pid` if it ends a child or `frozen=pid` if it freezes one, and returns once it has undone
the damage.
"""

import asyncio
import time
from collections import Counter
from contextlib import nullcontext
from random import Random

from tests.chaos.process_faults import ProcessFaults

WARM_UP = 1  # seconds, to fill the workers


class Schedule:
    """The store, the workers and the producers each have one fault at a time. These overlap."""

    def __init__(self, store, fleet, ledger, seed):
        self.counts = Counter()
        self._ledger = ledger
        self._seed = seed
        # A child may exit if the store is unreachable as it starts, so a start holds this too.
        turn = asyncio.Lock()
        self._long_outage = store.long_outage
        workers = ProcessFaults("worker", fleet.workers, store, turn)
        producers = ProcessFaults("producer", fleet.producers, store, turn)
        self._tracks = [(workers.faults, (2, 7) if store.faults else (1, 4), nullcontext())]
        if store.faults:
            self._tracks.append((store.faults, (1, 4), turn))
        if store.clients_take_locks:
            self._tracks.append((producers.faults, (2, 7), nullcontext()))

    async def run(self, seconds):
        """Returns with everything healed."""
        self._began = time.monotonic()
        await asyncio.sleep(WARM_UP)
        # First and alone, so that even a short run has one in which every worker is healthy.
        await self._strike("long outage", self._long_outage, Random(self._seed))
        self._ends = time.monotonic() + seconds
        async with asyncio.TaskGroup() as tracks:
            for track in self._tracks:
                tracks.create_task(self._deal(*track))

    async def _deal(self, faults, pause, turn):
        random = Random(f"{self._seed} {list(faults)}")
        while True:
            # A shuffled deck, so that a short run meets as many kinds as it can.
            for kind in random.sample(list(faults), len(faults)):
                await asyncio.sleep(min(random.uniform(*pause), self._ends - time.monotonic()))
                async with turn:
                    if time.monotonic() >= self._ends:
                        return
                    await self._strike(kind, faults[kind], Random(random.random()))

    async def _strike(self, kind, fault, random):
        record = {}

        def announce(details, victim=None, frozen=None):
            record.update(fault=kind, began=time.time(), victim=victim, frozen=frozen)
            self.counts[kind] += 1
            elapsed = time.monotonic() - self._began
            print(f"{time.strftime('%X')} {elapsed:6.1f} s  {kind}: {details}")

        await fault(random, announce)
        if record:
            self._ledger.append("faults", ended=time.time(), **record)
