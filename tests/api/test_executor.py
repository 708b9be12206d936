"""A pool from synchronous code."""

import asyncio
import itertools
import queue
import signal
import threading
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor, as_completed, wait
from contextlib import suppress
from contextvars import ContextVar

import pytest

from asyncpool import JobCancelled, JobTimeout, Pool, PoolClosed, QueueFull, in_thread
from tests.helpers import assert_at_rest, boom, echo, forever, logged, nap, script, steps

USER = ContextVar("user")


async def add(a, b=0, *, name=""):
    return a + b, name, USER.get(None)


class Gate:
    """A job that runs until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    async def __call__(self):
        self.reached.set()
        while not self.opened.is_set():
            await asyncio.sleep(0.001)


def test_it_runs_a_loop_in_a_thread_and_closes_the_pool(caplog):
    pool, threads = Pool(), threading.active_count()
    USER.set("ann")
    with pool.executor() as executor:
        assert isinstance(executor, Executor)
        assert executor.submit(add, 1, b=2, name="n").result() == (3, "n", "ann")
        with ThreadPoolExecutor(8) as callers:
            sums = callers.map(lambda n: executor.submit(add, n, n).result()[0], range(50))
            assert list(sums) == list(range(0, 100, 2))
        slow, failed = executor.submit(nap, 0.05, "slow"), executor.submit(boom)
        late = executor.options(timeout=0.01).options(priority=1).submit(forever)
    assert (slow.result(0), type(late.exception(0))) == ("slow", JobTimeout)
    with pytest.raises(ValueError, match="boom"):
        failed.result()
    assert (pool.closed, threading.active_count(), logged(caplog)) == (True, threads, [])
    with pytest.raises(RuntimeError, match="shut down"):
        executor.submit(echo)
    with pytest.raises(PoolClosed):
        pool.executor()


def test_a_failure_that_nobody_reads_is_logged(caplog):
    with Pool().executor() as executor:
        wait([executor.submit(boom)])
    assert [record.exc_info[0] for record in logged(caplog)] == [ValueError]


def test_cancelling_a_future_cancels_its_job_and_wakes_its_waiters():
    pool, gate = Pool(1), Gate()
    with pool.executor() as executor:
        running, waiting = executor.submit(gate), executor.submit(echo)
        gate.reached.wait()
        assert (running.running(), waiting.running()) == (True, False)
        assert waiting.cancel() and running.cancel()
        assert set(as_completed([running, waiting], 60)) == {running, waiting}
        with pytest.raises(CancelledError):
            running.result()
    assert pool.stats().cancelled == 2


def test_cancelling_one_of_two_futures_for_a_shared_job_leaves_it_running():
    gate = Gate()
    with Pool().executor() as executor:
        first, second = (executor.options(unique="x").submit(gate) for _ in range(2))
        first.cancel()
        wait([first])
        gate.opened.set()
        assert second.result() is None


def test_submit_waits_for_room_or_is_refused():
    gate = Gate()
    with Pool(1, 1).executor() as executor, ThreadPoolExecutor(1) as thread:
        executor.submit(gate), gate.reached.wait(), executor.submit(echo)
        blocked = thread.submit(executor.submit, echo, 3)
        assert not wait([blocked], 0.05).done
        gate.opened.set()
        assert blocked.result().result() == 3
    with Pool(1, 1, overflow="reject").executor() as executor:
        futures = [executor.submit(forever), executor.submit(forever)]
        with pytest.raises(QueueFull):
            executor.submit(echo)
        for each in futures:
            each.cancel()
        assert list(executor.map(echo, range(9))) == list(range(9))


def test_shutdown_can_cancel_what_has_not_started():
    gate, executor = Gate(), Pool(1).executor()
    running, waiting = executor.submit(gate), executor.submit(echo)
    gate.reached.wait()
    executor.shutdown(wait=False, cancel_futures=True)
    gate.opened.set()
    executor.shutdown()
    assert (running.result(0), waiting.cancelled()) == (None, True)


def test_map_is_lazy_and_in_order():
    def then_fails():
        yield from range(3)
        raise KeyError

    pool, numbers = Pool(2), itertools.count()
    with pool.executor() as executor:
        results = executor.map(add, numbers, itertools.repeat(1))
        assert [next(results)[0] for _ in range(3)] == [1, 2, 3]
        assert next(numbers) <= 7
        del results
        seen = []
        with pytest.raises(KeyError):
            seen.extend(executor.map(echo, then_fails()))
        assert seen == [0, 1, 2]
        with pytest.raises(TimeoutError):
            list(executor.map(nap, [0, 600, 600], timeout=0.05))
        with pytest.warns(RuntimeWarning, match="never read"):
            executor.map(echo, range(9), buffersize=1)
        few = executor.map(echo, range(3))
    assert list(few) == [0, 1, 2]
    assert_at_rest(pool)


def test_map_submits_each_item_of_an_input_that_blocks_as_it_comes():
    async def follow(number):
        links.put(number + 1 if number < 5 else None)
        return number

    (links := queue.Queue()).put(0)
    with Pool().executor() as executor:
        items = iter(lambda: links.get(timeout=30), None)
        assert list(executor.map(follow, items)) == list(range(6))


@pytest.mark.parametrize("kind", [list, iter])
def test_map_keeps_its_order_through_a_full_queue(kind):
    with Pool(2, 1).executor() as executor:
        assert list(executor.map(echo, kind(range(900)), buffersize=600)) == list(range(900))


def test_an_error_of_maps_input_that_is_never_reached_is_logged(caplog):
    with Pool().executor() as executor:
        for _ in executor.map(echo, (1 / number for number in (2, 1, 0))):
            break
    assert [record.exc_info[0] for record in logged(caplog)] == [ZeroDivisionError]


def test_maps_timeout_holds_while_the_loop_is_blocked():
    async def block():
        started.set()
        release.wait(60)

    started, release = threading.Event(), threading.Event()
    with (pool := Pool()).executor() as executor:
        executor.submit(block)
        started.wait(60)
        with pytest.raises(TimeoutError):
            executor.map(echo, [1], timeout=0.01)
        release.set()
    assert pool.stats().submitted == 1


@pytest.mark.real_time
@pytest.mark.parametrize("loop_steps", range(6))
async def test_no_job_of_a_batch_starts_after_a_shutdown_that_cancels(loop_steps):
    def read():
        with suppress(PoolClosed, CancelledError):
            list(executor.map(job, range(3000), buffersize=3000))

    async def job(number):
        started.append(number)

    started = []
    async with Pool(1, 1) as pool:
        executor = pool.executor()
        reader = asyncio.ensure_future(asyncio.to_thread(read))
        while not started:
            await asyncio.sleep(0)
        await steps(loop_steps)
        executor.shutdown(wait=False, cancel_futures=True)
        before = len(started)
        await reader
    assert len(started) <= before + 2  # one that has its worker, and one that is being admitted


def test_misuse_is_named():
    with Pool().executor() as executor:
        with pytest.raises(TypeError, match="unknown option 'timout'"):
            executor.options(timout=1)
        with pytest.raises(TypeError, match=r"not submit\(echo\(arg\)\)"):
            executor.submit(echo())
        with pytest.raises(TypeError, match="in_thread"):
            executor.submit(len, "plain").result()
        with pytest.raises(TypeError, match="not iterable"):
            executor.map(echo, 1)
        with pytest.raises(TypeError, match="same for every item"):
            executor.options(key=len).map(echo, "a")


@pytest.mark.real_time
async def test_it_uses_the_pools_own_loop_and_never_blocks_that():
    async def running_loop():
        return asyncio.get_running_loop()

    def from_a_thread():
        with pool.executor() as executor:
            return executor.submit(running_loop).result()

    async with Pool() as pool:
        assert await asyncio.to_thread(from_a_thread) is asyncio.get_running_loop()
        executor = pool.executor()
        future = executor.submit(nap, 0.01, "done")
        for blocking in future.result, executor.shutdown, lambda: list(executor.map(echo, [1])):
            with pytest.raises(RuntimeError, match="would block the pool's own event loop"):
                blocking()
        assert await asyncio.wrap_future(future) == future.result() == "done"
        cut_short = executor.submit(forever)
        await pool.close(0)
    with pytest.raises(JobCancelled, match="pool closed"):
        await asyncio.wrap_future(cut_short)


@pytest.mark.real_time
async def test_a_thread_job_can_wait_for_its_own_pool():
    async with Pool(1) as pool:
        executor = pool.executor()
        assert await pool.run(in_thread(lambda: executor.submit(echo, 1).result())) == 1
        assert await pool.run(lambda: asyncio.wrap_future(executor.submit(echo, 2))) == 2


@pytest.mark.real_time
async def test_a_wait_for_room_ends_with_maps_timeout_or_a_shutdown():
    async with Pool(1, 1) as pool:
        executor, jobs = pool.executor(), [await pool.submit(forever) for _ in range(2)]
        with pytest.raises(TimeoutError):
            await asyncio.to_thread(executor.map, echo, [1], timeout=0.05)
        await asyncio.sleep(0.01)
        blocked = asyncio.ensure_future(asyncio.to_thread(executor.submit, echo))
        while not pool.stats().blocked:
            await asyncio.sleep(0.001)
        await asyncio.to_thread(executor.shutdown, cancel_futures=True)
        with pytest.raises(PoolClosed, match="shut down"):
            await blocked
        for job in jobs:
            job.cancel()
    assert pool.stats().submitted == 2


def test_a_forked_process_does_not_wait_for_its_parents_executor():
    source = """
        import asyncpool, multiprocessing, warnings
        warnings.simplefilter("ignore")
        with asyncpool.Pool().executor():
            (child := multiprocessing.get_context("fork").Process(target=int)).start()
            child.join()
    """
    assert script(source).returncode == 0


def test_a_loop_that_does_not_run_is_named():
    with asyncio.Runner() as runner:
        runner.run((pool := Pool()).__aenter__())
        with pytest.raises(RuntimeError, match="not running"):
            pool.executor().submit(echo)


PROGRAM = """
    import asyncio, os, signal, sys, asyncpool
    async def job(seconds):
        try:
            await asyncio.sleep(0.1)
            if seconds: os.kill(os.getpid(), signal.SIGINT)
            await asyncio.sleep(seconds)
            print("finished")
        finally:
            await asyncpool.in_thread(print)("cleaned")
    executor = asyncpool.Pool(1, 1).executor()
    if sys.argv[1] == "forgotten":
        executor.submit(job, 0)
    else:
        with executor:
            future = executor.submit(job, 600)
            if sys.argv[1] == "result": future.result()
            while sys.argv[1] == "submit": executor.submit(job, 600)
"""


@pytest.mark.parametrize("waiting_in", ["result", "submit", "shutdown"])
def test_ctrl_c_cancels_the_jobs_and_lets_them_clean_up(waiting_in):
    result = script(PROGRAM, waiting_in)
    assert (result.stdout, result.returncode) == ("cleaned\n", -signal.SIGINT)


def test_an_executor_that_is_never_shut_down_finishes_its_jobs_at_exit():
    result = script(PROGRAM, "forgotten")
    assert (result.stdout, result.stderr) == ("finished\ncleaned\n", "")
