"""The synchronous scheduler against a brute-force one, over random mixes of every setting.

The brute-force scheduler keeps no counts and no queues: it looks at every job each time.
"""

import random
from math import inf

import pytest

from asyncpool import Lane, Rate
from asyncpool._scheduling.entry import PREEMPTED, SUCCEEDED, Entry, JobSpec
from asyncpool._scheduling.scheduler import Scheduler


class Work:
    """One job as the model sees it, with the scheduler's entry for it."""

    def __init__(self, number, terms, priority, key, now):
        self.entry = Entry(terms, -priority, now)
        self.entry.key = self.key = key
        self.terms, self.submitted_at, self.started_at = terms, now, None
        self.number, self.priority, self.lane = number, priority, terms.lane_name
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
        for when, scopes, cost, starts in [*self.history, (self.now, (), 0, 0)]:
            if when > last:  # until then, a refund may overfill the bucket
                tokens = min(rate.burst, tokens + (when - last) * rate.n / rate.per)
            tokens, last = tokens - (scope in scopes) * (cost if rate.weighted else starts), when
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
    chance = rng.choice([0, 0.4, 0.4, 0.4])  # with none, jobs start in batches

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

        def on_admit(entry):
            self.admitted.append(self.work_of[entry])

        self.real = Scheduler(workers, lanes, (rate,) if rate else (), lambda: None, on_admit)
        self.lanes = {lane.name: lane for lane in self.real.lanes}
        self.work_of, self.admitted = {None: None}, []
        self.is_plain = rate is None and len(lanes) == 1
        self.waits = self.starts = self.longest_batch = 0

    def some(self, *states):
        jobs = self.model.having(*states)
        return [self.rng.choice(jobs)] if jobs else []

    def submit(self):
        rng, model = self.rng, self.model
        lane = rng.choice(self.real.lanes)
        terms, priority, key = JobSpec(None, lane.index, lane.name), 0, None
        if not self.is_plain or rng.random() < 0.2:  # otherwise no two jobs would start in a row
            terms.expires, terms.delay = rng.choice([None, None, 4]), rng.choice([0, 0, 0, 1])
            terms.cost, terms.preemptible = rng.choice([1, 2, 8]), rng.random() < 0.4
            terms.deadline = rng.choice([None, None, 1, 5])
            priority, key = rng.randint(0, 3), rng.choice([None, 1, 2])
        job = Work(len(model.jobs), terms, priority, key, model.now)
        self.work_of[job.entry] = job
        job.blocked = not model.has_room(job)
        # The scheduler also counts as room that a worker is free for a job.
        assert self.real.has_room(job.entry, None, model.now) or job.blocked
        if job.blocked:
            self.real.block(job.entry, model.now)
        else:
            self.real.add(job.entry, model.now)
        model.jobs.append(job)

    def end(self, job):
        steps = [lambda: self.real.remove(job.entry, SUCCEEDED, self.model.now)]
        for waiter in self.model.jobs:
            if waiter.awaits is job or (waiter is job and job.awaits):
                steps.append(lambda waiter=waiter: self.unpark(waiter))
        if job.state == "running":
            steps.append(lambda: self.real.end_attempt(job.entry, self.model.now))
        for step in self.rng.sample(steps, len(steps)):  # a job may end before its attempt does
            step()
        job.state = "done"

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
            self.real.end_attempt(job.entry, self.model.now)
            self.real.requeue(job.entry, wait, self.model.now)
            job.state, job.ready_at = "waiting", self.model.now + wait
            job.giving_way = job.pinned = False

    def reprioritise(self):
        for job in self.some("waiting", "running", "suspended"):
            job.priority = self.rng.randint(0, 3)
            self.real.reprioritise(job.entry, job.priority, self.model.now)

    def correct_cost(self):
        model = self.model
        for job in self.some("waiting", "running", "suspended", "done"):
            cost = self.rng.choice([0, 1, 2, 8])
            if job.started_at is not None:
                scopes = None, job.lane, (job.lane, job.key)
                model.history.append((model.now, scopes, cost - job.terms.cost, 0))
            self.real.set_cost(job.entry, cost, 0, model.now)
            job.terms.cost = cost

    def park(self):
        for parent, child in zip(self.some("running"), self.some("waiting"), strict=False):
            if not parent.awaits and not child.blocked:
                self.waits += 1
                parent.awaits, parent.pinned, child.waited_at = child, True, self.waits
                self.real.spare(parent.entry)
                self.real.count_wait(parent.entry, child.entry, 1, self.model.now)

    def unpark(self, parent):
        self.real.count_wait(parent.entry, parent.awaits.entry, -1, self.model.now)
        parent.awaits = None

    def checkpoint(self):
        for job in self.some("running"):
            can = not job.awaits and not job.giving_way
            lane = self.lanes[job.lane]
            if can and self.real.preemption.should_give_way(lane, job.entry, self.model.now):
                self.real.suspend(job.entry, self.model.now)
                job.state = "suspended"

    def pause(self):
        name = self.rng.choice([None, *self.lanes])
        key = self.rng.choice([None, 1]) if name else None
        scope, until = (name, key) if key else name, self.model.now + self.rng.choice([0.5, 2])
        self.model.pauses[scope] = max(until, self.model.pauses.get(scope, -inf))
        self.real.pause(self.lanes.get(name), key, until, False, self.model.now)

    def resize(self):
        reserved = sum(lane.reserved for lane in self.lanes.values())
        self.model.workers = reserved + self.rng.randint(1, 3)
        self.real.resize(self.model.workers)

    def tick(self):
        model = self.model
        model.now += 0.5
        expired = set()
        while due := self.real.timers.pop_due(model.now):
            expired.add(self.work_of[self.real.fire(*due, model.now)])
        unstarted = (job for job in model.having("waiting") if job.started_at is None)
        expected = {j for j in unstarted if j.ready_at + (j.terms.expires or inf) <= model.now}
        unfinished = model.having("waiting", "running", "suspended")
        expected |= {
            j for j in unfinished if j.submitted_at + (j.terms.deadline or inf) <= model.now
        }
        assert expired - {None} == expected
        for job in sorted(expected, key=lambda job: job.number):
            if job.state == "suspended":
                self.real.resume(job.entry, model.now)
                job.state = "running"
            self.end(job)

    def dispatch(self):
        model, real = self.model, self.real
        most = self.rng.randint(1, 4)
        while True:
            earmarked = [name for name, lane in self.lanes.items() if lane.earmarked]
            # With several lanes the model must see `earmarked` before each start.
            batch = real.start_batch(most if len(self.lanes) == 1 else 1, model.now)
            for job in map(self.work_of.get, batch):
                heads = model.acceptable()
                fair = heads if model.rate else model.fairest(heads)
                assert job in ([head for head in heads if head.lane in earmarked] or fair)
                assert model.allows(job, model.rate, None)
                if job.state == "waiting":
                    scopes = None, job.lane, (job.lane, job.key)
                    model.history.append((model.now, scopes, job.terms.cost, 1))
                job.state, job.blocked, job.started_at = "running", False, model.now
            self.starts += len(batch)
            self.longest_batch = max(self.longest_batch, len(batch))
            if not batch:
                heads = model.acceptable()
                assert not heads or not all(model.allows(h, model.rate, None) for h in heads)
                break
        self.admitted.clear()

    def admit(self):
        model, expected = self.model, []
        for name, lane in self.lanes.items():
            self.real.admit_blocked(lane)
            blocked = model.having("waiting", lane=name, blocked=True)
            for job in sorted(blocked, key=lambda job: (model.rank(job), job.number)):
                if model.has_room(job):
                    job.blocked = False
                    expected.append(job)
        assert self.admitted == expected
        self.admitted.clear()

    def preempt(self):
        model = self.model
        victims = [self.work_of[entry] for entry in self.real.preemption.victims(model.now)]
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
            self.real.interrupt(victim.entry, PREEMPTED, model.now)

    def step(self):
        actions = [self.submit] * 5 + [self.finish, self.tick] * 3
        actions += [self.cancel, self.retry, self.reprioritise, self.park, self.checkpoint]
        self.rng.choice([*actions, self.pause, self.resize, self.correct_cost])()
        if self.rng.random() < 0.6:
            self.dispatch()
            self.preempt()
        self.admit()
        waiting = sorted(self.real.waiting(), key=lambda entry: entry.sequence)
        assert waiting == [job.entry for job in self.model.having("waiting", "suspended")]
        assert self.real.capacity.running == len(self.model.having("running"))
        assert self.real.unfinished == len(waiting) + self.real.capacity.running


@pytest.mark.parametrize("batch", range(8))
def test_the_scheduler_matches_brute_force(batch):
    starts = longest_batch = 0
    for seed in range(batch * 25, batch * 25 + 25):
        duel = Duel(seed)
        for _ in range(150):
            duel.step()
        starts += duel.starts
        longest_batch = max(longest_batch, duel.longest_batch)
    assert starts > 200
    assert longest_batch > 2
