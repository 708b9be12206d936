"""A state machine drives a real pool and a simple model, and they must agree at every step."""

import asyncio
import logging
from dataclasses import dataclass
from math import inf
from types import NoneType

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from asyncpool import JobCancelled, JobState, Pool, PoolClosed
from tests import loops
from tests.helpers import Calls, assert_at_rest, broken, deaf, quiet

PRIORITIES = st.integers(-1, 2)
JOBS = st.tuples(PRIORITIES, st.sampled_from([0, 0, 1, 2]), st.booleans(), st.booleans())
BROKEN_HANDLER = Calls(broken)
CLEANUP = 1.25  # so that an abandonment never falls on the instant of another event
RAISED = {JobState.SUCCEEDED: NoneType, JobState.FAILED: KeyError, JobState.CANCELLED: JobCancelled}
QUEUED, RUNNING = JobState.QUEUED, JobState.RUNNING


@dataclass(eq=False)
class Expected:
    number: int
    priority: int
    ready_at: float
    state: JobState | None  # None until it is accepted
    refused: bool = False
    is_deaf: bool = False  # it ignores cancellation
    is_slot: bool = False
    abandoned_at: float = inf


class Model:
    def __init__(self, workers, queue_size):
        self.workers, self.queue_size = workers, queue_size
        self.jobs, self.started = [], []
        self.paused = self.closing = False

    def having(self, state):
        found = (job for job in self.jobs if job.state is state and not job.refused)
        return sorted(found, key=lambda job: (-job.priority, job.number))

    def settle_down(self, now):
        for job in self.having(RUNNING):
            if job.abandoned_at <= now:
                job.state = JobState.CANCELLED
        waiting = sorted(
            self.having(QUEUED) + self.having(None), key=lambda job: (-job.priority, job.number)
        )
        for job in waiting:
            if not self.paused and len(self.having(RUNNING)) < self.workers and job.ready_at <= now:
                job.state = RUNNING
                self.started.append(job.number)
        for job in self.having(None):
            if len(self.having(QUEUED)) < self.queue_size:
                job.state = QUEUED


