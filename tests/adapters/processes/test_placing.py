"""Which call runs where and when, and what its timeout counts."""

import asyncio
import os
import time
from collections import Counter
from functools import partial
from itertools import pairwise

import pytest

from asyncpool import (
    JobTimeout,
    Pool,
    Processes,
    Rate,
    checkpoint,
    in_process,
    in_thread,
)
from asyncpool._adapters.processes import process_set
from tests.adapters.processes import work
from tests.adapters.processes.helpers import begun, until
from tests.adapters.processes.work import hold, hold_async, note, notes, release
from tests.helpers import assert_at_rest, assert_no_tasks

pytestmark = pytest.mark.real_time


async def test_each_process_runs_one_plain_call_at_a_time(tmp_path):
    async with Processes(2) as cores, Pool() as pool:
        jobs = [await pool.submit(in_process(hold, cores), tmp_path, label) for label in "abc"]
        pids = {await begun(tmp_path, "a"), await begun(tmp_path, "b")}
        await asyncio.sleep(0.1)
        assert (len(pids - {os.getpid()}), notes(tmp_path, "c")) == (2, [])
        for label in "bc":
            release(tmp_path, label)
        assert await jobs[2] == await jobs[1]
        release(tmp_path, "a")
    assert_at_rest(pool)
    assert_no_tasks()


async def loop_name():
    return type(asyncio.get_running_loop()).__module__


async def test_async_calls_go_to_the_least_busy_process(tmp_path):
    async with Processes(2) as cores, Pool() as pool:
        call = in_process(hold_async, cores)
        jobs = [await pool.submit(call, tmp_path, f"n{n}") for n in range(20)]
        pids = [await begun(tmp_path, f"n{n}") for n in range(20)]
        assert sorted(Counter(pids).values()) == [10, 10]
        for n in range(20):
            if pids[n] == pids[0]:
                release(tmp_path, f"n{n}")
                await jobs[n]
        assert await pool.run(in_process(work.pid_async, cores)) == pids[0]
        assert await pool.run(in_process(loop_name, cores)) == "uvloop"
        for n in range(20):
            release(tmp_path, f"n{n}")


async def test_the_default_set_starts_on_demand_and_stops_at_the_usable_cpus():
    cpus = len(os.sched_getaffinity(0))
    assert Processes().count == cpus
    async with Pool() as pool:
        assert len({await pool.run(in_process(os.getpid)) for _ in range(5)}) == 1
        await pool.for_each(in_process(time.sleep), [0.01] * 20)
        assert len(set(await pool.map(in_process(work.call), [os.getpid] * 50))) <= cpus


async def test_a_burst_of_async_calls_waits_for_a_set_that_grows(monkeypatch):
    monkeypatch.setattr(process_set, "PATIENCE", 600)  # a busy machine takes longer to start one
    call = in_process(asyncio.sleep, cores := Processes(2))
    await call(0)
    pids = set(await asyncio.gather(*(in_process(nap_pid, cores)() for _ in range(400))))
    assert len(pids) == 2


@pytest.mark.parametrize("workers", [5, 10_000], ids=["for a worker", "for a process"])
async def test_an_urgent_call_is_the_next_to_start(tmp_path, workers):
    async with Processes(1) as cores, Pool(workers, None) as pool:
        await pool.submit(in_process(hold, cores), tmp_path, "first")
        for _ in range(2_000):
            await pool.submit(in_process(note, cores), tmp_path, "bulk")
        await begun(tmp_path, "first")
        urgent = await pool.submit(in_process(note, cores), tmp_path, "urgent", priority=1)
        release(tmp_path, "first")
        await urgent
    assert notes(tmp_path) == ["first", "urgent", *["bulk"] * 2_000]


async def test_waiting_calls_follow_changes_of_priority_and_aging(tmp_path):
    async with Processes(1) as cores, Pool() as pool, Pool(aging=0.001) as aged:
        call = in_process(note, cores)
        await pool.submit(in_process(hold, cores), tmp_path, "first")
        await begun(tmp_path, "first")
        jobs = {label: await pool.submit(call, tmp_path, label, priority=1) for label in "abcd"}
        await aged.submit(call, tmp_path, "aged", priority=-10)
        outside = asyncio.ensure_future(call(tmp_path, "outside"))
        await asyncio.sleep(0.1)
        jobs["c"].priority, jobs["a"].priority = 2, -1
        jobs["d"].cancel()
        release(tmp_path, "first")
        await outside
    assert notes(tmp_path) == ["first", "aged", "c", "b", "outside", "a"]


async def test_a_keys_limit_holds_across_the_processes():
    async with Processes(2) as cores, Pool(key_limit=1) as pool:
        spans = await pool.map(in_process(span, cores), range(20), key="one")
    assert all(first[1] <= second[0] for first, second in pairwise(spans))
    assert (pool.stats().succeeded, len(spans)) == (20, 20)


async def span(_):
    start = time.monotonic()
    await asyncio.sleep(0.002)
    return start, time.monotonic()


async def started_async(_):
    return time.monotonic()


def started(_):
    return time.monotonic()


