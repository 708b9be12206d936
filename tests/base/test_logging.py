import asyncio
import functools

import pytest
import structlog

from asyncpool import Pool, Retry
from tests.helpers import boom, echo, forever, logged, nap, quiet, script


@pytest.mark.parametrize(
    ("fn", "options"),
    [(boom, {}), (forever, {"timeout": 1}), (echo, {"expires": 1}), (functools.partial(len), {})],
)
async def test_an_unread_failure_is_logged_once_when_its_handle_is_dropped(fn, options, caplog):
    async with Pool() as pool:
        pool.pause(2)
        await pool.submit(fn, **options)
        await asyncio.sleep(5)
        assert len(logged(caplog)) == 1
    assert len(logged(caplog)) == 1


async def test_a_failure_still_held_is_logged_by_close_and_a_read_one_never(caplog):
    async with Pool(retry=Retry()) as pool:
        held, read = await pool.submit(boom, "held"), await pool.submit(boom, "read")
        (await pool.submit(forever)).cancel()
        await pool.join()
        read.exception()
        assert not logged(caplog)
    del held, read
    (record,) = logged(caplog)
    assert str(record.exc_info[1]) == "held"


async def test_the_applications_structlog_configuration_is_used(caplog):
    try:
        with structlog.testing.capture_logs() as events:
            structlog.configure()
            async with Pool() as pool:
                await pool.submit(boom, name="sync")
    finally:
        structlog.reset_defaults()
    assert [(event["job"], event["log_level"]) for event in events] == [("sync", "error")]
    assert not logged(caplog)


@pytest.mark.parametrize("kind", [ValueError, asyncio.CancelledError])
async def test_a_broken_on_done_harms_no_job(kind, caplog):
    def on_done(job):
        raise kind

    async with Pool(1, on_done=on_done) as pool:
        assert await asyncio.gather(pool.run(nap, 1, 1), pool.run(nap, 1, 2)) == [1, 2]
        await quiet()
    assert len(logged(caplog, "on_done")) == 2


PROGRAM = """
    import asyncio, functools, sys, asyncpool

    async def fetch(token, password):
        if "fail" in sys.argv:
            raise ValueError("no luck")

    async def main():
        global kept
        pool = asyncpool.Pool()
        fn = functools.partial(fetch, password="sec" + "ret")
        kept = await pool.submit(fn, "sec" + "ret", name="two\\nlines %s")
        await (pool.join() if "open" in sys.argv else pool.close())

    asyncpool.run(main())
"""


def test_a_healthy_run_prints_nothing():
    result = script(PROGRAM)
    assert (result.stdout, result.stderr, result.returncode) == ("", "", 0)


@pytest.mark.parametrize("pool", ["closed", "open"])
def test_by_default_a_failure_goes_to_stderr_without_its_arguments(pool):
    result = script(PROGRAM, "fail", pool)
    assert result.stdout == ""
    assert "job='two\\nlines %s'" in result.stderr
    assert result.stderr.count("Traceback") == result.stderr.count("ValueError: no luck") == 1
    assert "secret" not in result.stderr


def test_neither_a_retry_nor_a_failure_imports_structlog():
    result = script("""
        import asyncio, sys, asyncpool

        async def main():
            async with asyncpool.Pool(retry=asyncpool.Retry(backoff=0)) as pool:
                await pool.submit(asyncio.sleep, "never")

        asyncio.run(main())
        print({"structlog", "rich"} & sys.modules.keys())
    """)
    assert result.stdout == "set()\n"
    assert "job failed and nobody read it" in result.stderr
