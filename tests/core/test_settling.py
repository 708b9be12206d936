"""A job's end is recorded, and its waiters are woken, before any hook or log handler runs."""

import asyncio
import gc
from contextlib import suppress

import pytest

from asyncpool import Adaptive, JobCancelled, JobTimeout, Pool, Retry, checkpoint
from tests.helpers import assert_at_rest, boom, broken, echo, forever, nap, quiet, script


@pytest.mark.parametrize("hook", ["observer", "on_done", "Adaptive.on", "target", "retry"])
async def test_user_code_finds_the_job_settled(hook, on_log):
    seen = []

    def look(*_):
        stats = pool.stats()
        seen.append((job.done(), future.done(), stats.running, stats.failed))

    settings = {
        "on_done": {"on_done": look},
        "Adaptive.on": {"limit": Adaptive(on=look)},
        "target": {"target": 0.5},  # which logs a miss
        "retry": {"retry": Retry(on=broken)},  # which logs the predicate's failure
    }
    on_log(look)
    async with Pool(**settings.get(hook, {})) as pool:
        if hook == "observer":
            pool.add_observer(look)
        job = await pool.submit(boom, "boom", 1)
        future = job.as_future()
        with pytest.raises(ValueError, match="boom"):
            await future
    assert seen == [(True, True, 0, 1)]


async def test_the_jobs_that_a_failure_cancels_are_announced_after_its_own_waiters_wake():
    seen = []
    async with Pool(1, on_done=lambda job: seen.append((job.name, future.done()))) as pool:
        with pytest.raises(ExceptionGroup):
            async with pool.group() as group:
                future = (await group.submit(boom, "boom", 1)).as_future()
                await group.submit(forever)
    assert isinstance(future.exception(), ValueError)
    assert seen == [("forever", True), ("boom", True)]


async def test_a_log_handler_that_raises_costs_no_job_and_no_other_hook(on_log):
    done, reported = [], []
    asyncio.get_running_loop().set_exception_handler(lambda _, event: reported.append(event))
    on_log(broken)
    async with Pool(1, on_done=done.append) as pool:
        pool.add_observer(broken)
        jobs = [await pool.submit(nap, 1, n) for n in range(3)]
        assert await asyncio.gather(*jobs) == [0, 1, 2]
    assert done == jobs
    assert [type(event["exception"]) for event in reported] == [OSError] * 3
    assert_at_rest(pool)


async def test_a_log_handler_that_raises_does_not_stop_a_close(on_log):
    asyncio.get_running_loop().set_exception_handler(lambda *_: None)
    on_log(broken)
    pool = Pool(1, on_done=broken)
    jobs = [await pool.submit(forever) for _ in range(4)]
    await quiet()
    await pool.close(0)
    assert all(job.cancelled() for job in jobs)


def test_a_retry_predicate_can_end_the_program_once_its_job_is_settled():
    result = script("""
        import asyncio, sys, asyncpool

        async def main():
            retry = asyncpool.Retry(on=lambda error: sys.exit(3))
            async with asyncpool.Pool(on_done=lambda job: print(repr(job.exception()))) as pool:
                await pool.submit(asyncio.sleep, "soon", retry=retry)
                await asyncio.sleep(60)

        asyncio.run(main())
    """)
    assert (result.returncode, result.stdout[:9]) == (3, "TypeError")


def test_a_failure_keeps_its_context_when_the_loop_runs_in_an_except_block():
    async def job():
        try:
            raise KeyError("the real cause")
        except KeyError:
            await boom()

    async def main():
        async with Pool() as pool:
            failed = await pool.submit(job)
        return failed.exception().__context__

    try:
        raise OSError("unrelated")
    except OSError:
        assert isinstance(asyncio.run(main()), KeyError)


async def test_timeouts_reach_a_task_that_is_no_asyncio_future():
    asyncio.get_running_loop().set_task_factory(
        lambda loop, coroutine, **options: asyncio.tasks._PyTask(coroutine, loop=loop, **options)
    )
    async with Pool() as pool:
        job = await pool.submit(nap, 9, timeout=1)
    assert isinstance(job.exception(), JobTimeout)


@pytest.mark.parametrize("waits", [True, False])
async def test_a_group_that_fails_by_making_room_for_a_job_does_not_run_it(waits):
    async with Pool(1, 1, overflow="drop_lowest") as pool:
        await pool.submit(nap)
        await quiet()
        with pytest.raises(ExceptionGroup):
            async with pool.group() as group:
                await group.submit(echo)
                with pytest.raises(JobCancelled):
                    job = (group.submit if waits else group.submit_nowait)(echo, priority=1)
                    await job
    assert (pool.stats().succeeded, pool.stats().cancelled) == (1, 1)


async def test_a_group_reports_a_job_that_the_pool_cancels_at_a_checkpoint():
    async def gives_way():
        pool.pause()
        await checkpoint()

    pool = Pool(1)
    with pytest.raises(ExceptionGroup) as caught:
        async with pool.group() as group:
            await group.submit(gives_way)
            await quiet()
            await group.submit(echo, key="queued behind it")
            await pool.close(0)
    assert ["its pool closed" in str(error) for error in caught.value.exceptions] == [True, True]


async def test_submitters_that_gave_up_are_forgotten():
    def futures():
        gc.collect()
        return sum(issubclass(type(each), asyncio.Future) for each in gc.get_objects())

    async with Pool(1, 1) as pool:
        pool.pause()
        await pool.submit(echo)
        stays = asyncio.create_task(pool.submit(echo, unique="shared"))
        await quiet()
        before = futures()
        for options in [{"unique": "shared"}, {}] * 50:
            call = pool.submit(echo, **options)
            call.send(None)
            call.close()
        assert pool.stats().blocked == 1
        assert futures() < before + 10
        pool.resume()
        await stays
    assert pool.stats().submitted == 2


@pytest.mark.parametrize("kind", [GeneratorExit, StopAsyncIteration])
async def test_an_error_that_means_something_to_a_coroutine_is_only_the_jobs(kind):
    async def job():
        await asyncio.sleep(0)
        raise kind

    async with Pool(1) as pool:
        failed = await pool.submit(job)
        assert await pool.run(echo, 1) == 1
    assert type(failed.exception()) is kind


async def test_a_refused_or_withdrawn_job_leaves_no_cycle():
    freed = []

    class Argument:
        def __del__(self):
            freed.append(True)

    gc.disable()
    try:
        async with Pool(1, 1) as pool:
            await pool.submit(nap, unique="running")
            await pool.submit(nap)
            await quiet()
            await pool.submit(echo, Argument(), unique="running")
            with suppress(asyncio.QueueFull):  # pytest.raises would keep the frames
                pool.submit_nowait(echo, Argument())
            with suppress(TimeoutError):
                async with asyncio.timeout(0.5):
                    await pool.submit(echo, Argument(), priority=1)
            await quiet()
            assert len(freed) == 3
    finally:
        gc.enable()


def test_a_busy_worker_that_is_thrown_away_with_its_loop_settles_nothing():
    result = script("""
        import asyncio, gc, logging, asyncpool

        async def main():
            pool = asyncpool.Pool(on_done=print)
            await pool.submit(asyncio.Event().wait)
            await asyncio.sleep(0.01)

        logging.getLogger("asyncio").disabled = True  # it reports the tasks that we destroy
        loop = asyncio.new_event_loop()
        loop.run_until_complete(main())
        loop.close()
        del loop
        gc.collect()
    """)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
