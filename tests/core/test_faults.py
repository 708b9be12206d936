"""Faults that other pools have shipped. A and B are consecutive jobs on one worker."""

import asyncio
import contextvars
import gc
import itertools
import random
import signal
import subprocess
import sys
import weakref

import anyio
import pytest

from asyncpool import JobState, Pool, PoolClosed, Rate, Retry
from tests import loops
from tests.helpers import (
    ROOT,
    CountingCalls,
    Trace,
    assert_at_rest,
    assert_no_tasks,
    boom,
    echo,
    forever,
    nap,
    now,
    quiet,
    steps,
)


async def test_context_does_not_cross_jobs():
    user, other = contextvars.ContextVar("user"), contextvars.ContextVar("other", default=None)

    async def job():
        before = user.get(), other.get()
        other.set("leak")
        await asyncio.sleep(1)
        return before, user.get()

    async with Pool(1) as pool:
        user.set("alice")
        a = await pool.submit(job)
        user.set("bob")
        b = await pool.submit(job)
    assert (a.result(), b.result()) == ((("alice", None), "alice"), (("bob", None), "bob"))
    assert other.get() is None


async def test_each_job_has_its_own_task_from_the_factory():
    made, ended = [], []

    def factory(loop, coroutine, **options):
        made.append(asyncio.Task(coroutine, loop=loop, **options))
        return made[-1]

    def job():  # even the synchronous part of a callable runs in the job's task
        asyncio.current_task().add_done_callback(ended.append)
        return nap(1, (asyncio.current_task(), len(ended)))

    asyncio.get_running_loop().set_task_factory(factory)
    async with Pool(1) as pool:
        a, b = await pool.submit(job), await pool.submit(job)
    (task_a, _), (task_b, ended_before_b) = a.result(), b.result()
    assert task_a is not task_b
    assert ended_before_b == 1
    assert {task_a, task_b} <= set(made)


async def cancels_itself():
    asyncio.current_task().cancel()
    try:
        await asyncio.sleep(1)
    except asyncio.CancelledError:
        pass


async def leaves_a_scope_open():
    anyio.move_on_after(0.5).__enter__()


@pytest.mark.parametrize("a", [cancels_itself, leaves_a_scope_open])
async def test_a_cancellation_does_not_reach_the_next_job(a):
    async def b():
        await asyncio.sleep(2)
        return asyncio.current_task().cancelling()

    async with Pool(1) as pool:
        await pool.submit(a)
        assert await pool.run(b) == 0


@pytest.mark.parametrize("loop_steps", range(8))
async def test_cancel_or_timeout_in_the_step_in_which_a_job_finishes(loop_steps):
    async def late():
        await asyncio.sleep(1)
        await steps(loop_steps)

    done = []
    async with Pool(1, on_done=done.append) as pool:
        jobs = [pool.submit_nowait(steps, 2), pool.submit_nowait(late, timeout=1)]
        jobs.append(pool.submit_nowait(nap, 5, "b"))
        await steps(loop_steps)
        jobs[0].cancel()
    assert done == jobs
    assert jobs[2].result() == "b"


PROGRAM = """
import asyncio, sys, uvloop, asyncpool

async def job(n):
    print("start", n, flush=True)
    try:
        await asyncio.sleep(1000)
    finally:
        await asyncio.sleep(0.01)
        print("cleaned", n, flush=True)

async def main():
    if "eager" in sys.argv:
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    pool = asyncpool.Pool(2, retry=asyncpool.Retry(backoff=0))
    for n in range(9):
        await pool.submit(job, n)
    for _ in range(9):
        await asyncio.sleep(0)
    print("ready", flush=True)
    if "in block" in sys.argv:
        async with pool:
            pass
    if "ctrl-c" in sys.argv:
        await asyncio.sleep(1000)

try:
    (asyncpool.run if "uvloop" in sys.argv else asyncio.run)(main())
except KeyboardInterrupt:
    pass
"""


@pytest.mark.parametrize("loop", loops.VIRTUAL)
@pytest.mark.parametrize("ending", ["returns", "ctrl-c", "in block"])
def test_the_program_ends_with_the_pool_open(loop, ending):
    command = [sys.executable, "-X", "dev", "-W", "error", "-c", PROGRAM, loop, ending]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as program:
        assert [program.stdout.readline() for _ in range(3)][-1] == "ready\n"
        if ending != "returns":
            program.send_signal(signal.SIGINT)
        out, err = program.stdout.read(), program.stderr.read()
    err = [line for line in err.splitlines() if not line.startswith("Executing <")]  # slow machine
    assert (sorted(out.splitlines()), program.returncode) == (["cleaned 0", "cleaned 1"], 0)
    (warning,) = err
    assert "nobody was waiting for them jobs=9" in warning


class Unusual(BaseException):
    pass


@pytest.mark.parametrize("kind", [asyncio.CancelledError, Unusual])
async def test_base_exceptions_cost_no_worker(kind):
    async def job():
        raise kind

    trace = Trace()
    async with Pool(2, retry=Retry()) as pool:
        jobs = [await pool.submit(job) for _ in range(5)]
        await asyncio.gather(pool.run(trace), pool.run(trace))
        expected = JobState.FAILED if kind is Unusual else JobState.CANCELLED
        assert [(job.state, job.attempts) for job in jobs] == [(expected, 1)] * 5
    assert trace.peak == 2


