"""Deals the faults. The seed fixes their order, targets and lengths; recoveries vary in time.

A fault is `async fault(random, announce)`. It calls `announce(details)` as it strikes, and
returns once it has undone the damage.
"""

import asyncio
import signal
import time
from collections import Counter
from contextlib import nullcontext
from functools import partial
from random import Random

from tests.chaos import load


class Schedule:
    """One fault of the store at a time, overlapping with one of a worker at a time."""

    def __init__(self, store, workers, seed):
        self.counts = Counter()
        self._store = store
        self._workers = workers
        self._seed = seed
        # A worker may exit if the store is unreachable as it starts, so a start holds this too.
        self._store_turn = asyncio.Lock()

    async def run(self, seconds):
        """Returns with everything healed."""
        self._began = time.monotonic()
        self._ends = self._began + seconds
        worker_faults = {
            "kill worker": self._kill_worker,
            "stop worker": self._stop_worker,
            "freeze worker briefly": partial(self._freeze_worker, 0.1, 0.6),
            "freeze worker past its lease": partial(self._freeze_worker, 1.2, 2.5),
        }
        async with asyncio.TaskGroup() as tracks:
            tracks.create_task(self._deal(worker_faults, (2, 7), nullcontext()))
            tracks.create_task(self._deal(self._store.faults, (1, 4), self._store_turn))

    async def _deal(self, faults, pause, turn):
        random = Random(f"{self._seed} {list(faults)}")
        while True:
            # A shuffled deck, so that a short run meets as many kinds as it can.
            for kind in random.sample(list(faults), len(faults)):
                await asyncio.sleep(min(random.uniform(*pause), self._ends - time.monotonic()))
                async with turn:
                    if time.monotonic() >= self._ends:
                        return
                    await faults[kind](Random(random.random()), partial(self._announce, kind))

    def _announce(self, kind, details):
        self.counts[kind] += 1
        elapsed = time.monotonic() - self._began
        print(f"{time.strftime('%X')} {elapsed:6.1f} s  {kind}: {details}")

    async def _kill_worker(self, random, announce):
        worker = random.choice(self._workers)
        announce(worker.name)
        worker.kill()
        await self._restart(worker)

    async def _stop_worker(self, random, announce):
        worker = random.choice(self._workers)
        announce(worker.name)
        worker.terminate()
        await worker.finish(60)
        await self._restart(worker)

    async def _freeze_worker(self, fewest_leases, most_leases, random, announce):
        worker = random.choice(self._workers)
        seconds = load.LEASE * random.uniform(fewest_leases, most_leases)
        announce(f"{worker.name} for {seconds:.1f} s")
        worker.send(signal.SIGSTOP)
        await asyncio.sleep(seconds)
        worker.send(signal.SIGCONT)

    async def _restart(self, worker):
        async with self._store_turn:
            await worker.start_until_ready()
