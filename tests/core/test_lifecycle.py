"""Pausing, resizing, joining and closing."""

import asyncio
import gc
import itertools
import threading
import weakref
from contextlib import closing
from functools import partial

import anyio
import pytest

from asyncpool import (
    JobCancelled,
    JobState,
    JobTimeout,
    Pool,
    PoolClosed,
    Rate,
    Retry,
    checkpoint,
    in_thread,
)
from tests import loops
from tests.helpers import (
    Trace,
    assert_at_rest,
    assert_no_tasks,
    boom,
    echo,
    forever,
    logged,
    nap,
    now,
    quiet,
    script,
    steps,
)


async def slow_to_stop(log):
    try:
        await forever()
    finally:
        await asyncio.sleep(2)
        log.append("cleaned up")


def test_a_pool_needs_no_loop_until_it_is_used_and_then_keeps_to_one():
    pool = Pool()
    pool.pause()
    pool.resize(3)
    pool.resume()
    assert (pool.stats().workers, pool.jobs()) == (3, [])
    assert repr(pool) == "<Pool 'default' running=0/3 unfinished=0>"
    with pytest.raises(RuntimeError, match="running event loop"):
        pool.submit_nowait(echo)
    with asyncio.Runner() as still_open:
        assert still_open.run(pool.run(echo, 1)) == 1
        with pytest.raises(RuntimeError, match="another thread or event loop"):
            asyncio.run(pool.run(echo, 1))


@pytest.mark.parametrize("loop", loops.VIRTUAL)
@pytest.mark.parametrize("cancels_tasks", [True, False])
def test_an_idle_pool_moves_on_from_a_loop_that_has_closed(loop, cancels_tasks):
    async def use():
        with pytest.raises(JobTimeout):
            await pool.run(forever, key="k")
        return await pool.map(echo, [1, 2])

    pool = Pool(timeout=1, key_rate=Rate(1, per=5))
    for workers in 1, 2, 3:
        pool.resize(workers)
        if cancels_tasks:
            with asyncio.Runner(loop_factory=loops.VIRTUAL[loop]) as runner:
                assert runner.run(use()) == [1, 2]
        else:
            with closing(loops.VIRTUAL[loop]()) as bare:
                assert bare.run_until_complete(use()) == [1, 2]
    assert (pool.stats().submitted, pool.closed) == (9, False)
    asyncio.run(pool.close())


@pytest.mark.parametrize("loop", loops.VIRTUAL)
@pytest.mark.parametrize("cancels_tasks", [True, False])
@pytest.mark.parametrize("how", ["submit", "resize", "jobs"])
def test_a_pool_outlives_a_loop_that_ends_with_jobs_unfinished(loop, cancels_tasks, how, caplog):
    async def parent():
        await pool.run(forever, key="child")

    async def steps_aside():
        pool.pause(100)
        await checkpoint()

    async def leave_work():
        jobs.extend([await pool.submit(fn, key="k") for fn in (forever, echo)])
        jobs.extend([await pool.submit(fn, unique=fn.__name__) for fn in (parent, boom)])
        await quiet()
        jobs.extend([await pool.submit(steps_aside), await pool.submit(echo, delay=50)])
        await quiet()
        blocked.append(asyncio.create_task(pool.submit(echo)))
        await quiet()
        assert pool.stats().blocked == 1

    async def use():
        pool.resume()
        trace = Trace()
        await pool.for_each(trace, range(8), key=lambda n: n or "k", unique=lambda n: n or "parent")
        assert (trace.peak, await pool.run(echo, 1)) == (4, 1)

    done, jobs, blocked = [], [], []
    pool = Pool(4, 4, key_limit=1, retry=Retry(backoff=50), on_done=done.append)
    for _ in range(2):
        if cancels_tasks:
            with asyncio.Runner(loop_factory=loops.VIRTUAL[loop]) as runner:
                runner.run(leave_work())
        else:
            with closing(loops.VIRTUAL[loop]()) as bare:
                bare.run_until_complete(leave_work())
                blocked[-1]._log_destroy_pending = False
        assert not pool.closed
        if how == "resize":
            pool.resize(4)
        elif how == "jobs":
            assert pool.jobs() == []
        with asyncio.Runner(loop_factory=loops.VIRTUAL[loop]) as runner:
            runner.run(use())
        blocked.clear()
        gc.collect()
        assert all(job.cancelled() and done.count(job) == 1 for job in jobs)
        assert_at_rest(pool)
    assert len(logged(caplog, "jobs were cancelled")) == 2


def test_a_pool_that_was_closed_stays_so_on_the_next_loop():
    async def interrupted():
        async with pool:
            await pool.run(forever)

    async def main():
        tasks.append(asyncio.create_task(interrupted()))
        await steps(9)

    pool, tasks = Pool(), []
    asyncio.run(main())
    assert pool.closed
    with pytest.raises(PoolClosed):
        asyncio.run(pool.run(echo))


