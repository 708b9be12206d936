"""A job's end is recorded, and its waiters are woken, before any hook or log handler runs."""

import asyncio
import gc
import logging
from contextlib import suppress

import pytest

from asyncpool import Adaptive, Pool, Retry
from tests.helpers import assert_at_rest, boom, echo, forever, nap, quiet, script


class Calls(logging.Handler):
    def __init__(self, call):
        super().__init__()
        self.emit = call


@pytest.fixture
def on_log():
    logger, handlers = logging.getLogger("asyncpool"), []

    def add(call):
        handlers.append(Calls(call))
        logger.addHandler(handlers[-1])

    yield add
    for handler in handlers:
        logger.removeHandler(handler)


def broken(*_):
    raise OSError("no space left")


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
