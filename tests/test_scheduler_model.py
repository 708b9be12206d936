"""The synchronous scheduler against a brute-force one, over random mixes of every setting.

The brute-force scheduler keeps no counts and no queues: it looks at every job each time.
"""

import random
from math import inf

import pytest

from asyncpool import Lane, Rate
from asyncpool._scheduling import express, pauses, preemption
from asyncpool._scheduling.entry import PREEMPTED, SUCCEEDED, Entry, Terms
from asyncpool._scheduling.scheduler import Scheduler

if not express.__file__.endswith(".py"):
    pytest.skip("a compiled class cannot be subclassed", allow_module_level=True)


class Work(Entry):
    """One job: the scheduler's fields, and the model's beside them."""

    def __init__(self, number, terms, priority, key, now):
        super().__init__(terms, -priority, now)
        self.key = key
        self.number, self.priority, self.lane = number, priority, terms.lane.name
        self.state, self.blocked, self.ready_at = "waiting", False, now + terms.delay
        self.awaits = self.waited_at = None
        self.giving_way = self.pinned = False

    def __repr__(self):
        return f"<{self.number} {self.lane} {self.key} {self.state}>"


class BruteForce:
    def __init__(self, workers, lanes, rate):
        self.workers, self.lanes, self.rate = workers, lanes, rate
        self.jobs, self.history, self.pauses = [], [], {}
        self.now = 0.0

    def having(self, *states, **fields):
        matches = (j for j in self.jobs if all(getattr(j, k) == v for k, v in fields.items()))
        return [job for job in matches if job.state in states]

    def rank(self, job):
        aging = self.lanes[job.lane].aging
        return -job.priority - (
            (self.now - job.submitted_at - job.terms.delay) / aging if aging else 0
        )

    def is_awaited(self, job):
        return any(other.awaits is job for other in self.jobs)

    def order(self, job):
        return (-inf, -job.waited_at) if self.is_awaited(job) else (self.rank(job), job.number)

    def allows(self, job, rate, scope):
        if self.pauses.get(scope, -inf) > self.now:
            return False
        if rate is None or job.state == "suspended":
            return True
        tokens, last = rate.burst, 0.0
        for when, scopes, cost in [*self.history, (self.now, (), 0)]:
            tokens = min(rate.burst, tokens + (when - last) * rate.n / rate.per)
            tokens, last = tokens - (scope in scopes) * (cost if rate.weighted else 1), when
        return tokens >= min(rate.burst, job.terms.cost if rate.weighted else 1)

    def key_allows(self, job):
        if job.key is None or job.state == "suspended":
            return True
        lane = self.lanes[job.lane]
        rivals = self.having("waiting", lane=job.lane, key=job.key)
        holders = self.having("running", "suspended", lane=job.lane, key=job.key)
        parked = all(holder.awaits for holder in holders)
        return (
            job is min((r for r in rivals if r.ready_at <= self.now), key=self.order)
            and (len(holders) < (lane.key_limit or inf) or (parked and self.is_awaited(job)))
            and self.allows(job, lane.key_rate, (job.lane, job.key))
        )

    def candidates(self, name):
        ready = (
            j for j in self.having("waiting", "suspended", lane=name) if j.ready_at <= self.now
        )
        return sorted(filter(self.key_allows, ready), key=self.order)

    def beyond_reserve(self, name):
        return len(self.having("running", lane=name)) - self.lanes[name].reserved

    def shared_free(self):
        taken = (self.lanes[n].reserved + max(0, self.beyond_reserve(n)) for n in self.lanes)
        return self.workers - sum(taken)

    def has_worker(self, job):
        own = self.having("running", lane=job.lane)
        active = [other for other in self.having("running") if not other.awaits]
        reserved = self.beyond_reserve(job.lane) < 0 and len(active) < self.workers
        free = self.shared_free() > 0 or reserved
        if free and len(own) < (self.lanes[job.lane].limit or inf):
            return True
        sharing = [other for other in self.having("running") if self.beyond_reserve(other.lane) > 0]
        return self.is_awaited(job) and all(h.awaits for h in own + ([] if free else sharing))

    def acceptable(self):
        """The jobs that may start next: several only when lanes are level."""
        heads = [
            job
            for name, lane in self.lanes.items()
            for job in self.candidates(name)[:1]
            if self.has_worker(job) and self.allows(job, lane.rate, name)
        ]
        if awaited := [job for job in heads if self.is_awaited(job)]:
            return [min(awaited, key=self.order)]
        return heads

    def fairest(self, heads):
        shares = [self.beyond_reserve(job.lane) / self.lanes[job.lane].weight for job in heads]
        return [job for job, share in zip(heads, shares, strict=True) if share == min(shares)]

    def has_room(self, job):
        lane = self.lanes[job.lane]
        waiting = self.having("waiting", "suspended", lane=job.lane, blocked=False)
        of_key = [other for other in waiting if job.key is not None and other.key == job.key]
        return len(waiting) < lane.queue_size and len(of_key) < (lane.key_queue_size or inf)


