"""Cancelling, dying and closing. CI also runs this file on the oldest anyio, with no extras."""

import asyncio
import os
import random
import signal
import sys
import time
from functools import partial

import anyio
import psutil
import pytest
from anyio import BrokenWorkerProcess

from asyncpool import JobCancelled, JobTimeout, Pool, PoolClosed, Processes, Retry, in_process
from tests.adapters.processes import work
from tests.adapters.processes.helpers import begun, is_alive, until, wait_until
from tests.adapters.processes.work import hold, hold_async, notes, release
from tests.helpers import assert_at_rest, logged

pytestmark = pytest.mark.real_time


async def test_cancelling_a_plain_call_kills_its_process_and_its_commands(tmp_path):
    async with Processes(1) as cores, Pool() as pool:
        job = await pool.submit(in_process(work.run_command, cores), tmp_path)
        following = await pool.submit(in_process(os.getpid, cores))
        pid = await begun(tmp_path, "command")
        job.cancel()
        with pytest.raises(JobCancelled):
            await job
        assert not psutil.pid_exists(pid)
        await until(lambda: not is_alive(notes(tmp_path)[0]))
        assert await following != pid


async def test_cancelling_an_async_call_waits_for_its_clean_up_and_harms_no_other(tmp_path):
    async with Processes(1) as cores, Pool() as pool:
        call = in_process(hold_async, cores)
        job, other = [await pool.submit(call, tmp_path, label) for label in "ab"]
        pid = await begun(tmp_path, "b")
        job.cancel()
        await asyncio.wait([job])
        assert (job.cancelled(), notes(tmp_path, "a-cleaned")) == (True, [pid])
        with anyio.move_on_after(0.1):
            await call(tmp_path, "c")
        assert notes(tmp_path, "c-cleaned") == notes(tmp_path, "c")
        release(tmp_path, "b")
        assert await other == pid


async def test_a_call_that_is_cancelled_before_its_first_step_never_runs(tmp_path):
    async with Processes(1) as cores, Pool() as pool:
        await pool.submit(in_process(work.block_loop, cores), tmp_path, "blocker")
        await begun(tmp_path, "blocker")
        job = await pool.submit(in_process(hold_async, cores), tmp_path, "a")
        await asyncio.sleep(0.02)
        job.cancel()
        await asyncio.sleep(0.02)
        release(tmp_path, "blocker")
    assert (job.cancelled(), notes(tmp_path)) == (True, ["blocker"])


@pytest.mark.parametrize("is_whole_job", [True, False])
async def test_a_late_value_counts_unless_more_of_the_job_would_follow(tmp_path, is_whole_job):
    async def more_follows(*args):
        await call(*args)
        raise AssertionError("the cancellation was swallowed")

    async with Processes(1) as cores, Pool() as pool:
        call = in_process(work.deaf, cores)
        job = await pool.submit(call if is_whole_job else more_follows, tmp_path, "a", 1)
        await begun(tmp_path, "a")
        job.cancel()
    assert job.result() == "late" if is_whole_job else job.cancelled()


async def test_a_call_that_will_not_end_is_killed_once_it_is_alone(tmp_path, caplog):
    async with Processes(1) as cores, Pool(cleanup=0.1) as pool:
        other = await pool.submit(in_process(hold_async, cores), tmp_path, "other")
        job = await pool.submit(in_process(work.deaf, cores), tmp_path, "deaf", 99)
        pid = await begun(tmp_path, "deaf")
        job.cancel()
        await asyncio.wait([job])
        assert await pool.run(in_process(work.pid_async, cores)) != pid
        release(tmp_path, "other")
        assert await other == pid
        await until(lambda: not is_alive(pid))
    assert len(logged(caplog, "will not end; replacing")) == 1


@pytest.mark.parametrize("in_a_job", [True, False])
async def test_a_blocked_loop_ends_with_its_process(tmp_path, in_a_job):
    async with Processes(1, cleanup=0.1) as cores, Pool(cleanup=0.1, timeout=0.3) as pool:
        block = partial(in_process(work.block_loop, cores), tmp_path, "never")
        with pytest.raises(TimeoutError):
            await (pool.run(block) if in_a_job else asyncio.wait_for(block(), 0.3))
        assert await in_process(work.pid_async, cores)() != await begun(tmp_path, "never")


async def test_the_calls_on_a_loop_that_is_blocked_for_good_do_not_hang(tmp_path):
    async with Processes(1, cleanup=0.3) as cores, Pool(cleanup=0.1) as pool:
        beside = await pool.submit(in_process(hold_async, cores), tmp_path, "beside")
        blocker = await pool.submit(in_process(work.block_loop, cores), tmp_path, "never")
        pid = await begun(tmp_path, "never")
        unread = await pool.submit(in_process(work.pid_async, cores))
        blocker.cancel()
        with pytest.raises(BrokenWorkerProcess, match="event loop was blocked"):
            await beside
        assert await unread != pid


async def exit_in_a_task():
    async def leave():
        sys.exit(2)

    await asyncio.ensure_future(leave())


async def cancel_the_other_tasks():
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()
    await asyncio.sleep(0.01)
    return os.getpid()


async def test_a_call_cannot_cancel_what_serves_it(tmp_path):
    async with Processes(1, lifespan=partial(work.lifespan_async, tmp_path)) as cores:
        pids = [await in_process(cancel_the_other_tasks, cores)() for _ in range(2)]
    assert pids == notes(tmp_path, "leave") * 2


