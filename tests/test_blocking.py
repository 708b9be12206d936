"""`in_thread` and `in_process`. CI also runs this file on the oldest anyio that we declare."""

import asyncio
import os
import signal
import sys
import threading
import time
from pathlib import Path

import anyio
import pytest

from asyncpool import JobCancelled, JobTimeout, Pool, current_job, in_process, in_thread
from tests.helpers import echo

pytestmark = pytest.mark.real_time


async def test_only_the_pool_limits_threads():
    barrier = threading.Barrier(60, timeout=60)
    async with Pool(60) as pool:
        arrivals = await asyncio.gather(*(pool.run(in_thread(barrier.wait)) for _ in range(60)))
        job = await pool.submit(in_thread(current_job))
        assert (await job, job.name) == (job, "current_job")
    assert sorted(arrivals) == list(range(60))


@pytest.mark.parametrize("outcome", [KeyError, JobCancelled, type(None)])
async def test_a_cancelled_thread_holds_its_worker_until_it_returns(outcome):
    started, release = threading.Event(), threading.Event()

    def block():
        started.set()
        release.wait(60)
        if outcome is KeyError:
            raise KeyError

    async def more_follows():
        await in_thread(block)()
        raise AssertionError("the cancellation was swallowed")

    fn = more_follows if outcome is JobCancelled else in_thread(block)

    async with Pool(1) as pool:
        job, following = await pool.submit(fn), await pool.submit(echo)
        await asyncio.to_thread(started.wait)
        job.cancel()
        await asyncio.wait([job], timeout=0.05)
        assert (job.done(), following.started_at) == (False, None)
        release.set()
    assert type(job.exception()) is outcome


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


def spin_until_both_have_come(folder):
    Path(folder, str(os.getpid())).touch()
    while len(os.listdir(folder)) < 2:
        pass
    return os.getpid()


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
async def test_two_cpu_bound_jobs_run_at_once_in_two_processes(tmp_path):
    async with Pool(timeout=60) as pool:
        spin = in_process(spin_until_both_have_come)
        pids = await asyncio.gather(pool.run(spin, tmp_path), pool.run(spin, tmp_path))
    assert len({*pids, os.getpid()}) == 3


async def test_a_cancelled_process_is_killed(tmp_path):
    async with Pool() as pool:
        job = await pool.submit(in_process(spin_until_both_have_come), tmp_path)
        while not (pids := os.listdir(tmp_path)):
            await asyncio.sleep(0.01)
        job.cancel()
    assert job.cancelled()
    with pytest.raises(ProcessLookupError):
        os.kill(int(pids[0]), 0)


@in_process
def decorated(number):
    return number, os.getpid()


async def test_in_process_works_as_a_decorator():
    number, pid = await decorated(5)
    assert (number, pid == os.getpid()) == (5, False)


@pytest.mark.parametrize("descriptor", [1, 2])
async def test_a_process_may_write_any_amount_of_output(descriptor):
    async with Pool(timeout=60) as pool:
        assert await pool.run(in_process(os.write), descriptor, bytes(9_000_000)) == 9_000_000


class TwoArguments(Exception):
    def __init__(self, one, two):
        super().__init__(one)


def raise_unpicklable():
    raise TwoArguments(1, 2)


async def test_what_goes_wrong_in_a_process_fails_its_own_job_only():
    async with Pool() as pool:
        bystander = await pool.submit(in_process(time.sleep), 0.5)
        for fn, args, kind, text in [
            (os._exit, [1], anyio.BrokenWorkerProcess, r"_exit\(\) died"),
            (lambda: 1, [], TypeError, "cannot pickle.*top of a module"),
            (id, [threading.Lock()], TypeError, "cannot pickle id.*arguments"),
            (threading.RLock, [], TypeError, "cannot pickle the result"),
            (raise_unpicklable, [], RuntimeError, "TwoArguments.*cannot be pickled"),
            (sys.exit, [1], RuntimeError, "SystemExit"),
            (int, ["x"], ValueError, "In the worker process"),
        ]:
            with pytest.raises(kind, match=text):
                await pool.run(in_process(fn), *args)
        assert await pool.run(in_process(signal.raise_signal), signal.SIGINT) is None
        assert await bystander is None


@pytest.mark.parametrize("adapter", [in_thread, in_process])
def test_misuse_is_named(adapter):
    with pytest.raises(TypeError, match="async already"):
        adapter(echo)
    with pytest.raises(TypeError, match="takes a function"):
        adapter(len("called too soon"))
