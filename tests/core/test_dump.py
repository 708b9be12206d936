"""Finding a stuck job."""

import asyncio
import sys
import threading

import pytest

from asyncpool import Lane, Pool, Rate, Retry, current_job, in_thread
from tests.helpers import boom, echo, forever, nap, quiet, script


async def outer():
    await inner()


async def inner():
    await forever()


async def own_stack():
    return current_job().stack()


async def test_a_stack_goes_through_nested_coroutines():
    async with Pool(1) as pool:
        job, queued = await pool.submit(outer), await pool.submit(own_stack)
        await quiet()
        stack = job.stack()
        assert stack.index("await inner()") < stack.index("await forever()")
        assert queued.stack() == ""
        job.cancel()
        assert "return current_job().stack()" in await queued
    assert job.stack() == ""


async def test_a_dump_shows_the_oldest_jobs_and_what_the_rest_wait_for():
    lanes = {
        "default": Lane(limit=12, queue_size=2),
        "keyed": Lane(key_limit=1),
        "slow": Lane(rate=Rate(1, per=60)),
        "paused": Lane(),
    }
    pool = Pool(20, lanes=lanes, name="crawl")
    await pool.submit(outer, name="oldest\x1b", lane="keyed", key=1)
    await asyncio.sleep(3)
    pool.lanes["paused"].pause()
    await pool.submit(boom, lane="keyed", retry=Retry(backoff=60))
    await pool.submit(echo, lane="keyed", delay=60)
    for lane, count in {"default": 14, "keyed": 3, "slow": 5, "paused": 6}.items():
        for _ in range(count):
            await pool.submit(nap, 60, lane=lane, key=1)
    blocked = asyncio.create_task(pool.submit(echo))
    await asyncio.sleep(1)
    head, first, *rest = pool.dump().split("\n\n")
    assert set(head.splitlines()) == {
        "Pool 'crawl': 14 running on 20 workers, 18 waiting",
        "  6 waiting for a pause in lane 'paused'",
        "  4 waiting for a rate in lane 'slow'",
        "  3 waiting for a key in lane 'keyed'",
        "  2 waiting for a worker in lane 'default'",
        "  1 waiting for a delay in lane 'keyed'",
        "  1 waiting for a delay before a retry in lane 'keyed'",
        "  1 waiting for room in the queue in lane 'default'",
    }
    assert first.startswith("Job 'oldest\\x1b': running for 4.0 s, lane 'keyed', attempt 1\n")
    assert "await inner()" in first
    assert (len(rest), rest[-1]) == (10, "... and 4 more running")
    blocked.cancel()
    await pool.close(0, drain=False)
    assert Pool(name="new").dump() == "Pool 'new': 0 running on 100 workers, 0 waiting"


@pytest.mark.real_time
async def test_another_thread_sees_what_blocks_the_loop_and_where_threads_are():
    def blocking_call(arrived, go_on):
        arrived.set()
        go_on.wait(60)

    async def blocks_the_loop():
        blocking_call(blocked, dumped)

    def look():
        blocked.wait(60)
        dumps.append(pool.dump())
        dumped.set()

    started, blocked, dumped, dumps = threading.Event(), threading.Event(), threading.Event(), []
    (looker := threading.Thread(target=look)).start()
    async with Pool() as pool:
        jobs = []
        for _ in range(2):
            jobs.append(await pool.submit(in_thread(blocking_call), started, dumped))
            await asyncio.to_thread(started.wait)
            started.clear()
        jobs[0].cancel()
        await asyncio.wait(jobs[:1])
        await pool.run(blocks_the_loop)
    looker.join()
    _, ended, in_a_thread, blocker = dumps[0].split("\n\n")
    assert "ended, but its thread has not" in ended
    assert "blocking_call(blocked, dumped)" in blocker
    assert all("in blocking_call" in each for each in (ended, in_a_thread, blocker))


@pytest.mark.real_time
async def test_another_thread_can_dump_a_busy_pool():
    def look():
        while not pool.closed:
            dumps.append(pool.dump())

    dumps, interval = [], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        async with Pool(20, key_limit=2, timeout=60) as pool:
            looker = asyncio.ensure_future(asyncio.to_thread(look))
            while len(dumps) < 100 and not looker.done():
                await pool.for_each(nap, [0, 0.001] * 200, key=lambda n: n or None, delay=0.001)
        await looker
    finally:
        sys.setswitchinterval(interval)
    assert any("Job 'nap'" in dump for dump in dumps)


def test_other_threads_can_read_the_stacks_of_jobs_that_come_and_go():
    """With no GIL, a look at a running coroutine crashes Python. CI runs this there too."""
    result = script("""
        import asyncio, sys, asyncpool

        async def nested(depth):
            await (nested(depth - 1) if depth else asyncio.sleep(0))

        async def job():
            for _ in range(20):
                await nested(5)

        def look():
            while len(stacks) < 1000:
                stacks.extend(filter(None, [each.stack() for each in jobs]))

        async def main():
            lookers = asyncio.gather(asyncio.to_thread(look), asyncio.to_thread(look))
            async with asyncpool.Pool() as pool:
                while not lookers.done():
                    jobs[:] = [await pool.submit(job) for _ in range(4)]
                    await pool.join()
            await lookers

        jobs, stacks = [], []
        sys.setswitchinterval(1e-5)
        asyncio.run(main())
        print(any("in nested" in stack for stack in stacks))
    """)
    assert (result.returncode, result.stdout, result.stderr) == (0, "True\n", "")


@pytest.mark.skipif(sys.version_info < (3, 14), reason="the call graph is new in Python 3.14")
@pytest.mark.parametrize("is_running", [True, False])
async def test_the_call_graph_shows_who_awaits_a_job(is_running):
    async def graph():
        await asyncio.sleep(1)
        return asyncio.format_call_graph()

    async def the_waiter():
        job = await pool.submit(graph)
        if is_running:
            await quiet()
        return await job

    async with Pool() as pool:
        assert "the_waiter" in await the_waiter()