@pytest.mark.parametrize(
    ("fn", "limit"), [(started, "rate"), (started_async, "rate"), (started_async, "key_rate")]
)
async def test_calls_that_waited_together_still_keep_to_their_rate(tmp_path, fn, limit):
    release(tmp_path, "enter-hangs")
    cores = Processes(1, lifespan=partial(work.lifespan, tmp_path))
    async with Pool(**{limit: Rate(20)}) as pool, Pool() as unlimited:
        jobs = [await pool.submit(in_process(fn, cores), n, key="k") for n in range(12)]
        await until(lambda: jobs[-1].started_at)
        free = await unlimited.submit(in_process(fn, cores), None)
        jobs[5].priority = 1
        opened = time.monotonic()
        release(tmp_path, "enter-hanging")
        await jobs[1]
        jobs.pop().cancel()
    starts = [job.result() for job in (jobs[5], *jobs[:5], *jobs[6:])]
    assert starts == sorted(starts)
    assert all(start > opened + n * 0.05 - 0.012 for n, start in enumerate(starts))
    assert free.result() < starts[2]


async def test_a_rate_counts_a_job_once_however_many_calls_it_makes():
    async def fan_out():
        return await asyncio.gather(*(in_process(work.same, cores)(n) for n in range(9)))

    async with Processes(1) as cores, Pool(rate=Rate(1, per=3600)) as pool:
        assert await pool.run(fan_out) == list(range(9))


async def test_async_calls_avoid_a_process_whose_loop_is_blocked(tmp_path):
    async with Processes(2) as cores, Pool() as pool:
        await pool.submit(in_process(work.block_loop, cores), tmp_path, "blocker")
        blocked = await begun(tmp_path, "blocker")
        await asyncio.sleep(0.6)
        assert blocked not in await pool.map(in_process(nap_pid, cores), [0.01] * 4)
        release(tmp_path, "blocker")


async def test_the_timeout_clock_stops_while_a_call_waits(tmp_path):
    async with Processes(1) as cores, Pool() as pool:
        await pool.submit(in_process(hold, cores), tmp_path, "first")
        patient = await pool.submit(in_process(hold, cores), tmp_path, "never", timeout=0.5)
        await asyncio.sleep(0.8)
        assert not patient.done()
        release(tmp_path, "first")
        with pytest.raises(JobTimeout):
            await patient


async def test_a_preempted_thread_is_not_charged_for_its_jobs_wait(tmp_path):
    async def job():
        await in_process(os.getpid, cores)()
        return await in_thread(hold)(tmp_path, "thread")

    async with Processes(1) as cores, Pool(1, cleanup=0.01) as pool:
        first = asyncio.ensure_future(in_process(hold, cores)(tmp_path, "first"))
        await begun(tmp_path, "first")
        patient = await pool.submit(job, timeout=2, preemptible=True)
        await asyncio.sleep(2)
        release(tmp_path, "first")
        await begun(tmp_path, "thread")
        await pool.submit(work.same_async, priority=1)
        await asyncio.sleep(1.2)
        release(tmp_path, "thread")
        assert await patient != await first


async def test_the_clock_runs_while_any_call_of_the_job_does(tmp_path):
    async def fan_out():
        await asyncio.gather(*(in_process(hold, cores)(tmp_path, "never") for _ in range(3)))

    async with Processes(1) as cores, Pool(timeout=0.3) as pool:
        with pytest.raises(JobTimeout):
            await pool.run(fan_out)


async def test_a_checkpoint_does_not_restart_the_clock_of_a_job_that_waits(tmp_path):
    async def job():
        waiting = asyncio.ensure_future(in_process(os.getpid, cores)())
        await asyncio.sleep(0)
        pool.pause(0.05)
        await checkpoint()
        return await waiting

    async with Processes(1) as cores, Pool(timeout=0.5) as pool:
        first = asyncio.ensure_future(in_process(hold, cores)(tmp_path, "first"))
        patient = await pool.submit(job)
        await asyncio.sleep(0.8)
        release(tmp_path, "first")
        assert await patient == await first


async def test_a_thread_may_use_processes_from_a_loop_of_its_own():
    def elsewhere(cores):
        return asyncio.run(in_process(work.same, cores)(1))

    async with Processes(1) as cores, Pool(timeout=60) as pool:
        assert await pool.run(in_thread(elsewhere), None) == 1
        with pytest.raises(RuntimeError, match="another thread or event loop"):
            await pool.run(in_thread(elsewhere), cores)


async def test_both_kinds_share_the_processes_in_turn():
    async with Processes(2) as cores, Pool() as pool:
        kinds = in_process(os.getpid, cores), in_process(work.pid_async, cores)
        pids = await pool.map(lambda n: kinds[n % 2](), range(200))
    assert len(set(pids)) == 2


@pytest.mark.parametrize("kinds", [(hold, hold_async), (hold_async, hold)])
async def test_a_kind_that_is_shut_out_gets_one_spare_process(tmp_path, kinds):
    async with Processes(1) as cores, Pool() as pool:
        jobs = [
            await pool.submit(in_process(kind, cores), tmp_path, kind.__name__) for kind in kinds
        ]
        await pool.submit(in_process(note, cores), tmp_path, "third")
        assert await begun(tmp_path, "hold") != await begun(tmp_path, "hold_async")
        assert not notes(tmp_path, "third")
        jobs[kinds.index(hold)].cancel()
        await begun(tmp_path, "third")
        release(tmp_path, "hold_async")
        assert await jobs[kinds.index(hold_async)] == await begun(tmp_path, "hold_async")


async def test_a_stream_of_async_calls_makes_room_for_a_plain_one():
    async def stream():
        while not plain:
            pids.add(await in_process(nap_pid, cores)())

    pids, plain = set(), []
    async with Processes(2) as cores, Pool() as pool:
        for _ in range(10):
            await pool.submit(stream)
        await until(lambda: len(pids) == 2)
        plain.append(await pool.run(in_process(os.getpid, cores)))
    assert plain[0] in pids


async def nap_pid(seconds=0.01):
    await asyncio.sleep(seconds)
    return os.getpid()
