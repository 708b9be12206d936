import asyncio
import threading
from contextlib import aclosing, contextmanager, suppress
from contextvars import ContextVar

import anyio
import pytest

from asyncpool import (
    Breaker,
    BreakerOpen,
    JobCancelled,
    JobExpired,
    JobState,
    JobTimeout,
    Lane,
    Pool,
    PoolClosed,
    QueueFull,
    Rate,
    Retry,
    Snooze,
    checkpoint,
    current_job,
    in_thread,
    outcome_of,
)
from tests import loops
from tests.helpers import (
    Trace,
    assert_at_rest,
    boom,
    deaf,
    echo,
    forever,
    future,
    logged,
    nap,
    now,
    quiet,
    steps,
)


async def inside(pool, fn, *args, **options):
    async with pool.slot(**options):
        return await fn(*args)


async def test_a_slot_waits_its_turn_like_a_job():
    pool, trace = Pool(workers=1, queue_size=1), Trace()
    await asyncio.gather(
        inside(pool, trace, "low", priority=-1),
        pool.run(trace, "job"),
        inside(pool, trace, "late", priority=9, delay=0.5),
        inside(pool, trace, "high", priority=5),
    )
    assert trace.started == {"high": 0, "late": 1, "job": 2, "low": 3}
    assert_at_rest(pool)


async def test_it_keeps_to_its_lanes_rate_and_keys():
    pool, trace = Pool(lanes={"a": Lane(rate=Rate(4), key_limit=1), "b": Lane()}), Trace()
    await asyncio.gather(*(inside(pool.lanes["a"], trace, key=key) for key in "xxy"))
    assert trace.times == [0, 0.25, 1]


async def test_the_block_is_the_callers_own_and_counts_as_a_job():
    done, user = [], ContextVar("user")
    pool, task = Pool(on_done=done.append), asyncio.current_task()
    async with pool.slot(key="k") as job:
        user.set("kept")
        assert (asyncio.current_task(), current_job(), pool.jobs()) == (task, job, [job])
        assert (job.name, job.key, job.state, job.attempts) == ("slot", "k", JobState.RUNNING, 1)
    assert (job.result(), done, current_job(), user.get()) == (None, [job], None, "kept")


async def test_a_dump_shows_where_the_block_is():
    pool = Pool()
    task = asyncio.create_task(inside(pool, nap, name="held"))
    await quiet()
    assert "Job 'held'" in pool.dump() and "in nap" in pool.dump()
    await task


@pytest.mark.parametrize("error", [KeyError(), TimeoutError(), StopIteration(), Snooze(1, True)])
async def test_an_error_goes_to_the_caller_and_is_neither_retried_nor_logged(error, caplog):
    async with Pool(retry=Retry(3)) as pool:
        with pytest.raises(type(error)) as caught:
            async with pool.slot():
                raise error
    stats = pool.stats()
    assert (caught.value, stats.failed, stats.retried, stats.snoozed) == (error, 1, 0, 0)
    assert not logged(caplog)


@pytest.mark.parametrize("options", [{}, {"timeout": None, "deadline": 2}])
async def test_a_timeout_ends_the_block_and_leaves_the_task_as_it_was(options, caplog):
    async with Pool(timeout=2) as pool:
        with pytest.raises(JobTimeout):
            async with pool.slot(**options) as job:
                await forever()
        assert (now(), job.state, asyncio.current_task().cancelling()) == (2, JobState.FAILED, 0)
        await nap(20)
    assert not logged(caplog)


@pytest.mark.parametrize("then", [forever, echo])
async def test_a_block_that_cancels_its_own_job_leaves_no_cancellation_behind(then):
    pool = Pool()
    with pytest.raises(JobCancelled):
        async with pool.slot() as job:
            job.cancel()
            await then()
    assert await nap(1, job.cancelled())


