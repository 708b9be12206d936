import asyncio

import pytest

from asyncpool import JobCancelled, Pool
from tests.helpers import assert_at_rest, boom, echo, forever, logged, nap, now, quiet


def messages(caught):
    return [str(error) for error in caught.value.exceptions]


async def test_a_group_waits_for_its_own_jobs_only():
    async def spawner(group):
        await asyncio.sleep(1)
        await group.submit(nap, 2)

    async with Pool() as pool:
        await pool.submit(nap, 100)
        async with pool.group() as group:
            group.submit_nowait(spawner, group)
            group.submit_nowait(forever).cancel()
        assert now() == 3
        with pytest.raises(RuntimeError, match="inside"):
            await group.submit(echo)


async def test_the_first_failure_cancels_the_rest(caplog):
    async with Pool() as pool:
        with pytest.raises(ExceptionGroup) as caught:
            async with pool.group() as group:
                await group.submit(boom, "first", 1)
                other = await group.submit(forever)
    assert (messages(caught), other.cancelled(), now()) == (["first"], True, 1)
    assert not logged(caplog)


async def test_without_fail_fast_every_failure_is_raised():
    async with Pool() as pool:
        with pytest.raises(ExceptionGroup) as caught:
            async with pool.group(fail_fast=False) as group:
                await group.submit(boom, "a", 1)
                await group.submit(boom, "b", 2)
                ok = await group.submit(nap, 3, "ok")
    assert (messages(caught), ok.result()) == (["a", "b"], "ok")


@pytest.mark.parametrize("queue_size", [1, None])
async def test_a_failure_ends_the_producers_loop(queue_size):
    async with Pool(2, queue_size) as pool:
        with pytest.raises(ExceptionGroup) as caught:
            async with pool.group() as group:
                await group.submit(boom)
                while True:
                    await group.submit(forever)
        assert messages(caught) == ["boom"]
        assert_at_rest(pool)


@pytest.mark.parametrize("awaited", [0, 1])
async def test_awaiting_a_job_adds_no_echo_of_the_failure(awaited):
    async def follower(job):
        try:
            await job
        except asyncio.CancelledError:
            await job

    async with Pool() as pool:
        with pytest.raises(ExceptionGroup) as caught:
            async with pool.group() as group:
                jobs = [await group.submit(boom, "real", 1), await group.submit(forever)]
                await group.submit(follower, jobs[1])
                await jobs[awaited]
    assert messages(caught) == ["real"]


async def test_the_blocks_own_error_cancels_the_jobs_and_is_not_wrapped():
    async with Pool() as pool:
        with pytest.raises(KeyError):
            async with pool.group() as group:
                job = await group.submit(forever)
                raise KeyError
        assert job.cancelled()


async def test_the_blocks_error_is_kept_beside_a_failure():
    async with Pool() as pool:
        with pytest.raises(ExceptionGroup) as caught:
            async with pool.group() as group:
                await group.submit(boom, "job")
                await boom("block", 1)
    assert messages(caught) == ["job", "block"]


async def test_cancelling_the_block_cancels_its_jobs_and_logs_their_failures(caplog):
    async with Pool() as pool:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(2), pool.group(fail_fast=False) as group:
                await group.submit(boom)
                job = await group.submit(forever)
        assert job.cancelled()
    assert len(logged(caplog, "nobody read")) == 1


async def test_jobs_that_the_pool_cancels_do_not_pass_for_done():
    pool = Pool()
    with pytest.raises(ExceptionGroup) as caught:
        async with pool.group() as group:
            await group.submit(forever)
            await quiet()
            await pool.close(0)
    assert caught.group_contains(JobCancelled, match="pool closed")


async def test_a_failure_during_a_submitters_yield_ends_its_wait():
    async with Pool(1, 300) as pool:
        pool.pause(100)
        with pytest.raises(ExceptionGroup):
            async with pool.group() as group:
                group.submit_nowait(echo, expires=1)
                await asyncio.sleep(1)
                for _ in range(1000):
                    await (group if pool.stats().queued >= 256 else pool).submit(echo)
        assert now() == 1