async def test_an_exit_in_a_call_fails_that_call_alone(tmp_path):
    async with Processes(1) as cores, Pool() as pool:
        with pytest.raises(RuntimeError, match="SystemExit"):
            await pool.run(in_process(sys.exit, cores), 1)
        other = await pool.submit(in_process(hold_async, cores), tmp_path, "other")
        with pytest.raises(RuntimeError, match="SystemExit"):
            await pool.run(in_process(exit_in_a_task, cores))
        release(tmp_path, "other")
        assert await other == await begun(tmp_path, "other")


def fork_and_die():
    if os.fork() == 0:
        time.sleep(100)  # with the socket open
    os._exit(4)


def fork_and_wait():
    if (pid := os.fork()) == 0:
        sys.exit(5)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


async def test_a_fork_does_not_answer_for_its_call():
    assert await in_process(fork_and_wait)() == 5


async def test_a_death_fails_only_its_own_calls_and_names_the_cause(tmp_path):
    async with Processes(2) as cores, Pool() as pool:
        other = await pool.submit(in_process(hold, cores), tmp_path, "other")
        for fn, args, cause in [
            (os._exit, [3], r"_exit\(\) died: it exited with code 3"),
            (signal.raise_signal, [signal.SIGKILL], "killed by SIGKILL"),
            (signal.raise_signal, [signal.SIGUSR1], "killed by SIGUSR1"),
            (fork_and_die, [], "code 4"),
        ]:
            with pytest.raises(BrokenWorkerProcess, match=cause):
                await pool.run(in_process(fn, cores), *args)
        release(tmp_path, "other")
        assert await other == await begun(tmp_path, "other")


@pytest.mark.parametrize("fn", [os.getpid, work.pid_async])
async def test_a_call_to_a_process_that_had_died_unnoticed_goes_to_the_next(fn):
    async with Processes(1) as cores:
        pid = await in_process(fn, cores)()
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_alive(pid))  # which blocks the loop
        assert await in_process(fn, cores)() != pid


async def test_a_process_ignores_the_signals_to_stop_but_its_commands_do_not():
    async with Processes(1) as cores:
        pid = await in_process(os.getpid, cores)()
        for number in signal.SIGINT, signal.SIGTERM:
            await in_process(signal.raise_signal, cores)(number)
        assert await in_process(os.system, cores)("kill -TERM $$") == signal.SIGTERM
        assert await in_process(os.getpid, cores)() == pid


def compute(number):
    time.sleep(random.random() / 300)
    return number * 2


async def compute_async(number):
    await asyncio.sleep(random.random() / 50)
    return number * 2


@pytest.mark.parametrize("seed", [1, 2])
async def test_no_job_is_lost_when_processes_are_killed_at_random(seed):
    async def havoc():
        for _ in range(12):
            await asyncio.sleep(chance.expovariate(6))
            if children := list(set(psutil.Process().children()) - before):
                os.kill(chance.choice(children).pid, signal.SIGKILL)
            chance.choice(jobs[-40:]).cancel()

    chance, jobs, before = random.Random(seed), [], set(psutil.Process().children())
    retry = Retry(50, on=BrokenWorkerProcess, backoff=0)
    async with Processes(2, max_jobs=300) as cores, Pool(20, 20, retry=retry, timeout=60) as pool:
        kinds = in_process(compute, cores), in_process(compute_async, cores)
        killer = asyncio.create_task(havoc())
        while not killer.done():
            fn = chance.choice(kinds)
            jobs.append(await pool.submit(fn, len(jobs), priority=chance.randrange(3)))
        killer.exception()  # a child may end just before its kill
    assert all(job.cancelled() or job.result() == 2 * n for n, job in enumerate(jobs))
    assert sum(job.cancelled() for job in jobs) <= 12
    assert_at_rest(pool)


async def test_leaving_the_block_finishes_the_calls_that_were_made_and_refuses_more():
    async with Processes(1) as cores:
        calls = [asyncio.ensure_future(in_process(compute, cores)(n)) for n in range(9)]
        await asyncio.sleep(0)
    assert await asyncio.gather(*calls) == list(range(0, 18, 2))
    with pytest.raises(PoolClosed, match="enter them before the pool"):
        await in_process(compute, cores)(1)
    async with cores:
        assert await in_process(compute, cores)(1) == 2
        with pytest.raises(RuntimeError, match="entered already"):
            await cores.__aenter__()


@pytest.mark.parametrize("how", ["error", "cancelled inside", "cancelled at the end", "scope"])
async def test_leaving_the_block_any_other_way_cancels_its_calls(tmp_path, how):
    async def block():
        with scope:
            async with Processes(2, lifespan=partial(work.lifespan, tmp_path)) as cores:
                for fn, label in (hold, "plain"), (hold_async, "async"), (hold, "waits"):
                    calls.append(asyncio.ensure_future(in_process(fn, cores)(tmp_path, label)))
                await until(lambda: {"plain", "async"} <= set(notes(tmp_path)))
                ready.set()
                if how == "error":
                    raise KeyError
                if how != "cancelled at the end":
                    await asyncio.Event().wait()

    calls, ready, scope = [], asyncio.Event(), anyio.CancelScope()
    task = asyncio.create_task(block())
    await ready.wait()
    if how != "error":
        (scope if how == "scope" else task).cancel()
    await asyncio.gather(task, return_exceptions=True)
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [PoolClosed] * 3
    assert notes(tmp_path, "leave") == notes(tmp_path, "async-cleaned") == notes(tmp_path, "async")


async def test_a_timeout_ends_a_call_and_its_retry_runs_in_another_process(tmp_path):
    async with Processes(1) as cores, Pool(timeout=0.5, retry=Retry(2, backoff=0)) as pool:
        with pytest.raises(JobTimeout):
            await pool.run(in_process(hold, cores), tmp_path, "never")
    assert len(set(notes(tmp_path, "never"))) == 2
