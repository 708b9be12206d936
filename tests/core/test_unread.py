"""Each error, and each job that ends without having run, reaches a reader or the log once."""

import asyncio
from contextlib import suppress

import pytest

from asyncpool import Job, JobCancelled, Pool, Retry
from tests.helpers import boom, broken, forever, logged, nap, quiet, script

CANCELLED = "nobody was waiting for them"


@pytest.mark.parametrize("how", [{"grace": 0}, {"grace": 1}, {"grace": 1, "drain": False}])
async def test_one_warning_counts_the_jobs_that_nobody_waits_for(how, caplog):
    pool = Pool(2)
    jobs = [await pool.submit(forever) for _ in range(9)]
    jobs[0].add_done_callback(id)
    jobs[1].add_done_callback(Job.exception)
    jobs[2].cancel()
    waiters = asyncio.gather(jobs[3], jobs[4].as_future(), return_exceptions=True)
    await quiet()
    await pool.close(**how)
    await waiters
    (record,) = logged(caplog)
    assert record.levelname == "WARNING"
    assert "jobs=5 reason='its pool closed'" in record.getMessage()


@pytest.mark.parametrize(("on_done", "warnings"), [(Job.exception, 0), (id, 1)])
async def test_on_done_is_a_reader_if_it_reads(on_done, warnings, caplog):
    pool = Pool(on_done=on_done)
    await pool.submit(forever)
    await pool.close(0)
    assert len(logged(caplog, CANCELLED)) == warnings


@pytest.mark.parametrize("is_busy", [False, True])
async def test_a_job_whose_task_was_cancelled_behind_the_pools_back(is_busy, caplog):
    async def leaks():
        raise asyncio.CancelledError

    async with Pool() as pool:
        await pool.submit(nap, 100 * is_busy)
        await pool.submit(leaks)
        await asyncio.sleep(60)
        assert len(logged(caplog, "its task was cancelled")) == 1
    assert len(logged(caplog)) == 1


@pytest.mark.parametrize("runner", ["asyncio.run", "asyncpool.run", "loop.run_until_complete"])
def test_a_pool_that_is_never_closed(runner):
    result = script(f"""
        import asyncio, logging, asyncpool

        async def main():
            for _ in range(50):
                await pool.submit(asyncio.sleep, 60)
            await asyncio.sleep(0.01)

        logging.getLogger("asyncio").disabled = True  # it reports the tasks of a loop left open
        pool, loop = asyncpool.Pool(2), asyncio.new_event_loop()
        {runner}(main())
        loop.close()
    """)
    (line,) = result.stderr.splitlines()
    assert f"{CANCELLED} jobs=50" in line


@pytest.mark.parametrize("by", ["caller", "close"])
@pytest.mark.parametrize("is_read", [True, False])
async def test_a_job_cancelled_while_it_backs_off_keeps_its_error(by, is_read, caplog):
    pool = Pool(retry=Retry(backoff=5))
    job = await pool.submit(boom, "the real cause")
    reader = asyncio.ensure_future(job) if is_read else None
    await asyncio.sleep(1)
    if by == "caller":
        job.cancel()
    await pool.close(drain=False)
    if is_read:
        with pytest.raises(JobCancelled):
            await reader
    assert [str(r.exc_info[1]) for r in logged(caplog, "failed")] == ["the real cause"][is_read:]
    assert str(job.exception().__cause__) == "the real cause"


async def test_an_error_that_a_retry_has_superseded_is_forgotten(caplog):
    async def hangs_the_second_time():
        await (boom() if job.attempts == 1 else forever())

    async with Pool(retry=Retry(backoff=0)) as pool:
        job = pool.submit_nowait(hangs_the_second_time)
        await asyncio.sleep(1)
        job.cancel()
    assert (job.exception().__cause__, logged(caplog)) == (None, [])


async def test_a_held_failure_is_logged_within_a_minute(caplog):
    async with Pool() as pool:
        held = [await pool.submit(boom, str(after), after) for after in (0, 1, 2, 100)]
        await asyncio.sleep(50)
        held[1].exception()
        assert not logged(caplog)
        await asyncio.sleep(11)
        assert [str(record.exc_info[1]) for record in logged(caplog)] == ["0", "2"]
        await asyncio.sleep(99)
        assert len(logged(caplog)) == 3
    assert len(logged(caplog)) == 3


async def test_a_failure_that_an_open_block_will_raise_is_not_logged_too(caplog):
    async with Pool() as pool:
        with pytest.raises(ValueError):
            await pool.map(lambda n: nap(n) if n else boom(), [200, 0])
        with pytest.raises(ExceptionGroup):
            async with pool.group(fail_fast=False) as group:
                await group.submit(boom)
                await asyncio.sleep(200)
                await pool.close()
    assert not logged(caplog)


async def test_a_block_that_ends_or_hands_a_job_over_shields_it_no_longer(caplog):
    async with Pool() as pool:
        with suppress(TimeoutError):
            async with asyncio.timeout(100), pool.group(fail_fast=False) as group:
                held = [await group.submit(boom), await group.submit(forever)]
        async with pool.as_completed(boom, ["x"]) as jobs:
            held.append(await anext(jobs))
            await asyncio.sleep(60)
            assert len(logged(caplog)) == 2


async def test_an_event_that_a_handler_breaks_on_goes_to_the_loop(on_log):
    events = []
    asyncio.get_running_loop().set_exception_handler(lambda _, event: events.append(event))
    on_log(broken)
    pool = Pool()
    held = await pool.submit(boom)
    await pool.submit(forever)
    await pool.close(1)
    assert [CANCELLED in event["message"] for event in events] == [True, False]
    assert events[1]["exception"].__context__ is held.exception()


def test_with_every_handler_broken_the_pool_works_and_stderr_is_told():
    result = script("""
        import asyncio, logging, asyncpool

        async def main():
            async with asyncpool.Pool(target=0.001) as pool:
                pool.add_wrapper(lambda attempt: [][0])
                pool.add_observer(lambda report: {}[0])
                print(await pool.run(asyncio.sleep, 0.01, "done"))

        logging.root.addHandler(handler := logging.Handler())
        handler.emit = lambda record: 1 / 0
        asyncio.run(main())
    """)
    assert (result.returncode, result.stdout) == (0, "done\n")
    assert result.stderr.count("asyncpool could not log: hook failed") >= 2
