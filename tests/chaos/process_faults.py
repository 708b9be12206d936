"""The faults of workers and producers, in the form that `schedule` deals."""

import asyncio
import signal
import time
from functools import partial

from tests.chaos import load
from tests.chaos.waiting import within

HUNT_FOR = 5  # seconds, and then the fault is skipped and not counted
HELD_FOR = 0.15  # seconds, which no transaction of a running process lasts


class ProcessFaults:
    def __init__(self, role, children, store, store_turn):
        self._children = children
        self._is_locked = store.is_locked
        self._store_turn = store_turn
        self.faults = {
            f"kill {role}": partial(self._hit_any, self._kill),
            f"stop {role}": partial(self._hit_any, self._stop),
            f"freeze {role} briefly": partial(self._hit_any, partial(self._freeze, 0.1, 0.6)),
            f"freeze {role} past a lease": partial(self._hit_any, partial(self._freeze, 1.2, 2.5)),
        }
        if store.is_locked is not None:
            hits = {"kill": self._kill, "stop": self._stop, "freeze": partial(self._freeze, 0.1, 2)}
            for verb, hit in hits.items():
                self.faults[f"{verb} {role} in a transaction"] = partial(self._hit_writer, hit)

    async def _hit_any(self, hit, random, announce):
        await hit(random.choice(self._children), random, announce)

    async def _hit_writer(self, hit, random, announce):
        """Freeze a process again and again, until the write lock stays taken."""
        child, give_up_at = random.choice(self._children), time.monotonic() + HUNT_FOR
        while time.monotonic() < give_up_at:
            if not self._is_locked():  # or it may be another frozen process that has it
                await asyncio.sleep(0.002)
                child.send(signal.SIGSTOP)
                if not await within(HELD_FOR, lambda: not self._is_locked(), every=0.001):
                    return await hit(child, random, announce)
                child.send(signal.SIGCONT)
            await asyncio.sleep(0.005)

    async def _kill(self, child, random, announce):
        announce(child.name, victim=child.pid)
        child.kill()
        await self._restart(child)

    async def _stop(self, child, random, announce):
        announce(child.name, victim=child.pid)
        child.terminate()
        child.send(signal.SIGCONT)  # if it was caught in a transaction
        await child.finish(60)
        await self._restart(child)

    async def _freeze(self, fewest_leases, most_leases, child, random, announce):
        seconds = load.LEASE * random.uniform(fewest_leases, most_leases)
        announce(f"{child.name} for {seconds:.1f} s", frozen=child.pid)
        child.send(signal.SIGSTOP)
        await asyncio.sleep(seconds)
        child.send(signal.SIGCONT)

    async def _restart(self, child):
        async with self._store_turn:
            await child.start_until_ready()
