"""`deadline`, corrected costs, and what is told of retries."""

import asyncio
import logging
import random
import threading

import pytest

from asyncpool import (
    Adaptive,
    JobExpired,
    JobState,
    JobTimeout,
    Lane,
    Pool,
    Rate,
    Retry,
    checkpoint,
    current_job,
    in_thread,
)
from tests.helpers import Trace, assert_at_rest, boom, echo, forever, logged, nap, now, quiet


@pytest.mark.parametrize("obstacle", ["worker", "pause", "delay", "key", "rate", "room"])
async def test_a_job_that_never_starts_expires_at_its_deadline(obstacle):
    settings = {
        "worker": {"workers": 1},
        "room": {"workers": 1, "queue_size": 1},
        "key": {"key_limit": 1},
        "rate": {"rate": Rate(1, per=9)},
    }
    async with Pool(**settings.get(obstacle, {})) as pool:
        for _ in range(2 if obstacle == "room" else 1):
            await pool.submit(nap, 9, key="k")
            await quiet()
        if obstacle == "pause":
            pool.pause(9)
        job = await pool.submit(echo, key="k", deadline=2, delay=9 if obstacle == "delay" else 0)
        with pytest.raises(JobExpired, match="within 2 s"):
            await job
        assert (job.state, now()) == (JobState.EXPIRED, pytest.approx(2, abs=0.01))
    assert_at_rest(pool)


async def test_a_deadline_spans_waits_attempts_and_backoff():
    retry = Retry(9, backoff=lambda *_: 1)
    async with Pool(1, lanes={"default": Lane(deadline=5.5)}, timeout=2, retry=retry) as pool:
        await pool.submit(nap, 1)
        job = await pool.submit(forever)
        with pytest.raises(JobTimeout, match=r"deadline of 5\.5 s"):
            await job
        assert (job.attempts, now()) == (2, pytest.approx(5.5))
        assert await pool.run(nap, 9, "off", deadline=None, timeout=None) == "off"
    assert_at_rest(pool)


async def test_a_retry_whose_backoff_would_pass_the_deadline_is_not_made():
    async with Pool(deadline=2.5, retry=Retry(9, backoff=1, jitter=False)) as pool:
        job = await pool.submit(boom)
        with pytest.raises(ValueError, match="boom"):
            await job
    assert (job.attempts, now(), pool.stats().retried) == (2, pytest.approx(1), 1)


async def test_a_job_that_waits_to_run_again_ends_with_its_last_error_as_the_cause():
    async with Pool(1, retry=Retry(backoff=1, jitter=False)) as pool:
        job = await pool.submit(boom, deadline=3)
        await pool.submit(nap, 9)
        with pytest.raises(JobTimeout) as caught:
            await job
        assert (now(), type(caught.value.__cause__)) == (pytest.approx(3), ValueError)
    assert_at_rest(pool)


@pytest.mark.parametrize("gives_way_by", ["checkpoint", "preemption"])
async def test_a_deadline_runs_on_while_a_job_has_given_way(gives_way_by):
    async def long():
        while True:
            await asyncio.sleep(0.1)
            await checkpoint()

    async with Pool(1) as pool:
        job = await pool.submit(long, deadline=3, preemptible=gives_way_by == "preemption")
        await asyncio.sleep(1.05)
        await pool.submit(nap, 9, priority=1)
        with pytest.raises(JobTimeout, match="deadline"):
            await job
        assert now() == pytest.approx(3)
    assert_at_rest(pool)


async def test_a_cancelled_job_stays_cancelled_when_its_deadline_passes_in_clean_up():
    async def slow_to_end():
        try:
            await forever()
        finally:
            await asyncio.sleep(2)

    async with Pool(deadline=1, limit=Adaptive(min=1, max=4)) as pool:
        job = await pool.submit(slow_to_end)
        await quiet()
        job.cancel()
    assert (job.cancelled(), now()) == (True, pytest.approx(2, abs=0.01))


@pytest.mark.parametrize("scope", ["pool", "lane", "key"])
@pytest.mark.parametrize(("real", "second_starts"), [(2, 2), (15, 15), (0, 1)])
async def test_a_corrected_cost_moves_the_next_start(scope, real, second_starts):
    async def correct():
        await asyncio.sleep(1)
        current_job().cost = real

    rate, trace = Rate(1, weighted=True), Trace()
    settings = {"pool": {"rate": rate}, "key": {"key_rate": rate}}
    async with Pool(**settings.get(scope, {"lanes": {"default": Lane(rate=rate)}})) as pool:
        job = await pool.submit(correct, cost=10, key="k")
        twin = await pool.submit(trace, cost=10, key="k")
    assert (trace.times, job.cost, twin.cost) == ([second_starts], real, 10)


