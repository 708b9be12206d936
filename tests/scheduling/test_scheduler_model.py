"""The synchronous scheduler against a brute-force one, over random mixes of every setting.

The brute-force scheduler keeps no counts and no queues: it looks at every job each time.
"""

import random
from collections import Counter
from dataclasses import dataclass, field, replace
from math import inf

import pytest

from asyncpool import Breaker, Lane, Rate
from asyncpool._scheduling.breaker import Circuit
from asyncpool._scheduling.entry import PREEMPTED, READY, SUCCEEDED, Entry, JobSpec
from asyncpool._scheduling.scheduler import Scheduler
from tests.helpers import ALSO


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


@dataclass
class Outage:
    """The model's circuit."""

    failures: int = 0
    opened_at: float = inf
    failed_at: float = inf
    probe: Work | None = None
    review_at: float = inf
    probes: set = field(default_factory=set)
    family: set = field(default_factory=set)


class BruteForce:
    def __init__(self, workers, lanes, rate):
        self.workers, self.lanes, self.rate = workers, lanes, rate
        self.jobs, self.history, self.pauses = [], [], {}
        self.own_limits, self.own_rates, self.outages = {}, {}, {}  # by lane and key
        self.now = 0.0
        self.note_rates()

    def note_rates(self):
        """Put every rate that now holds into the history."""
        rates = {None: self.rate}
        for name, lane in self.lanes.items():
            rates[name] = lane.rate
            rates |= {(name, k): self.own_rates.get((name, k)) or lane.key_rate for k in (1, 2)}
        self.history.append((self.now, rates, None, None))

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

    def of_key(self, job):
        return self.having("waiting", "running", "suspended", lane=job.lane, key=job.key)

    def is_ordered(self, job):
        return job.key is not None and self.lanes[job.lane].key_order

    def is_behind(self, job):
        return self.is_ordered(job) and job is not self.of_key(job)[0]

    def outage_of(self, job):
        outage = self.outages.get((job.lane, job.key))
        return outage if outage and outage.opened_at < inf else None

    def is_held(self, job):
        """Whether a breaker holds it."""
        outage = self.outage_of(job)
        if outage is None or job.state != "waiting" or job is outage.probe:
            return False
        return not (job in outage.family and self.is_awaited(job))

    def promotion(self, job):
        """Its own newest wait, or that of the jobs that it holds up."""
        leads = not self.is_behind(job)
        if not self.is_ordered(job):
            leads = self.outage_of(job) is not None and self.outage_of(job).probe is job
        awaited = filter(self.is_awaited, self.of_key(job) if leads else [job])
        return max((each.waited_at - (each is not job) / 2 for each in awaited), default=0)

    def order(self, job):
        return (-inf, -number) if (number := self.promotion(job)) else (self.rank(job), job.number)

    def allows(self, job, scope):
        if self.pauses.get(scope, -inf) > self.now:
            return False
        rate, spent, last = None, 0, 0.0
        for when, scopes, cost, starts in [*self.history, (self.now, (), 0, 0)]:
            if rate and when > last:  # until then, a refund may overfill the bucket
                spent = max(0, spent - (when - last) * rate.n / rate.per)
            last = when
            if cost is not None:
                spent += bool(rate) and (scope in scopes) * (cost if rate.weighted else starts)
            elif (new := scopes[scope]) != rate:
                is_alike = rate and new and rate.weighted == new.weighted and spent > 0
                spent = min(spent, new.burst + max(0, spent - rate.burst)) if is_alike else 0
                rate = new
        if rate is None or job.state == "suspended":
            return True
        return rate.burst - spent >= min(rate.burst, job.terms.cost if rate.weighted else 1)

    def key_allows(self, job):
        if self.is_held(job) or self.is_behind(job):
            return False
        if job.key is None or job.state == "suspended":
            return True
        lane, scope = self.lanes[job.lane], (job.lane, job.key)
        rivals = [r for r in self.of_key(job) if r.state == "waiting" and r.ready_at <= self.now]
        rivals = [r for r in rivals if not (self.is_held(r) or self.is_behind(r))]
        holders = self.having("running", "suspended", lane=job.lane, key=job.key)
        parked = all(holder.awaits for holder in holders)
        limit = self.own_limits.get(scope) or lane.key_limit or (1 if lane.key_order else inf)
        return (
            job is min(rivals, key=self.order)
            and (len(holders) < limit or (parked and self.promotion(job)))
            and self.allows(job, scope)
        )

    def next_for_breaker(self, scope):
        """What an open breaker must do now, and to which job."""
        outage, breaker = self.outages[scope], self.lanes[scope[0]].breaker
        held = [j for j in self.having("waiting", lane=scope[0], key=scope[1]) if self.is_held(j)]
        # Of the jobs whose delays end at one instant, it sees only those whose timers came first.
        held = [j for j in held if j.entry.phase == READY]
        held = [j for j in held if not self.is_behind(j)]
        awaited = max(filter(self.is_awaited, held), key=lambda j: j.waited_at, default=None)
        held = [j for j in held if j not in outage.family]
        job = min(held, key=lambda j: (j.entry.attempts, self.rank(j), j.number), default=None)
        if job and not outage.probe and self.now >= outage.failed_at + breaker.cooldown:
            return "probe", job
        if job and outage.probe and self.now >= outage.review_at:
            return (
                ("probe too", awaited)
                if awaited and outage.probe.state == "running"
                else ("wait", None)
            )
        if job and self.now >= outage.opened_at + (breaker.give_up or inf):
            return "give up", job
        return None, None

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
        return self.promotion(job) and all(h.awaits for h in own + ([] if free else sharing))

    def acceptable(self):
        """The jobs that may start next: several only when lanes are level."""
        heads = [
            job
            for name in self.lanes
            for job in self.candidates(name)[:1]
            if self.has_worker(job) and self.allows(job, name)
        ]
        if awaited := [job for job in heads if self.promotion(job)]:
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