def test_a_stream_that_was_left_on_a_closed_loop_does_not_harm_the_next():
    result = script("""
        import asyncio, os, asyncpool

        pool, loop = asyncpool.Pool(2), asyncio.new_event_loop()
        left = loop.create_task(pool.for_each(asyncio.sleep, [600] * 50))
        loop.run_until_complete(asyncio.sleep(0.01))
        loop.close()
        print(asyncio.run(pool.run(asyncio.sleep, 0.01, "next")), pool.closed, flush=True)
        os._exit(0)
    """)
    assert result.stdout == "next False\n"


def test_a_pool_keeps_no_loop_that_it_has_left():
    pool, left = Pool(), weakref.WeakSet()
    for _ in range(3):
        with closing(asyncio.new_event_loop()) as loop:
            left.add(loop)
            loop.run_until_complete(pool.run(echo))
    asyncio.run(pool.close())
    del loop
    gc.collect()
    assert not left


def test_a_thread_that_outlives_its_loop_does_not_keep_its_worker():
    async def main():
        await pool.submit(in_thread(lambda: (started.set(), release.wait(60))))
        await asyncio.to_thread(started.wait)

    pool, started, release = Pool(1), threading.Event(), threading.Event()
    asyncio.run(main())
    assert asyncio.run(pool.run(in_thread(int), "1")) == 1
    release.set()


@pytest.mark.real_time
async def test_use_from_another_thread_is_refused():
    async with Pool() as pool:
        job = await pool.submit(forever)
        for call in (lambda: pool.submit_nowait(echo), job.cancel, pool.pause, pool.jobs):
            with pytest.raises(RuntimeError, match="another thread"):
                await asyncio.to_thread(call)
        assert (await asyncio.to_thread(pool.stats)).submitted == 1
        job.cancel()


async def test_a_pool_that_is_never_closed_leaves_no_task_and_still_works():
    pool = Pool()
    for _ in range(2):
        assert await pool.run(echo, 1) == 1
        await asyncio.sleep(2)
        assert_no_tasks()


@pytest.mark.parametrize("loop_steps", range(5))
async def test_work_that_arrives_as_the_dispatcher_retires(loop_steps):
    pool = Pool()
    await pool.run(echo)
    await asyncio.sleep(1)
    await steps(loop_steps)
    assert await pool.run(echo, 2) == 2
    await pool.close()
    assert_no_tasks()


async def test_join_waits_for_delays_and_retries_and_leaves_the_pool_open():
    async with Pool() as pool:
        await pool.join()
        job = await pool.submit(boom, delay=1, retry=Retry(2, backoff=2, jitter=False))
        await pool.join()
        assert (now(), type(job.exception())) == (3, ValueError)
        assert await pool.run(echo, 1) == 1


async def test_resize_acts_at_once_and_interrupts_nothing():
    trace = Trace()
    async with Pool(1) as pool:
        for _ in range(5):
            await pool.submit(trace, None, 4)
        await asyncio.sleep(1)
        pool.resize(3)
        await asyncio.sleep(1)
        pool.resize(1)
    assert trace.times == [0, 1, 1, 5, 9]


async def test_pauses():
    trace = Trace()
    async with Pool() as pool:
        pool.pause(5)
        pool.pause(2)
        await pool.run(trace)
        pool.pause()
        pool.pause(1)
        await pool.submit(trace)
        await asyncio.sleep(10)
        assert pool.stats().lanes["default"].paused
        pool.resume()
    assert trace.times == [5, 16]


async def test_close_lifts_pauses_drains_and_refuses():
    pool = Pool(1, 1)
    pool.pause()
    job = await pool.submit(nap, 1, "done", key="k")
    pool.pause(key="k")
    pool.lanes["default"].pause(100)
    blocked = asyncio.create_task(pool.submit(echo))
    await quiet()
    closer = asyncio.create_task(pool.close())
    with pytest.raises(PoolClosed):
        await blocked
    for pause in pool.pause, partial(pool.pause, key="k"), pool.lanes["default"].pause:
        with pytest.raises(PoolClosed, match=r"timed pauses.*pool\.join\(\)"):
            pause()
    await closer
    assert (job.result(), pool.closed, round(now())) == ("done", True, 1)
    with pytest.raises(PoolClosed):
        await pool.submit(echo)
    with pytest.raises(PoolClosed):
        await pool.__aenter__()
    await pool.close()
    assert_no_tasks()


@pytest.mark.parametrize("key", [None, "k"])
async def test_close_keeps_a_timed_pause_that_a_job_asked_for(key):
    async def told_to_wait():
        pool.pause(5, key=key)

    async with Pool() as pool:
        await pool.run(told_to_wait)
        pool.pause(key=key)
        job = await pool.submit(echo, key=key)
    assert job.started_at == 5


