"""`in_thread`. CI also runs this file on the oldest anyio that we declare."""

import asyncio
import threading
import time
from contextvars import ContextVar
from functools import partial

import anyio
import pytest

from asyncpool import (
    JobCancelled,
    JobState,
    JobTimeout,
    Pool,
    Retry,
    current_job,
    in_thread,
)
from asyncpool._adapters import threads
from tests.helpers import assert_at_rest, assert_no_tasks, echo, logged

pytestmark = pytest.mark.real_time


async def test_only_the_pool_limits_threads():
    barrier = threading.Barrier(60, timeout=60)
    async with Pool(60) as pool:
        arrivals = await asyncio.gather(*(pool.run(in_thread(barrier.wait)) for _ in range(60)))
        job = await pool.submit(in_thread(current_job))
        assert (await job, job.name) == (job, "current_job")
    assert sorted(arrivals) == list(range(60))


class Blocker:
    """A function for a thread, which goes on once it is released."""

    def __init__(self, error=None):
        self.started, self.release = threading.Event(), threading.Event()
        self.calls, self.error = 0, error

    def __call__(self):
        self.calls += 1
        self.started.set()
        self.release.wait(60)
        if self.error is not None:
            raise self.error
        return "late"

    async def until_started(self):
        while not self.started.is_set():
            await asyncio.sleep(0.001)


async def more_follows(block):
    await in_thread(block)()
    raise AssertionError("the cancellation was swallowed")


@pytest.mark.parametrize("ending", [JobCancelled, JobTimeout])
@pytest.mark.parametrize("is_whole_job", [True, False])
@pytest.mark.parametrize("error", [None, KeyError])
async def test_a_job_ends_at_once_and_its_thread_keeps_the_worker(
    ending, is_whole_job, error, caplog
):
    block = Blocker(error)
    fn = in_thread(block) if is_whole_job else partial(more_follows, block)
    async with Pool(2, key_limit=1) as pool:
        job = await pool.submit(fn, key="k", timeout=0.3 if ending is JobTimeout else None)
        following = await pool.submit(echo, key="k")
        await block.until_started()
        if ending is JobCancelled:
            job.cancel()
        with pytest.raises(ending):
            await job
        await asyncio.sleep(0.02)
        stats = pool.stats()
        assert (following.started_at, stats.running, stats.idle) == (None, 0, 1)
        block.release.set()
    assert [record.exc_info[0] for record in logged(caplog)] == ([error] if error else [])
    assert_at_rest(pool)


@pytest.mark.parametrize(
    ("is_whole_job", "error", "calls", "outcome"),
    [(True, None, 1, type(None)), (True, KeyError, 1, KeyError), (False, None, 2, AssertionError)],
)
async def test_a_retry_waits_for_the_thread_whose_outcome_wins(is_whole_job, error, calls, outcome):
    block, asked = Blocker(error), []
    fn = in_thread(block) if is_whole_job else partial(more_follows, block)
    retry = Retry(2, on=JobTimeout, backoff=lambda *_: asked.append(None) or 0)
    async with Pool(timeout=0.3, retry=retry) as pool:
        job = await pool.submit(fn)
        await block.until_started()
        await asyncio.sleep(0.4)
        assert (job.state, block.calls) == (JobState.RUNNING, 1)
        block.release.set()
    assert (type(job.exception()), block.calls, len(asked)) == (outcome, calls, 1)


@pytest.mark.parametrize(("timeout", "outcome"), [(None, type(None)), (0.5, JobTimeout)])
async def test_a_preempted_thread_runs_on_and_is_not_run_again(timeout, outcome):
    block = Blocker()
    async with Pool(1, cleanup=0.01) as pool:
        job = await pool.submit(in_thread(block), preemptible=True, timeout=timeout)
        await block.until_started()
        await pool.submit(echo, priority=1)
        await asyncio.wait([job], timeout=1.2)
        block.release.set()
    assert (type(job.exception()), block.calls) == (outcome, 1)


async def test_a_thread_that_has_outlived_its_job_can_still_use_the_pool():
    def calls_back():
        block()
        got.append(asyncio.run_coroutine_threadsafe(pool.run(echo, 1), loop).result(60))

    block, got, loop = Blocker(), [], asyncio.get_running_loop()
    async with Pool(1) as pool:
        job = await pool.submit(in_thread(calls_back))
        await block.until_started()
        job.cancel()
        await asyncio.wait([job])
        block.release.set()
        await pool.run(echo)
    assert got == [1]


async def test_close_has_an_end_when_the_dispatcher_stopped_long_after_a_thread_got_stuck():
    block, pool = Blocker(), Pool(2, cleanup=0.01)
    job, _ = await pool.submit(in_thread(block)), await pool.submit(asyncio.sleep, 60)
    await block.until_started()
    job.cancel()
    await asyncio.sleep(1.1)
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()
    await pool.join()
    await asyncio.wait_for(pool.close(), 30)
    block.release.set()
    assert_at_rest(pool)