RATES = Rate(1), Rate(2, burst=2), Rate(4, per=2, burst=4, weighted=True)


def random_settings(rng):
    chance = rng.choice([0, 0.4, 0.4, 0.4])  # with none, jobs start in batches

    def maybe(*values):
        return rng.choice(values) if rng.random() < chance else None

    def rate():
        return maybe(*RATES)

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
            breaker=maybe(Breaker(1, cooldown=1, give_up=2), Breaker(2, 0.5, give_up=None)),
        )
        for name in "abc"[: rng.randint(1, 3) if chance else 1]
    }
    if chance and rng.random() < 0.5:  # or the rules for these would seldom come into play
        order = rng.random() < 0.5
        changes = {"key_order": order, "key_limit": None, "rate": None, "key_queue_size": None}
        breaker = rng.choice([Breaker(1, 0.5, give_up=2), None if order else Breaker(2, 1, None)])
        lanes = {"a": replace(lanes["a"], **changes, breaker=breaker, queue_size=50)}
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
        self.seen = Counter()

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
        for parent in self.some("running") if rng.random() < 0.3 else ():
            self.adopt(parent, job)
        # The scheduler also counts as room that a worker is free for a job.
        assert self.real.has_room(job.entry, None, model.now) or job.blocked
        if job.blocked:
            self.real.block(job.entry, model.now)
        else:
            self.real.add(job.entry, model.now)
        model.jobs.append(job)

    def adopt(self, parent, child):
        self.real.breakers.adopt(parent.entry, child.entry)
        for outage in self.model.outages.values():
            if parent in outage.family:
                outage.family.add(child)

    def end_probe(self, job):
        outage = self.model.outage_of(job)
        if was_probe := outage is not None and job in outage.probes:
            outage.probe, outage.probes, outage.family = None, set(), set()
        return was_probe

    def tell_breaker(self, job, has_failed):
        """End an attempt as far as its breaker goes. None is neither a failure nor a success."""
        model, breakers, scope = self.model, self.real.breakers, (job.lane, job.key)
        was_probe, was_open = self.end_probe(job), model.outage_of(job) is not None
        assert breakers.end_attempt(job.entry, model.now) == was_probe
        if (breaker := model.lanes[job.lane].breaker) is None or has_failed is None:
            return
        count = breakers.count_failure if has_failed else breakers.count_success
        has_turned = count(self.lanes[job.lane], job.key, was_probe, model.now)
        if has_failed and (was_probe or not was_open):
            outage = model.outages.setdefault(scope, Outage())
            outage.failures, outage.failed_at = outage.failures + 1, model.now
            if outage.failures == breaker.failures:
                outage.opened_at = model.now
        elif was_probe or not was_open:
            model.outages.pop(scope, None)
        assert has_turned == (was_open != (model.outage_of(job) is not None))
        self.seen["closed"] += has_turned and was_open

    def end(self, job):
        self.end_probe(job)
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
            self.tell_breaker(job, self.rng.random() < 0.3)
            self.end(job)

    def cancel(self):
        for job in self.some("waiting"):
            self.end(job)

    def snooze(self):
        self.retry(is_snooze=True)

    def retry(self, is_snooze=False):
        for job in self.some("running"):
            if job.awaits:
                self.unpark(job)
            wait = self.rng.choice([0, 1])
            job.entry.attempts += not is_snooze
            self.tell_breaker(job, None if is_snooze else True)
            if is_snooze and self.rng.random() < 0.5:
                self.pause_scope(job.lane, job.key, wait)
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
            child = self.rng.choice([child, self.model.of_key(child)[-1]])
            if not parent.awaits and not child.blocked and child.state == "waiting":
                self.waits += 1
                parent.awaits, parent.pinned, child.waited_at = child, True, self.waits
                self.real.spare(parent.entry)
                self.adopt(parent, child)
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
        self.pause_scope(name, key, self.rng.choice([0.5, 2]))

    def pause_scope(self, name, key, seconds):
        scope, until = (name, key) if key else name, self.model.now + seconds
        self.model.pauses[scope] = max(until, self.model.pauses.get(scope, -inf))
        self.real.pause(self.lanes.get(name), key, until, False, self.model.now)

    def resize(self):
        reserved = sum(lane.reserved for lane in self.lanes.values())
        self.model.workers = reserved + self.rng.randint(1, 3)
        self.real.resize(self.model.workers)

    def change_limits(self):
        if self.is_plain:
            return
        rng, model = self.rng, self.model
        name, key, rate = (
            rng.choice(list(self.lanes)),
            rng.choice([1, 2]),
            rng.choice([None, *RATES]),
        )
        rates = (rate,) if rate else ()
        limit = 1 if model.lanes[name].key_order else rng.choice([None, 1, 2])
        match rng.choice(["pool", "rate", "key_rate", "key", "key"]):
            case "pool":
                model.rate = rate
                self.real.set_rates(self.real.capacity, rates, model.now)
            case "key":
                model.own_limits[name, key], model.own_rates[name, key] = limit, rate
                self.real.configure_key(self.lanes[name], key, limit, rates or None, model.now)
            case setting:
                model.lanes[name] = replace(model.lanes[name], key_limit=limit, **{setting: rate})
                self.real.configure(self.lanes[name], model.lanes[name], model.now)
        model.note_rates()

    def tick(self):
        for _ in range(2):  # a rate that has changed can open in between
            self.model.now += 0.25
            self.fire_timers()

    def fire_circuit(self, due, circuit):
        scope = self.real.lanes[circuit.lane].name, circuit.key
        action, job = self.model.next_for_breaker(scope)
        self.seen[action] += 1
        given_up = self.real.fire(due, circuit, self.model.now)
        if action == "give up":
            assert given_up is job.entry
            self.end(job)
            return
        outage = self.model.outages[scope]
        outage.review_at = self.model.now + self.model.lanes[scope[0]].breaker.cooldown
        if action != "wait":
            outage.probe = job
            outage.probes.add(job)
            outage.family.add(job)
        assert (given_up, circuit.probe) == (None, outage.probe.entry)

    def fire_timers(self):
        model, expired = self.model, set()
        while due := self.real.timers.pop_due(model.now):
            if isinstance(due[1], Circuit):
                self.fire_circuit(*due)
            else:
                expired.add(self.work_of[self.real.fire(*due, model.now)])
        assert all(model.next_for_breaker(scope) == (None, None) for scope in model.outages)
        unstarted = (job for job in model.having("waiting") if job.started_at is None)
        expected = {j for j in unstarted if j.ready_at + (j.terms.expires or inf) <= model.now}
        unfinished = model.having("waiting", "running", "suspended")
        expected |= {
            j for j in unfinished if j.submitted_at + (j.terms.deadline or inf) <= model.now
        }
        assert {job for job in expired if job and job.state != "done"} == expected
        for job in sorted(expected, key=lambda job: job.number):
            if job.state == "suspended":
                self.real.resume(job.entry, model.now)
                job.state = "running"
            self.end(job)

    def dispatch(self):
        model, real = self.model, self.real
        most = self.rng.randint(1, 4)
        self.fire_timers()
        while True:
            earmarked = [name for name, lane in self.lanes.items() if lane.earmarked]
            # With several lanes the model must see `earmarked` before each start.
            batch = real.start_batch(most if len(self.lanes) == 1 else 1, model.now)
            for job in map(self.work_of.get, batch):
                heads = model.acceptable()
                fair = heads if model.rate else model.fairest(heads)
                assert job in ([head for head in heads if head.lane in earmarked] or fair)
                assert model.allows(job, None)
                self.seen["for a later one"] += model.promotion(job) % 1 > 0
                self.seen["for the probe"] += bool(model.outage_of(job)) and model.is_awaited(job)
                if job.state == "waiting":
                    scopes = None, job.lane, (job.lane, job.key)
                    model.history.append((model.now, scopes, job.terms.cost, 1))
                job.state, job.blocked, job.started_at = "running", False, model.now
            self.starts += len(batch)
            self.longest_batch = max(self.longest_batch, len(batch))
            if not batch:
                heads = model.acceptable()
                assert not heads or not all(model.allows(h, None) for h in heads)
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
            able = [job for job in able if not model.promotion(job)]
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
        actions += [self.snooze, self.change_limits, self.retry, self.park]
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


@pytest.mark.parametrize("batch", range(4 if "loops" in ALSO else 2))
def test_the_scheduler_matches_brute_force(batch):
    starts, longest_batch, seen = 0, 0, Counter()
    for seed in range(batch * 75, batch * 75 + 75):
        duel = Duel(seed)
        for _ in range(150):
            duel.step()
        starts, seen = starts + duel.starts, seen + duel.seen
        longest_batch = max(longest_batch, duel.longest_batch)
    assert starts > 600
    assert longest_batch > 2
    assert {"probe", "give up", "closed", "for a later one", "for the probe"} <= seen.keys()