async def test_grace_cancels_what_is_left_and_a_later_close_shortens_it():
    pool = Pool(1)
    quick, stuck, queued = [await pool.submit(fn) for fn in (nap, forever, echo)]
    first = asyncio.create_task(pool.close(100))
    await asyncio.gather(first, pool.close(3), pool.close(50))
    assert now() == 3
    assert (quick.state, stuck.cancelled(), queued.cancelled()) == (JobState.SUCCEEDED, True, True)
    with pytest.raises(JobCancelled, match="pool closed"):
        await stuck


async def test_close_without_draining_lets_running_jobs_finish_but_not_retry():
    pool = Pool(2, retry=Retry())
    running, failing = await pool.submit(nap, 2, "x"), await pool.submit(boom, "no", 1)
    queued = await pool.submit(echo)
    await quiet()
    await pool.close(drain=False)
    assert (running.result(), queued.cancelled(), queued.attempts) == ("x", True, 0)
    assert (failing.cancelled(), failing.attempts) == (True, 1)
    assert type(failing.exception().__cause__) is ValueError


@pytest.mark.parametrize(("grace", "finished"), [(0, False), (5, True), (None, True)])
@pytest.mark.parametrize("by_scope", [False, True])
async def test_leaving_by_an_exception_or_a_scope_uses_the_pools_grace(grace, finished, by_scope):
    with pytest.raises(TimeoutError), anyio.fail_after(1):
        async with Pool(1, grace=grace) as pool:
            running, queued = await pool.submit(nap, 3), await pool.submit(echo)
            await asyncio.sleep(9 if by_scope else 1 / 2)
            raise TimeoutError
    assert (running.cancelled(), queued.cancelled()) == (not finished, True)
    assert_no_tasks()


async def test_cancelling_close_again_and_again_never_cuts_a_clean_up_short():
    log, pool = [], Pool()
    job = await pool.submit(slow_to_stop, log)
    closer = asyncio.create_task(pool.close())
    for _ in range(3):
        await asyncio.sleep(0.5)
        closer.cancel()
    with pytest.raises(asyncio.CancelledError):
        await closer
    assert (log, job.cancelled(), now()) == (["cleaned up"], True, 2.5)
    assert_no_tasks()


async def test_an_anyio_scope_cancels_close_without_spinning():
    log, pool = [], Pool()
    await pool.submit(slow_to_stop, log)
    with anyio.move_on_after(1) as scope:
        await pool.close()  # a spin would stop the virtual clock
    assert (scope.cancelled_caught, log, now()) == (True, ["cleaned up"], 3)


@pytest.mark.parametrize("loop_steps", [0, 1, 5])
@pytest.mark.parametrize("everything", [False, True])
async def test_a_cancelled_dispatcher_settles_every_job(loop_steps, everything):
    log, pool = [], Pool(1)
    jobs = [pool.submit_nowait(slow_to_stop, log), pool.submit_nowait(echo)]
    await steps(loop_steps)
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        if everything or task.get_name() == "asyncpool":
            task.cancel()
    await pool.join()
    assert all(job.cancelled() for job in jobs)
    # The first step makes the job's task, which begins then if it is eager, and else in the next.
    is_eager = asyncio.get_running_loop().get_task_factory() is not None
    has_begun = loop_steps > (1 if everything and not is_eager else 0)
    assert log == ["cleaned up"] * has_begun
    with pytest.raises(PoolClosed):
        pool.submit_nowait(echo)
    await pool.close()
    assert_no_tasks()


async def test_a_task_factory_that_raises_fails_only_the_job():
    loop = asyncio.get_running_loop()
    async with Pool(1) as pool:
        await pool.run(echo)
        factory = loop.get_task_factory()
        loop.set_task_factory(lambda *args, **kwargs: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            await pool.run(echo)
        loop.set_task_factory(factory)
        assert await pool.run(echo, 1) == 1


ACTIONS = {
    "cancel first": lambda pool, jobs: jobs[0].cancel(),
    "cancel last": lambda pool, jobs: jobs[2].cancel(),
    "grow": lambda pool, jobs: pool.resize(2),
    "pause": lambda pool, jobs: pool.pause(1),
    "close": lambda pool, jobs: asyncio.create_task(pool.close(drain=False)),
    "abort": lambda pool, jobs: asyncio.create_task(pool.close(0)),
}


@pytest.mark.parametrize(
    "names", list(itertools.combinations_with_replacement(ACTIONS, 2)), ids=" & ".join
)
async def test_two_actions_at_every_loop_step_of_three_jobs(names):
    for first_at, gap in itertools.product(range(16), range(4)):
        done = []
        async with Pool(1, on_done=done.append, retry=Retry(2, backoff=0)) as pool:
            jobs = [
                pool.submit_nowait(steps, 1),
                pool.submit_nowait(boom),
                pool.submit_nowait(forever, timeout=1),
            ]
            results = []
            for wait, name in zip((first_at, gap), names, strict=True):
                await steps(wait)
                results.append(ACTIONS[name](pool, jobs))
        await asyncio.gather(*filter(asyncio.isfuture, results))
        assert sorted(map(id, done)) == sorted(map(id, jobs))
        assert_at_rest(pool)
        assert_no_tasks()