def random_settings(rng):
    chance = rng.choice([0, 0.4, 0.4, 0.4])  # with none, the express path is open

    def maybe(*values):
        return rng.choice(values) if rng.random() < chance else None

    def rate():
        return maybe(Rate(1), Rate(2, burst=2), Rate(4, per=2, burst=4, weighted=True))

    lanes = {
        name: Lane(
            reserved=maybe(1) or 0,
            limit=maybe(1, 2, 3),
            weight=rng.choice([1, 2, 4]),
            queue_size=rng.choice([2, 4, 50]),
            overflow="wait",
            aging=maybe(0.5, 2),
            rate=rate(),
            key_limit=maybe(1, 2),
            key_rate=rate(),
            key_queue_size=maybe(1, 2),
        )
        for name in "abc"[: rng.randint(1, 3) if chance else 1]
    }
    return sum(lane.reserved for lane in lanes.values()) + rng.randint(1, 3), lanes, rate()


class Duel:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        workers, lanes, rate = random_settings(self.rng)
        self.model = BruteForce(workers, lanes, rate)
        self.real = Scheduler(workers, lanes, (rate,) if rate else ())
        self.lanes = {lane.name: lane for lane in self.real.capacity.lanes}
        self.waits = self.starts = self.express = 0

    def some(self, *states):
        jobs = self.model.having(*states)
        return [self.rng.choice(jobs)] if jobs else []

    def submit(self):
        rng, model = self.rng, self.model
        terms = Terms(rng.choice(list(self.lanes.values())))
        terms.expires, terms.delay = rng.choice([None, None, 4]), rng.choice([0, 0, 0, 1])
        terms.cost, terms.preemptible = rng.choice([1, 2, 8]), rng.random() < 0.4
        job = Work(len(model.jobs), terms, rng.randint(0, 3), rng.choice([None, 1, 2]), model.now)
        if self.real.capacity.plain_lane and rng.random() < 0.8:
            job = Work(job.number, Terms(terms.lane), 0, None, model.now)
        job.blocked = not model.has_room(job)
        fits = self.real.has_room(job, None, model.now)
        if express.add(self.real, job):
            assert fits
            job.blocked = False  # it counts as room that a worker is free for it
            self.express += 1
        else:
            self.real.add(job, model.now, blocked=job.blocked)
        model.jobs.append(job)

    def end(self, job):
        for waiter in self.model.jobs:
            if waiter.awaits is job or (waiter is job and job.awaits):
                self.unpark(waiter)
        self.real.remove(job, self.model.now)
        job.state, job.phase = "done", SUCCEEDED

    def finish(self):
        for job in self.some("running"):
            self.end(job)

    def cancel(self):
        for job in self.some("waiting"):
            self.end(job)

    def retry(self):
        for job in self.some("running"):
            if job.awaits:
                self.unpark(job)
            wait = self.rng.choice([0, 1])
            self.real.requeue(job, self.model.now, wait)
            job.state, job.ready_at = "waiting", self.model.now + wait
            job.giving_way = job.pinned = False

    def reprioritise(self):
        for job in self.some("waiting", "running", "suspended"):
            job.priority = self.rng.randint(0, 3)
            self.real.reprioritise(job, job.priority, self.model.now)

    def park(self):
        for parent, child in zip(self.some("running"), self.some("waiting"), strict=False):
            if not parent.awaits and not child.blocked:
                self.waits += 1
                parent.awaits, parent.pinned, child.waited_at = child, True, self.waits
                self.real.pin(parent)
                self.real.park(parent, 1, self.model.now)
                self.real.await_job(child, 1, self.model.now)

    def unpark(self, parent):
        self.real.park(parent, -1, self.model.now)
        self.real.await_job(parent.awaits, -1, self.model.now)
        parent.awaits = None

    def checkpoint(self):
        for job in self.some("running"):
            can = not job.awaits and not job.giving_way
            if can and preemption.should_give_way(self.real.capacity, job, self.model.now):
                self.real.suspend(job, self.model.now)
                job.state = "suspended"

    def pause(self):
        name = self.rng.choice([None, *self.lanes])
        key = self.rng.choice([None, 1]) if name else None
        scope, until = (name, key) if key else name, self.model.now + self.rng.choice([0.5, 2])
        self.model.pauses[scope] = max(until, self.model.pauses.get(scope, -inf))
        pauses.pause(self.real.capacity, self.lanes.get(name), key, until, self.model.now)

    def resize(self):
        reserved = sum(lane.reserved for lane in self.lanes.values())
        self.model.workers = self.real.capacity.workers = reserved + self.rng.randint(1, 3)

    def tick(self):
        model = self.model
        model.now += 0.5
        expired = set()
        while due := self.real.deadlines.pop_due(model.now):
            expired.add(self.real.ring(*due, model.now))
        unstarted = (job for job in model.having("waiting") if job.started_at is None)
        expected = {j for j in unstarted if j.ready_at + (j.terms.expires or inf) <= model.now}
        assert expired - {None} == expected
        for job in sorted(expected, key=lambda job: job.number):
            self.end(job)

    def dispatch(self):
        model, real = self.model, self.real
        for job in express.start(real, self.rng.randint(0, 3), model.now):
            assert [job] == model.acceptable()
            assert model.allows(job, None, None)
            job.state, job.started_at = "running", model.now
            self.express += 1
        while True:
            heads = model.acceptable()
            owed = [head for head in heads if self.lanes[head.lane].owed]
            job = real.start_next(model.now)
            if job is None:
                assert not heads or not all(model.allows(h, model.rate, None) for h in heads)
                break
            assert job in (owed or (heads if model.rate else model.fairest(heads)))
            assert model.allows(job, model.rate, None)
            if job.state == "waiting":
                model.history.append(
                    (model.now, (None, job.lane, (job.lane, job.key)), job.terms.cost)
                )
            job.state, job.blocked, job.started_at = "running", False, model.now
            self.starts += 1
        real.admitted.clear()

    def admit(self):
        model, expected = self.model, []
        for name, lane in self.lanes.items():
            self.real.admit_blocked(lane)
            blocked = model.having("waiting", lane=name, blocked=True)
            for job in sorted(blocked, key=lambda job: (model.rank(job), job.number)):
                if model.has_room(job):
                    job.blocked = False
                    expected.append(job)
        assert self.real.admitted == expected
        self.real.admitted.clear()

    def preempt(self):
        model = self.model
        victims = preemption.victims(self.real.capacity, model.now)
        for name, lane in model.lanes.items():
            running = model.having("running", lane=name)
            able = [j for j in running if j.terms.preemptible and not j.pinned and not j.giving_way]
            able = [job for job in able if not model.is_awaited(job)]
            able.sort(key=lambda job: (model.rank(job), job.number), reverse=True)
            waiters = model.candidates(name)[sum(job.giving_way for job in running) :]
            most = []
            for waiter, victim in zip(waiters, able, strict=False):
                if model.rank(waiter) >= model.rank(victim):
                    break
                most.append(victim)
            chosen = [victim for victim in victims if victim.lane == name]
            gated = lane.rate or model.rate or max(model.pauses.values(), default=0) > model.now
            exact = not gated and self.real.capacity.free_for(self.lanes[name]) == 0
            assert chosen == (most if exact else most[: len(chosen)])
        for victim in victims:
            victim.giving_way = True
            self.real.interrupt(victim, PREEMPTED)

    def step(self):
        actions = [self.submit] * 5 + [self.finish, self.tick] * 3
        actions += [self.cancel, self.retry, self.reprioritise, self.park, self.checkpoint]
        self.rng.choice([*actions, self.pause, self.resize])()
        if self.rng.random() < 0.6:
            self.dispatch()
            self.preempt()
        self.admit()
        entries = sorted(self.real.entries(), key=lambda job: job.sequence)
        assert entries == self.model.having("waiting", "running", "suspended")


@pytest.mark.parametrize("batch", range(8))
def test_the_scheduler_matches_brute_force(batch):
    starts = express_moves = 0
    for seed in range(batch * 25, batch * 25 + 25):
        duel = Duel(seed)
        for _ in range(150):
            duel.step()
        starts += duel.starts
        express_moves += duel.express
    assert starts > 200
    assert express_moves > 0