@pytest.mark.parametrize("loop_steps", range(6))
async def test_cancelled_submitters_cost_no_capacity(loop_steps):
    async with Pool(2, 2) as pool:
        submitters = [asyncio.create_task(pool.submit(nap)) for _ in range(50)]
        await asyncio.sleep(1)
        await steps(loop_steps)  # one of these lands just as a submitter is woken
        for submitter in submitters[::2]:
            submitter.cancel()
        await asyncio.wait(submitters)
        await pool.join()
        accepted = [each.result() for each in submitters if not each.cancelled()]
        assert {job.state for job in accepted} == {JobState.SUCCEEDED}
        assert pool.stats().succeeded == len(accepted) >= 27
        assert_at_rest(pool)


@pytest.mark.parametrize("options", [{}, {"drain": False}, {"grace": 0}])
async def test_a_job_submits_and_asks_for_a_stop_before_its_first_await(options):
    made = []

    async def job():
        made.append(pool.submit_nowait(nap))
        made.append(asyncio.create_task(pool.close(**options)))
        await asyncio.sleep(1)

    pool = Pool(1)
    first = await pool.submit(job)
    await quiet()
    await made[1]
    assert first.done()
    assert made[0].done()
    assert_no_tasks()


async def test_parents_fill_every_worker_and_await_children_queued_behind_them():
    async def parent(n):
        return await pool.run(nap, 1, n)

    async with Pool(3, 3) as pool:
        jobs = [await pool.submit(parent, n) for n in range(12)]
    assert [job.result() for job in jobs] == list(range(12))


@pytest.mark.parametrize("settings", [{"workers": 1}, {"rate": Rate(1)}])
@pytest.mark.parametrize("queue_size", [2, 100])
async def test_an_urgent_job_starts_next_even_past_blocked_submitters(settings, queue_size):
    trace = Trace()
    async with Pool(queue_size=queue_size, **settings) as pool:
        low = [asyncio.create_task(pool.submit(trace, "low")) for _ in range(6)]
        await asyncio.sleep(0.5)
        await pool.submit(trace, "urgent", priority=1)
        await asyncio.gather(*low)
    assert trace.order[:3] == ["low", "urgent", "low"]


async def test_retries_keep_a_rates_spacing():
    times = []

    async def job(tried):
        times.append(now())
        tried.append(None)
        if len(tried) == 1:
            raise ValueError

    async with Pool(rate=Rate(100), retry=Retry(backoff=0.003)) as pool:
        for _ in range(10):
            await pool.submit(job, [])
    assert [b - a for a, b in itertools.pairwise(times)] == pytest.approx([0.01] * 19)


async def test_jobs_that_never_suspend_do_not_starve_the_loop():
    finished = [0]
    async with Pool(10_000, None) as pool:
        jobs = [pool.submit_nowait(echo) for _ in range(10_000)]
        while not jobs[-1].done():
            await asyncio.sleep(0)
            finished.append(pool.stats().succeeded)
    assert max(b - a for a, b in itertools.pairwise(finished)) <= 1000


async def test_cancelling_the_owner_strands_nothing():
    made = []

    async def owner():
        async with Pool(1, 2) as pool:
            made.append(await pool.submit(boom, retry=Retry(backoff=100)))
            made.append(await pool.submit(forever))
            made.append(await pool.submit(forever))
            made.append(asyncio.create_task(pool.submit(forever)))
            await forever()

    task = asyncio.create_task(owner())
    await asyncio.sleep(1)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert [(job.cancelled(), job.attempts) for job in made[:3]] == [
        (True, 1),
        (True, 1),
        (True, 0),
    ]
    assert isinstance(made[3].exception(), PoolClosed)
    assert_no_tasks()


@pytest.mark.parametrize("kind", ["queued", "ranked", "delayed", "keyed", "blocked"])
async def test_cancelling_in_random_order_is_linear_and_frees_memory(kind):
    class Argument:
        pass

    async def cost_per_job(count):
        pool = Pool(1, 2 if kind == "blocked" else None)
        pool.pause()
        ends = [pool.submit_nowait(echo) for _ in range(2)]  # so no queue ever empties
        alive, handles = weakref.WeakSet(), []
        for n in range(count):
            alive.add(argument := Argument())
            options = {"ranked": {"priority": -n}, "delayed": {"delay": 9}, "keyed": {"key": n % 9}}
            if kind == "blocked":
                handles.append(asyncio.create_task(pool.submit(echo, argument)))
            else:
                handles.append(pool.submit_nowait(echo, argument, **options.get(kind, {})))
        await quiet()
        random.Random(0).shuffle(handles)
        with CountingCalls() as counter:
            while handles:
                handles.pop().cancel()
            await quiet()
        gc.collect()
        assert len(alive) < 5
        assert pool.jobs() == ends
        await pool.close()
        return counter.calls / count

    assert await cost_per_job(4000) < 1.2 * await cost_per_job(400)
