"""A process that keeps the ruled lanes full, cancels some jobs, and races its twin for ids."""

import asyncio
import os
import sys
import time
from collections import deque
from contextlib import suppress
from functools import partial
from itertools import count, cycle, takewhile
from random import Random

from asyncpool import JobState
from asyncpool.distributed import BrokerError
from tests.chaos import load
from tests.chaos.app import ledger
from tests.chaos.producer import producing
from tests.chaos.rules import plan
from tests.chaos.rules.app import follow, insisting, new_job, ruled, under_its_id, workflow

CHECKED, IN_FORCE = plan.rules_of_this_child()


class Submitter:
    def __init__(self, cluster, tasks, stopping, name, seed):
        self._cluster, self._tasks, self._stopping = cluster, tasks, stopping
        self._random = Random(f"{seed} {name}")
        self._labels = (f"{name}.{os.getpid()}-{number}" for number in count())
        self._recent = deque(maxlen=30)  # ids, of jobs in any state by now

    async def fill(self, lane):
        random = self._random
        for key in cycle(plan.keys_for(CHECKED)):
            if self._stopping.is_set():
                return
            job = self._new_job(lane, key=key)
            job["failures"] = self._draw_failures()
            if lane == "await":  # with no priority, as a child goes ahead on its parent's place
                job["child"] = self._new_job(lane, key=key) | {"failures": self._draw_failures()}
            elif "priority" in CHECKED:
                job["priority"] = random.randint(0, plan.TOP_PRIORITY)
            if "after" in CHECKED and len(self._recent) > 3 and random.random() < 0.1:
                job["after"] = random.sample(self._recent, random.randint(1, 3))
            cancel = random.choices([None, self._cancel_soon, self._cancel_running], [92, 6, 2])[0]
            if cancel == self._cancel_running:
                job["seconds"] = plan.LINGER
            if (handle := await self._submit(job)) is not None:
                self._recent.append(handle.id)
                if cancel is not None:
                    self._tasks.create_task(cancel(handle))

    async def race_for_ids(self):
        """Both producers go by the clock, so they send each id at the same moment."""
        while not self._stopping.is_set():
            await asyncio.sleep(-time.time() % (1 / plan.IDS_A_SECOND))
            tick = round(time.time() * plan.IDS_A_SECOND)
            await self._submit(self._new_job("id", name=f"tick-{tick}"))
            if self._random.random() < 0.3:  # one that has probably ended
                earlier = tick - self._random.randint(1, 50)
                await self._submit(self._new_job("id", name=f"tick-{earlier}"))

    async def keep_order(self):
        """A submit that got no answer may be stored later, so the key is not used again."""
        key = next(self._labels)
        for number in self._until_stopped():
            job = self._new_job("key_order", key) | {"failures": self._draw_failures()}
            options = {"priority": self._random.randint(0, plan.TOP_PRIORITY), "key": key}
            if not await self._submit_flow("key_order", job, key, number, **options):
                key = next(self._labels)
            await asyncio.sleep(self._random.uniform(0, 0.15))

    async def share_values(self):
        for number in self._until_stopped():
            value = self._random.choice(plan.KEYS)
            options = {"unique": value} if "unique" in IN_FORCE else {}
            await self._submit_flow("unique", self._new_job("unique"), value, number, **options)
            await asyncio.sleep(self._random.uniform(0, 0.15))

    async def debounce(self):
        """Some changes come within the wait, and some while the job runs."""
        for number in self._until_stopped():
            if number % 6 == 0:
                value = next(self._labels)
            options = {"unique": value, "debounce": plan.DEBOUNCE} if "debounce" in IN_FORCE else {}
            job = self._new_job("unique")
            if not await self._submit_flow("debounce", job, value, number, **options):
                value = next(self._labels)
            await asyncio.sleep(self._random.uniform(0, 2.5 * plan.DEBOUNCE))

    async def submit_batches(self):
        """Each is submitted twice, and again after any error."""
        for _ in self._until_stopped():
            name = next(self._labels)
            jobs = [self._new_job("unique") | {"rule": "batch", "group": name}] * plan.BATCH_SIZE
            submit = partial(self._cluster.submit_many, under_its_id, jobs, id=name, then=follow)
            await asyncio.gather(insisting(submit), insisting(submit))
            ledger.append("flow", rule="batch", group=name)
            await asyncio.sleep(self._random.uniform(0.5, 2))

    async def keep_a_schedule(self, name):
        """It replaces that again and again."""
        job = self._new_job("unique") | {"rule": "schedule"}
        making = partial(self._cluster.schedule, name, under_its_id, job, every=plan.TICK_EVERY)
        for _ in self._until_stopped():
            await insisting(making)
            await asyncio.sleep(self._random.uniform(0, 1))
        await insisting(partial(self._cluster.unschedule, name))

    async def start_workflows(self):
        for _ in self._until_stopped():
            with suppress(BrokerError):
                handle = await self._cluster.submit(workflow, label := next(self._labels))
                ledger.append("steps", event="submitted", id=handle.id, label=label)
            await asyncio.sleep(self._random.uniform(0, 0.5))

    def _until_stopped(self):
        return takewhile(lambda _: not self._stopping.is_set(), count())

    async def _submit_flow(self, rule, job, group, number, **options):
        job |= {"rule": rule, "group": group, "number": number}
        try:
            handle = await self._cluster.submit(ruled, job, lane=job["lane"], **options)
        except BrokerError:
            return False
        ledger.append("flow", accepted=time.time(), is_new=handle.is_new, **job)
        return True

    def _new_job(self, lane, key=None, name=None):
        return new_job(next(self._labels), lane, key, name)

    def _draw_failures(self):
        return self._random.choices([0, 1, load.ATTEMPTS], [94, 4, 2])[0]

    async def _submit(self, job):
        wanted = {"id": job["name"], "priority": job["priority"], "after": job["after"]}
        options = {rule: value for rule, value in wanted.items() if rule in IN_FORCE}
        try:
            handle = await self._cluster.submit(
                ruled, job, lane=job["lane"], key=job["key"], **options
            )
        except BrokerError:  # not accepted, though it may still run
            await asyncio.sleep(0.1)
            return None
        ledger.append("ruled", id=handle.id, accepted=time.time(), **job)
        return handle

    async def _cancel_soon(self, handle):
        await asyncio.sleep(self._random.uniform(0, 1.5))
        await self._cancel(handle)

    async def _cancel_running(self, handle):
        with suppress(BrokerError):
            while not self._stopping.is_set() and (await handle.status()).state is JobState.QUEUED:
                await asyncio.sleep(0.2)
        await self._cancel(handle)

    async def _cancel(self, handle):
        # If no second record follows, the job may or may not be cancelled.
        asked = time.time()
        ledger.append("cancels", id=handle.id, asked=asked, answer=None)
        with suppress(BrokerError):
            answer = "cancel" not in IN_FORCE or await handle.cancel()
            ledger.append("cancels", id=handle.id, asked=asked, answer=answer, answered=time.time())


async def produce(url, name, seed):
    async with producing(url, name) as (cluster, tasks, stopping):
        submitter = Submitter(cluster, tasks, stopping, name, seed)
        lanes = [
            lane for lane in plan.lanes_for(CHECKED) if lane not in ("id", "steps", *plan.FLOW)
        ]
        loads = [submitter.race_for_ids(), *map(submitter.fill, lanes)]
        if "key_order" in CHECKED:
            loads += submitter.keep_order(), submitter.share_values(), submitter.debounce()
            loads += submitter.submit_batches(), submitter.keep_a_schedule(f"schedule-{name}")
        if "steps" in CHECKED:
            loads.append(submitter.start_workflows())
        await asyncio.gather(*loads)


if __name__ == "__main__":
    with suppress(asyncio.CancelledError):
        asyncio.run(produce(*sys.argv[1:]))
