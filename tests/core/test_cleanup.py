"""Jobs that will not end when they are cancelled, and the grace that comes before."""

import asyncio

import anyio
import pytest

from asyncpool import JobCancelled, JobState, JobTimeout, Pool, Retry
from tests.helpers import (
    assert_at_rest,
    assert_no_tasks,
    boom,
    deaf,
    echo,
    forever,
    future,
    logged,
    nap,
    now,
    quiet,
    stuck_in_cleanup,
)


async def test_a_stuck_clean_up_is_shown_and_cancelled_again(caplog):
    async with Pool() as pool:
        with pytest.raises(JobTimeout):
            await pool.run(stuck_in_cleanup, timeout=1)
    (record,) = logged(caplog)
    assert (now(), record.levelname) == (11, "ERROR")
    assert "in stuck_in_cleanup" in record.getMessage()
    assert "in forever" in record.getMessage()


@pytest.mark.parametrize("by", ["timeout", "caller", "close", "preemption"])
async def test_a_job_that_ignores_that_too_is_abandoned(by, caplog):
    release, reports = future(), []
    pool = Pool(1, cleanup=3, retry=Retry(), key_limit=2)
    pool.add_observer(reports.append)
    timeout = 1 if by == "timeout" else None
    job = await pool.submit(deaf, release, key="k", timeout=timeout, preemptible=by == "preemption")
    await asyncio.sleep(1)
    following = await pool.submit(echo, key="k", priority=1)
    if by == "caller":
        job.cancel()
    await pool.close(0 if by == "close" else None)
    assert type(job.exception()) is (JobTimeout if by == "timeout" else JobCancelled)
    assert (now(), job.attempts, len(logged(caplog, "job was abandoned"))) == (5, 1, 1)
    assert following.started_at == (None if by == "close" else 5)
    assert_no_tasks()

    release.set_exception(KeyError())
    await quiet()
    assert [r.exc_info[0] for r in logged(caplog, "after it was given up")] == [KeyError]
    assert [report.attempt.name for report in reports].count("deaf") == 1
    assert_at_rest(pool)


async def test_a_second_reason_to_stop_does_not_restart_the_clock():
    pool = Pool()
    job = await pool.submit(stuck_in_cleanup, timeout=1)
    await pool.close(grace=5)
    assert (now(), job.cancelled()) == (11, True)


async def test_each_attempt_has_its_own_time():
    async def slow_to_stop():
        try:
            await forever()
        finally:
            await nap(2)

    async with Pool(timeout=1, cleanup=2.5, retry=Retry(3, backoff=0)) as pool:
        job = await pool.submit(slow_to_stop)
    assert (now(), type(job.exception())) == (9, JobTimeout)


async def test_none_waits_for_ever(caplog):
    release, pool = future(), Pool(cleanup=None)
    job = await pool.submit(deaf, release)
    await quiet()
    asyncio.get_running_loop().call_later(1e6, release.set_result, "at last")
    await pool.close(0)
    assert (job.result(), logged(caplog)) == ("at last", [])


async def test_the_clock_runs_on_when_the_dispatcher_has_stopped():
    pool = Pool()
    job = await pool.submit(stuck_in_cleanup)
    await asyncio.sleep(1)
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()
    await pool.join()
    assert (now(), job.cancelled()) == (11, True)


async def test_a_flood_of_stuck_jobs_is_counted_and_not_listed(caplog):
    async with Pool(500, on_done=lambda job: job.exception(), timeout=1) as pool:
        for _ in range(500):
            await pool.submit(stuck_in_cleanup)
    *stacks, rest = logged(caplog)
    assert (len(stacks), "jobs=400" in rest.getMessage()) == (100, True)


async def in_group(pool, fn, items):
    async with pool.group() as group:
        for item in items:
            await group.submit(fn, item)


async def in_group_body(pool, fn, items):
    async with pool.group() as group:
        for item in items:
            await group.submit(fn, item)
        await forever()


async def in_pool_alone(pool, fn, items):
    for item in items:
        await pool.submit(fn, item)


BLOCKS = [in_group, in_group_body, Pool.map, Pool.as_completed, Pool.for_each, in_pool_alone]


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.__name__)
@pytest.mark.parametrize("by_scope", [False, True])
@pytest.mark.parametrize(("grace", "ends_at"), [(0, 1), (5, 6), (None, 50)])
async def test_a_cancelled_block_gives_running_jobs_the_grace(block, by_scope, grace, ends_at):
    async def program():
        async with Pool(2, grace=grace, on_done=done.append) as pool:
            await block(pool, nap, [3, 50, 2])

    done = []
    with pytest.raises(TimeoutError):
        if by_scope:
            with anyio.fail_after(1):
                await program()
        else:
            await asyncio.wait_for(program(), 1)
    finished = {job.args[0] for job in done if job.state is JobState.SUCCEEDED}
    assert (now(), finished) == (ends_at, {n for n in (3, 50) if n <= ends_at})
    assert_no_tasks()


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.__name__)
async def test_a_second_cancellation_ends_the_grace(block):
    async def program():
        async with Pool(grace=50) as pool:
            await block(pool, nap, [99])

    task = asyncio.create_task(program())
    for _ in range(2):
        await asyncio.sleep(1)
        task.cancel()
    await asyncio.wait([task])
    assert (now(), task.cancelled()) == (2, True)


async def test_a_block_and_its_pool_share_one_grace():
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1), Pool(grace=5) as pool:
            await pool.submit(forever)
            await pool.map(nap, [99])
    assert now() == 6


async def test_in_the_grace_a_failure_is_not_retried_and_cancels_no_other(caplog):
    async with Pool(grace=9, retry=Retry(backoff=0)) as pool:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(1), pool.group() as group:
                failing, other = await group.submit(boom, "x", 2), await group.submit(nap, 3, "ok")
    assert (failing.attempts, other.result(), len(logged(caplog))) == (1, "ok", 1)


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.__name__)
@pytest.mark.parametrize(
    ("retry", "state"),
    [
        (Retry(), JobState.CANCELLED),
        (Retry(on=KeyError), JobState.FAILED),
        (Retry(attempts=1), JobState.FAILED),
    ],
)
async def test_in_the_grace_only_an_error_that_is_final_fails_its_job(block, retry, state, caplog):
    done, reports = [], []
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1), Pool(grace=9, retry=retry, on_done=done.append) as pool:
            pool.add_observer(reports.append)
            await block(pool, lambda seconds: boom("late", seconds), [2])
    (job,), (report,) = done, reports
    error = job.exception().__cause__ if job.cancelled() else job.exception()
    assert (job.state, job.attempts, str(error)) == (state, 1, "late")
    assert (report.outcome, report.retry_in, pool.stats().retried) == ("failed", None, 0)
    assert [record.exc_info[1] for record in logged(caplog, "nobody read")] == [error]


async def test_an_error_a_break_and_a_jobs_own_timeout_give_no_grace():
    async with Pool(grace=50) as pool:
        with pytest.raises(KeyError):
            async with pool.group() as group:
                await group.submit(forever)
                await asyncio.sleep(1)
                raise KeyError
        async with pool.map(nap, [1, 99]) as results:
            await anext(results)
        with pytest.raises(JobTimeout):
            await pool.run(in_group, pool, nap, [99], timeout=1)
    assert now() == 3