class PoolMachine(RuleBasedStateMachine):
    loop_factory = None

    def __init__(self):
        super().__init__()
        self.runner = asyncio.Runner(loop_factory=type(self).loop_factory)
        self.loop = self.runner.get_loop()
        self.submitters, self.endings, self.closers, self.started, self.done = [], [], [], [], []
        self.pool, self.loop_errors, self.handles = None, [], {}

    def act(self, action):
        async def step():
            action()
            await quiet()
            self.handles = {job.name: job for job in self.pool.jobs() + self.done}

        self.loop.run_until_complete(step())
        self.model.settle_down(self.loop.time())

    async def job(self, number):
        self.started.append(number)
        ending = self.endings[number]
        await (deaf(ending) if self.model.jobs[number].is_deaf else ending)

    async def slot(self, number, **options):
        async with self.pool.slot(**options):
            await self.job(number)

    def handle(self, expected):
        """Its `Job`, if it has been accepted. A slot's caller gets that only with a worker."""
        return self.handles.get(str(expected.number))

    def abandoned(self):
        ended = self.model.having(JobState.CANCELLED)
        return [j for j in ended if j.abandoned_at < inf and not self.endings[j.number].done()]

    def pick(self, data, *states):
        return data.draw(st.sampled_from([j for s in states for j in self.model.having(s)]))

    @initialize(workers=st.integers(1, 3), queue_size=st.integers(1, 3), breaks=st.booleans())
    def open(self, workers, queue_size, breaks):
        self.pool = Pool(workers, queue_size, cleanup=CLEANUP, on_done=self.done.append)
        if breaks:
            self.pool.add_observer(broken)
            self.pool.add_wrapper(broken)
            self.loop.set_exception_handler(lambda _, event: self.loop_errors.append(event))
            logging.getLogger("asyncpool").addHandler(BROKEN_HANDLER)
        self.model = Model(workers, queue_size)

    @rule(jobs=st.lists(JOBS, min_size=1, max_size=3))
    def submit(self, jobs):
        for priority, delay, is_deaf, is_slot in jobs:
            number = len(self.model.jobs)
            ready_at = self.loop.time() + delay
            expected = Expected(number, priority, ready_at, None, self.model.closing, is_deaf)
            self.model.jobs.append(expected)
            self.endings.append(self.loop.create_future())
            expected.is_slot = is_slot
            options = {"priority": priority, "delay": delay, "name": str(number)}
            call = (
                self.slot(number, **options)
                if is_slot
                else self.pool.submit(self.job, number, **options)
            )
            self.act(lambda call=call: self.submitters.append(asyncio.create_task(call)))

    @precondition(lambda self: self.model.having(RUNNING))
    @rule(data=st.data(), fails=st.booleans())
    def finish(self, data, fails):
        job = self.pick(data, RUNNING)
        job.state = JobState.FAILED if fails else JobState.SUCCEEDED
        ending = self.endings[job.number]
        self.act(lambda: ending.set_exception(KeyError()) if fails else ending.set_result(None))
        self.handle(job).exception()

    @precondition(lambda self: self.model.having(RUNNING) or self.model.having(QUEUED))
    @rule(data=st.data())
    def cancel(self, data):
        job = self.pick(data, QUEUED, RUNNING)
        if job.is_deaf and job.state is RUNNING:
            job.abandoned_at = min(job.abandoned_at, self.loop.time() + CLEANUP + 1)
        else:
            job.state = JobState.CANCELLED
        self.act(self.handle(job).cancel)

    def cancellable_slots(self):
        jobs = self.model.having(QUEUED) + self.model.having(RUNNING)
        return [job for job in jobs if job.is_slot and not (job.is_deaf and job.state is RUNNING)]

    @precondition(lambda self: self.cancellable_slots())
    @rule(data=st.data())
    def cancel_the_caller_of_a_slot(self, data):
        job = data.draw(st.sampled_from(self.cancellable_slots()))
        job.state = JobState.CANCELLED
        self.act(self.submitters[job.number].cancel)
        assert self.submitters[job.number].cancelled()

    @precondition(lambda self: self.abandoned())
    @rule(data=st.data())
    def end_an_abandoned_task(self, data):
        ending = self.endings[data.draw(st.sampled_from(self.abandoned())).number]
        self.act(lambda: ending.set_exception(KeyError()))

    @precondition(lambda self: self.model.having(None))
    @rule(data=st.data())
    def cancel_a_submitter(self, data):
        job = self.pick(data, None)
        job.refused = True
        self.act(self.submitters[job.number].cancel)

    @precondition(lambda self: self.model.having(QUEUED))
    @rule(data=st.data(), priority=PRIORITIES)
    def reprioritise(self, data, priority):
        job = self.pick(data, QUEUED)
        job.priority = priority
        self.act(lambda: setattr(self.handle(job), "priority", priority))

    @rule(workers=st.integers(1, 4))
    def resize(self, workers):
        self.model.workers = workers
        self.act(lambda: self.pool.resize(workers))

    @rule(paused=st.booleans())
    def pause(self, paused):
        if paused and self.model.closing:
            with pytest.raises(PoolClosed):
                self.act(self.pool.pause)
        else:
            self.model.paused = paused
            self.act(self.pool.pause if paused else self.pool.resume)

    @rule()
    def let_time_pass(self):
        end = self.loop.time() + 1.5
        self.loop.run_until_complete(asyncio.sleep(1.5))
        moments = [when for job in self.model.jobs for when in (job.ready_at, job.abandoned_at)]
        for moment in sorted(when for when in moments if when <= end):
            self.model.settle_down(max(moment, end - 1.5))
        self.act(lambda: None)

    @precondition(lambda self: len(self.model.jobs) > 8)
    @rule(drain=st.booleans())
    def close(self, drain):
        self.model.closing, self.model.paused = True, False
        for job in self.model.having(None):
            job.refused = True
        for job in [] if drain else self.model.having(QUEUED):
            job.state = JobState.CANCELLED
        self.act(lambda: self.closers.append(asyncio.create_task(self.pool.close(drain=drain))))

    @invariant()
    def agrees_with_the_model(self):
        # A slot's caller wakes in its own time, among the jobs that get a worker together.
        assert sorted(self.started) == sorted(self.model.started)
        jobs = {job.number for job in self.model.jobs if not job.is_slot}
        assert [n for n in self.started if n in jobs] == [
            n for n in self.model.started if n in jobs
        ]
        for job, submitter in zip(self.model.jobs, self.submitters, strict=True):
            if job.refused:
                assert submitter.cancelled() or isinstance(submitter.exception(), PoolClosed)
                continue
            assert getattr(self.handle(job), "state", None) is job.state
            if not job.is_slot:
                assert (submitter.result() if submitter.done() else None) is self.handle(job)
            elif job.state in (None, QUEUED, RUNNING) or job in self.abandoned():
                assert not submitter.done()
            elif not submitter.cancelled() and job.abandoned_at == inf:
                assert isinstance(submitter.exception(), RAISED[job.state])
        stats = self.pool.stats()
        assert stats.queued <= self.model.queue_size
        assert stats.blocked == len(self.model.having(None))
        for state in JobState:
            assert getattr(stats, state.value) == len(self.model.having(state))
        assert all(closer.done() == (not stats.running + stats.queued) for closer in self.closers)

    def teardown(self):
        with self.runner:
            if self.pool is not None:
                self.loop.run_until_complete(self.pool.close(0))
                accepted = [j.number for j in self.model.jobs if j.state and not j.refused]
                assert sorted(int(job.name) for job in self.done) == accepted
                assert_at_rest(self.pool)
                for ending in self.endings:
                    ending.done() or ending.set_result(None)
                ended = [*self.submitters, self.loop.create_task(quiet())]
                self.loop.run_until_complete(asyncio.gather(*ended, return_exceptions=True))
                logging.getLogger("asyncpool").removeHandler(BROKEN_HANDLER)
                assert all("could not log" in event["message"] for event in self.loop_errors)


@pytest.mark.parametrize("loop", loops.VIRTUAL)
def test_the_pool_matches_the_model(loop):
    machine = type("Machine", (PoolMachine,), {"loop_factory": loops.VIRTUAL[loop]})
    quick = settings(max_examples=60, stateful_step_count=40, derandomize=True, deadline=None)
    run_state_machine_as_test(machine, settings=quick)
