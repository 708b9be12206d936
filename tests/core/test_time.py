"""Timeouts, delays, expiry and retries."""

import asyncio
import itertools

import pytest

from asyncpool import JobExpired, JobState, JobTimeout, Pool, Rate, Retry
from tests.helpers import Trace, boom, echo, forever, logged, nap, now, quiet


def flaky(failures, times):
    async def job():
        times.append(round(now(), 4))
        if len(times) <= failures:
            raise ValueError(len(times))
        return "ok"

    return job


async def test_a_timeout_counts_only_running_time():
    async with Pool(1, timeout=2) as pool:
        await pool.submit(nap, 5, timeout=None)
        quick, slow = await pool.submit(nap, 1, "ok"), await pool.submit(forever)
        assert await quick == "ok"
        with pytest.raises(JobTimeout, match="2 s") as caught:
            await slow
    assert now() == 8
    assert isinstance(caught.value, TimeoutError)
    assert isinstance(caught.value.__cause__, asyncio.CancelledError)


async def test_a_nearer_deadline_moves_the_timer():
    async with Pool() as pool:
        await pool.submit(nap, 50, timeout=100)
        await quiet()
        with pytest.raises(JobTimeout):
            await pool.run(forever, timeout=1)
        assert now() == pytest.approx(1)


async def test_a_retry_never_overlaps_a_slow_clean_up():
    trace = Trace()

    async def job():
        try:
            await forever()
        finally:
            await trace("clean-up", 3)

    async with Pool() as pool:
        with pytest.raises(JobTimeout):
            await pool.run(job, timeout=1, retry=Retry(2, backoff=0))
    assert (trace.times, trace.peak) == ([1, 5], 1)


async def test_a_delayed_job_holds_no_worker_but_counts_as_queued():
    trace = Trace()
    async with Pool(1) as pool:
        late = await pool.submit(trace, "late", delay=5, priority=9)
        await pool.submit(trace, "now")
        await asyncio.sleep(2)
        assert (pool.stats().queued, pool.jobs()) == (1, [late])
    assert trace.started == {"now": 0, "late": 5}


async def test_expiry_counts_from_submit_plus_delay_and_only_before_the_first_start():
    async with Pool(1, expires=2) as pool:
        retried = await pool.submit(flaky(1, []), retry=Retry(backoff=9, jitter=False))
        await pool.submit(nap, 10)
        stale, delayed = await pool.submit(echo), await pool.submit(echo, delay=3)
        patient = await pool.submit(echo, "ran", expires=None)
        for job in stale, delayed:
            with pytest.raises(JobExpired):
                await job
        assert (stale.finished_at, delayed.finished_at) == (2, 5)
        assert (stale.state, stale.attempts) == (JobState.EXPIRED, 0)
        assert (await patient, await retried) == ("ran", "ok")


async def test_a_job_expires_while_its_submitter_waits_for_room():
    async with Pool(1, 1) as pool:
        await pool.submit(nap, 10)
        await pool.submit(nap, 10)
        job = await pool.submit(echo, expires=3)
        assert (now(), type(job.exception())) == (3, JobExpired)


async def test_backoff_doubles_up_to_its_cap():
    times = []
    async with Pool(retry=Retry(6, backoff=1, max_backoff=5, jitter=False)) as pool:
        job = await pool.submit(flaky(5, times))
        assert await job == "ok"
    assert times == [0, 1, 3, 7, 12, 17]
    assert (job.attempts, job.started_at, pool.stats().retried) == (6, 0, 5)


async def test_jitter_takes_up_to_half_off():
    times = []
    async with Pool() as pool:
        await pool.run(flaky(20, times), retry=Retry(21, backoff=1, max_backoff=1))
    gaps = [b - a for a, b in itertools.pairwise(times)]
    assert all(0.499 < gap < 1.001 for gap in gaps)
    assert len(set(gaps)) > 10


@pytest.mark.parametrize(
    ("retry", "expected"),
    [
        (Retry(3, on=KeyError), [0]),
        (Retry(3, on=(KeyError, ValueError), backoff=0), [0, 0, 0]),
        (Retry(9, on=lambda error: error.args[0] < 2, backoff=0), [0, 0]),
        (Retry(3, backoff=lambda error, attempt: 100 * attempt), [0, 100, 300]),
        (Retry(3, backoff=60, jitter=False), [0, 60, 120]),
        (None, [0]),
    ],
)
async def test_retry_settings(retry, expected):
    times = []
    async with Pool(retry=Retry(5)) as pool:
        with pytest.raises(ValueError, match=str(len(expected))):
            await pool.run(flaky(99, times), retry=retry)
    assert times == expected


@pytest.mark.parametrize(
    "retry", [Retry(on=lambda e: 1 / 0), Retry(backoff=lambda e, n: float("nan"))]
)
async def test_a_broken_retry_hook_is_logged_and_the_real_error_kept(retry, caplog):
    async with Pool() as pool:
        with pytest.raises(ValueError, match="boom"):
            await pool.run(boom, retry=retry)
    assert len(logged(caplog, "hook failed")) == 1


async def test_a_retry_is_not_lost_to_a_full_queue_and_holds_no_worker():
    times = []
    async with Pool(1, 1, overflow="reject") as pool:
        job = await pool.submit(flaky(1, times), retry=Retry(backoff=5, jitter=False))
        other = await pool.submit(nap, 1)
        assert await job == "ok"
    assert (times, other.started_at) == ([0, 5], 0)


async def test_a_cancelled_job_is_not_retried_even_if_its_clean_up_fails():
    async def job():
        try:
            await forever()
        finally:
            raise KeyError

    async with Pool(retry=Retry()) as pool:
        handle = await pool.submit(job)
        await quiet()
        handle.cancel()
        with pytest.raises(KeyError):
            await handle
    assert handle.attempts == 1


@pytest.mark.real_time
async def test_nothing_fires_early_on_a_real_clock():
    async with Pool() as pool:
        jobs = [await pool.submit(echo, delay=n * 0.0007) for n in range(1, 30)]
    assert all(
        job.started_at - job.submitted_at > n * 0.0007 - 1e-6 for n, job in enumerate(jobs, 1)
    )


@pytest.mark.real_time
async def test_a_fast_rate_is_never_exceeded_on_a_real_clock():
    async with Pool(queue_size=None, rate=Rate(500, per=0.1)) as pool:
        jobs = [pool.submit_nowait(echo) for _ in range(1500)]
    starts = [job.started_at for job in jobs]
    assert min(b - a for a, b in zip(starts, starts[500:], strict=False)) > 0.1 - 1e-6