async def test_a_cost_can_be_set_before_the_start_and_after_the_end():
    trace = Trace()
    async with Pool(key_rate=Rate(1, weighted=True)) as pool:
        first = await pool.submit(trace, "a", 0, cost=50, key="k")
        first.cost = 10
        await first
        await asyncio.sleep(1)
        first.cost = 4
        await pool.submit(trace, "b", key="k")
    assert trace.started == {"a": 0, "b": 4}


async def test_late_refunds_do_not_flood_the_rate():
    trace = Trace()
    async with Pool(rate=Rate(10, per=10, weighted=True)) as pool:
        old = [await pool.submit(echo, cost=4) for _ in range(9)]
        await asyncio.sleep(40)
        for _ in range(3):
            await pool.submit(trace, cost=2)
        for job in old:
            job.cost = 1
    assert trace.times == [40, 42, 44]


async def test_a_newcomer_does_not_join_a_job_that_is_past_its_deadline():
    async def slow_to_end():
        try:
            await forever()
        finally:
            await asyncio.sleep(2)

    async with Pool() as pool:
        old = await pool.submit(slow_to_end, unique="u", deadline=1)
        await asyncio.sleep(2)
        assert await pool.run(echo, "new", unique="u") == "new"
    assert type(old.exception()) is JobTimeout


@pytest.mark.parametrize("burst", [1, 2_000])
async def test_corrected_estimates_use_the_quota_and_keep_to_it(burst):
    async def call(real):
        starts.append((now(), real))
        await asyncio.sleep(rng.uniform(0.5, 3))
        current_job().cost = real

    rng, starts = random.Random(1), []
    costs = [rng.randint(50, 150) for _ in range(1_500)]
    async with Pool(20, rate=Rate(30_000, per=60, burst=burst, weighted=True)) as pool:
        await pool.for_each(call, costs, cost=lambda real: 4 * real)
    assert sum(costs) / (starts[-1][0] * 500) > 0.9
    for begin, _ in starts[::10]:
        used = sum(real for at, real in starts if begin <= at < begin + 60)
        in_flight = sum(4 * real for at, real in starts if begin - 3 <= at < begin)
        assert used <= 30_000 + burst + 150 + in_flight


@pytest.mark.real_time
async def test_a_thread_can_correct_its_jobs_cost():
    def correct():
        assert threading.current_thread() is not threading.main_thread()
        for _ in range(4):
            current_job().cost -= 0.25

    async with Pool(rate=Rate(1, per=3600, weighted=True)) as pool:
        await pool.run(in_thread(correct))
        assert await pool.run(echo, 1, deadline=60) == 1


async def test_bad_values_are_named():
    async with Pool(rate=Rate(5), key_rate=Rate(1)) as pool:
        job = await pool.submit(echo)
        for mistake in (
            lambda: pool.submit_nowait(echo, cost=2),
            lambda: pool.options(cost=2),
            lambda: setattr(job, "cost", 2),
        ):
            with pytest.raises(ValueError, match="weighted=True"):
                mistake()
        with pytest.raises(ValueError, match="weighted=True"):
            await pool.for_each(echo, ["a"], cost=len)
        with pytest.raises(ValueError, match="cost must be 0 or more"):
            job.cost = -1
        with pytest.raises(ValueError, match="deadline must be greater than 0"):
            await pool.submit(echo, deadline=0)
    with pytest.raises(TypeError, match="deadline must be a number"):
        Pool(deadline="soon")


async def test_reports_and_the_log_tell_of_each_retry(caplog):
    caplog.set_level(logging.INFO, "asyncpool")
    reports = []
    async with Pool(1, retry=Retry(3, backoff=1, jitter=False)) as pool:
        pool.add_observer(reports.append)
        job = await pool.submit(boom, "a\nb", 1, preemptible=True)
        await asyncio.sleep(0.5)
        urgent = await pool.submit(echo, priority=1)
        await asyncio.gather(job, return_exceptions=True)
    assert [(r.job, r.outcome, r.retry_in) for r in reports] == [
        (job, "preempted", 0),
        (urgent, "succeeded", None),
        *[(job, "failed", wait) for wait in (1, 2, None)],
    ]
    assert [(r.levelname, r.getMessage()) for r in logged(caplog)] == [
        (
            "INFO",
            "job will be retried job='boom' pool='default' lane='default' "
            f"attempt={n} retry_in={n}.0 error='ValueError: a'",
        )
        for n in (1, 2)
    ]