@pytest.mark.parametrize("ending", [JobCancelled, JobTimeout])
async def test_the_wait_before_a_retry_has_an_end(ending):
    block = Blocker()
    async with Pool(timeout=0.2, retry=Retry(), cleanup=0.2) as pool:
        job = await pool.submit(in_thread(block))
        await block.until_started()
        if ending is JobCancelled:
            await asyncio.sleep(0.25)
            job.cancel()
        with pytest.raises(ending):
            await job
        assert pool.stats().idle == 99
        block.release.set()
    assert block.calls == 1
    assert_at_rest(pool)


@pytest.mark.parametrize("pause", [0, 1.3])
async def test_close_gives_up_on_a_thread_and_runs_what_waited_behind_it(pause, caplog):
    block = Blocker()
    async with Pool(1, cleanup=0.05) as pool:
        job, following = await pool.submit(in_thread(block)), await pool.submit(echo, 1)
        await block.until_started()
        job.cancel()
        await asyncio.sleep(pause)
        assert not following.done()
    block.release.set()
    assert following.result() == 1
    events = ["thread has outlived its job"] * (pause > 0) + ["pool closes while a thread is stuck"]
    for event, record in zip(events, logged(caplog), strict=True):
        assert event in record.getMessage()
        assert "self.release.wait(60)" in record.getMessage()
    assert_at_rest(pool)


async def test_a_call_that_the_pool_did_not_cancel_waits_for_its_thread():
    async def job():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.05):
                await in_thread(block)()
        return block.release.is_set()

    block = Blocker()
    asyncio.get_running_loop().call_later(0.2, block.release.set)
    async with Pool() as pool:
        assert await pool.run(job)


async def test_a_thread_can_notice_its_timeout():
    def poll():
        while True:
            anyio.from_thread.check_cancelled()
            time.sleep(0.001)

    async with Pool() as pool:
        with pytest.raises(JobTimeout):
            await pool.run(in_thread(poll), timeout=0.05)
        with pytest.raises(RuntimeError, match="StopIteration"):
            await pool.run(in_thread(next), iter(()))


def test_misuse_is_named():
    with pytest.raises(TypeError, match="async already"):
        in_thread(echo)
    with pytest.raises(TypeError, match="takes a function"):
        in_thread(len("called too soon"))


@pytest.mark.parametrize("in_a_pool", [True, False])
async def test_calls_share_no_context_or_cancellation_and_leave_no_task(in_a_pool):
    def call(block=None):
        seen = variable.get(None)
        variable.set("left over")
        if block is not None:
            block()
        anyio.from_thread.check_cancelled()
        return seen

    variable, block = ContextVar("variable"), Blocker()
    async with Pool(1) as pool:
        run = partial(pool.run, in_thread(call)) if in_a_pool else in_thread(call)
        assert [await run(), await run()] == [None, None]
        cancelled = asyncio.create_task(run(block))
        await block.until_started()
        cancelled.cancel()
        await asyncio.sleep(0.01)
        block.release.set()
        assert [await run(), await run()] == [None, None]
        await asyncio.wait([cancelled])
    assert_no_tasks()


async def test_a_timeout_reaches_a_coroutine_that_the_thread_waits_for(caplog):
    async with Pool(1) as pool:
        await pool.run(in_thread(int))
        with pytest.raises(JobTimeout):
            await pool.run(in_thread(anyio.from_thread.run), asyncio.sleep, 600, timeout=0.3)
        assert await asyncio.wait_for(pool.run(echo, 1), 30) == 1


def test_a_thread_can_run_a_loop_of_its_own_under_anyio():
    async def main():
        async with Pool() as pool:
            return [await pool.run(in_thread(anyio.run), echo, n) for n in range(2)]

    assert anyio.run(main) == [0, 1]


async def test_a_thread_that_cannot_start_fails_its_job(monkeypatch):
    async def refuse(*_, **__):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(anyio.to_thread, "run_sync", refuse)
    async with Pool() as pool:
        with pytest.raises(RuntimeError, match="can't start"):
            await pool.run(in_thread(int))


async def test_a_busy_pool_lets_go_of_a_thread_that_it_does_not_use(monkeypatch):
    monkeypatch.setattr(threads, "MAX_IDLE", 0.01)
    async with Pool() as pool:
        busy = await pool.submit(asyncio.sleep, 600)
        await pool.run(in_thread(int))
        async with asyncio.timeout(30):
            while any(task.get_name() == "asyncpool thread" for task in asyncio.all_tasks()):
                await asyncio.sleep(0.01)
        busy.cancel()


async def test_a_call_runs_though_all_other_tasks_are_cancelled_as_it_starts():
    def cancel_others():
        for task in asyncio.all_tasks() - {me}:
            task.cancel()

    me = asyncio.current_task()
    asyncio.get_running_loop().call_soon(cancel_others)
    assert await in_thread(int)("1") == 1


async def test_a_program_can_gather_all_its_tasks():
    pool = Pool()
    await pool.run(in_thread(int))
    others = asyncio.all_tasks() - {asyncio.current_task()}
    await pool.close()
    assert await asyncio.gather(*others) == [None, None]  # the dispatcher's and the thread's