@pytest.mark.parametrize("overflows", [False, True])
@pytest.mark.parametrize("whom", ["task", "job", "both"])
@pytest.mark.parametrize("after", range(1, 7))
async def test_cancelling_at_any_step_frees_the_worker(after, whom, overflows, caplog):
    async with Pool(workers=1, queue_size=1) as pool:
        for _ in range(2 * overflows):
            await pool.submit(echo, name="other")
        task = asyncio.create_task(inside(pool, forever, priority=1))
        await steps(after)
        jobs = [job for job in pool.jobs() if job.name == "slot" and whom != "task"]
        for job in jobs:
            job.cancel()
        if only_the_job := whom == "job" and bool(jobs):
            with pytest.raises(JobCancelled):
                await task
        assert task.cancel() != only_the_job
        await asyncio.wait([task])
        assert task.cancelled() != only_the_job
    assert_at_rest(pool)
    assert not logged(caplog)


async def test_the_callers_own_timeouts_stay_theirs():
    pool = Pool(timeout=1)
    with pytest.raises(TimeoutError) as caught:
        async with asyncio.timeout(0.5):
            await inside(pool, forever)
    with anyio.move_on_after(0.5) as scope:
        await inside(pool, forever)
    assert (type(caught.value), scope.cancelled_caught) == (TimeoutError, True)
    assert pool.stats().cancelled == 2


async def test_a_block_that_swallows_its_timeout_has_succeeded():
    async with Pool(timeout=1).slot() as job:
        with suppress(asyncio.CancelledError):
            await forever()
    assert (job.state, asyncio.current_task().cancelling()) == (JobState.SUCCEEDED, 0)


async def test_a_block_that_will_not_stop_loses_its_worker_but_keeps_its_task(caplog):
    pool, until = Pool(workers=1, cleanup=2), future()
    task = asyncio.create_task(inside(pool, deaf, until, timeout=1))
    await quiet()
    await pool.run(echo)
    assert (round(now()), task in asyncio.all_tasks()) == (4, True)
    assert len(logged(caplog, "stuck")) == len(logged(caplog, "abandoned")) == 1
    until.set_result(None)
    with pytest.raises(JobTimeout):
        await task
    assert task.cancelling() == 0
    assert_at_rest(pool)


async def test_a_slot_that_gets_no_worker_raises_and_never_runs():
    pool, trace = Pool(1, 1, overflow="reject", breaker=Breaker(1, give_up=0)), Trace()
    job = await pool.submit(nap, 5)
    waiting = asyncio.create_task(inside(pool, trace, expires=1))
    await quiet()
    with pytest.raises(QueueFull):
        await inside(pool, trace)
    with pytest.raises(JobExpired):
        await waiting
    await job
    with pytest.raises(ValueError, match="boom"):
        await inside(pool, boom)
    with pytest.raises(BreakerOpen):
        await inside(pool, trace)
    await pool.close()
    with pytest.raises(PoolClosed):
        await inside(pool, trace)
    assert trace.order == []


@pytest.mark.parametrize(("grace", "ends", "failures"), [(None, 4, 0), (3, 3, 1), (0, 0, 2)])
async def test_close_waits_for_slots_or_ends_them(grace, ends, failures):
    pool = Pool(workers=1)
    both = asyncio.gather(inside(pool, nap, 2), inside(pool, nap, 2), return_exceptions=True)
    await quiet()
    await pool.close(grace)
    assert (round(now()), sum(type(x) is JobCancelled for x in await both)) == (ends, failures)


async def test_slots_and_jobs_within_each_other_finish_on_one_worker():
    pool, other = Pool(workers=1, queue_size=1, key_limit=1), Pool(workers=1)

    async def descend(*ways):
        return await ways[0](descend, *ways[1:]) if ways else "bottom"

    def slot_of(pool):
        return lambda fn, *args: inside(pool, fn, *args, key="k")

    ways = slot_of(pool), slot_of(pool), pool.run, slot_of(other), pool.run, slot_of(pool)
    assert await asyncio.gather(*(descend(*ways[n:]) for n in range(3))) == ["bottom"] * 3
    assert_at_rest(pool)


async def test_a_jobs_timeout_passes_through_its_slot():
    pool = Pool()
    with pytest.raises(JobTimeout, match="'inside'"):
        await pool.options(timeout=1).run(inside, pool, forever, timeout=5)
    assert (pool.stats().failed, pool.stats().cancelled) == (1, 1)


async def test_a_block_cannot_wait_for_its_own_end():
    pool = Pool(key_order=True)
    async with pool.slot(key="k") as job:
        for wait in job, pool.join(), inside(pool, echo, key="k"):
            with pytest.raises(RuntimeError, match="its own end"):
                await wait
    assert_at_rest(pool)


async def test_a_block_gives_way_at_a_checkpoint():
    pool = Pool(workers=1)
    async with pool.slot():
        urgent = await pool.submit(nap, priority=1)
        await checkpoint()
        assert urgent.done()


@pytest.mark.parametrize("closer", [lambda call: call, asyncio.ensure_future])
async def test_closing_a_generator_frees_its_slot_from_any_task(closer):
    pool = Pool()

    async def rows():
        async with pool.slot():
            yield 1

    async with aclosing(rows()) as each:
        await anext(each)
        await closer(each.aclose())
    assert current_job() is None
    assert_at_rest(pool)


async def test_hooks_see_slots():
    pool, seen, reports = Pool(timeout=1), [], []

    @contextmanager
    def wrapper(attempt):
        try:
            yield
        except Exception as error:
            seen.append(outcome_of(error))
        else:
            seen.append("succeeded")

    pool.add_wrapper(wrapper)
    pool.add_observer(reports.append)
    calls = [inside(pool, fn) for fn in (echo, boom, forever, forever)]
    await asyncio.gather(*calls[:3], asyncio.wait_for(calls[3], 0.5), return_exceptions=True)
    assert seen == [r.outcome for r in reports] == ["succeeded", "failed", "cancelled", "timed_out"]


@pytest.mark.real_time
@pytest.mark.parametrize("whose", ["slot", "inside"])
async def test_a_thread_that_outlives_a_slot_or_the_job_around_it_keeps_a_worker(whose):
    pool, began, may_end = Pool(workers=2), threading.Event(), threading.Event()
    job = await pool.submit(inside, pool, in_thread(lambda: (began.set(), may_end.wait())))
    await asyncio.to_thread(began.wait)
    next(each for each in pool.jobs() if each.name == whose).cancel()
    with pytest.raises(JobCancelled):
        await job
    assert pool.stats().idle == 1
    may_end.set()
    await pool.close()
    assert_at_rest(pool)


def test_a_slot_that_a_closed_loop_left_is_freed_for_the_next():
    pool, loop = Pool(workers=1), loops.VirtualLoop()
    tasks = [loop.create_task(inside(pool, forever)) for _ in range(2)]
    loop.run_until_complete(quiet())
    loop.close()
    with asyncio.Runner(loop_factory=loops.VirtualLoop) as runner:
        assert runner.run(inside(pool, echo, 1)) == 1
    for task in tasks:
        task.get_coro().close()
        task._log_destroy_pending = False
    assert_at_rest(pool)


async def test_bad_input_names_the_fix():
    pool = Pool()
    for option in "retry", "unique", "context", "preemptible":
        with pytest.raises(TypeError, match=f"{option}.*use limit or run"):
            pool.slot(**{option: None})
    with pytest.raises(TypeError, match="priority must be a number"):
        await inside(pool, echo, priority="high")
    async with (slot := pool.slot()):
        with pytest.raises(RuntimeError, match="each time"):
            await slot.__aenter__()
    assert_at_rest(pool)


async def test_a_slot_in_a_job_that_is_abandoned_is_freed_too():
    until = future()
    async with Pool(cleanup=1) as pool:
        job = await pool.options(timeout=1).submit(inside, pool, inside, pool, deaf, until)
    assert (now(), type(job.exception())) == (3, JobTimeout)
    assert_at_rest(pool)
    until.set_exception(asyncio.CancelledError())
    await quiet()


async def test_a_slots_timeout_does_not_cut_short_the_clean_up_of_its_job():
    pool, cleaned = Pool(timeout=10), []

    async def job():
        await nap(1)
        async with pool.slot():
            try:
                await forever()
            finally:
                cleaned.append(await nap(5, "whole"))

    with pytest.raises(JobTimeout):
        await pool.run(job)
    assert cleaned == ["whole"]


async def test_a_job_that_is_submitted_in_a_slot_parks_no_job_around_it():
    pool, other, trace = Pool(workers=1), Pool(), Trace()

    async def job():
        async with other.slot():
            await other.submit(pool.run, trace)
        await trace()

    await pool.run(job)
    await other.close()
    assert trace.peak == 1
