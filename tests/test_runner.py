"""`asyncpool.run` and `paced_gc`."""

import asyncio
import gc
import sys

import pytest

import asyncpool
from asyncpool import Pool
from tests.helpers import nap, quiet, script


def test_run_uses_uvloop_and_restores_the_collector():
    before = gc.get_threshold()

    async def main():
        async with Pool(5000, None) as pool:
            for _ in range(5000):
                pool.submit_nowait(asyncio.sleep, 0)
            await asyncio.sleep(0)
            raise LookupError(type(asyncio.get_running_loop()).__module__, gc.get_threshold())

    with pytest.raises(LookupError) as caught:
        asyncpool.run(main())
    module, during = caught.value.args
    assert (module == "uvloop") == (sys.platform != "win32")
    assert during[0] >= 50_000
    assert gc.get_threshold() == before


async def test_pacing_follows_the_live_jobs_and_a_pool_alone_changes_nothing():
    before = gc.get_threshold()
    async with Pool(3000) as pool:
        for _ in range(3000):
            await pool.submit(nap)
        await quiet()
        assert gc.get_threshold() == before
        with asyncpool.paced_gc():
            with asyncpool.paced_gc():
                pass
            assert gc.get_threshold()[0] >= 30_000
            await pool.join()
            await quiet()
            assert gc.get_threshold() == before


def test_cycles_are_still_collected():
    # In a fresh process: an incremental collector's pace depends on the size of the heap.
    result = script("""
        import weakref, asyncpool

        class Cycle:
            def __init__(self):
                self.me = self

        async def main():
            alive = weakref.WeakSet()

            async def job():
                alive.add(Cycle())

            async with asyncpool.Pool(100, 100) as pool:
                for _ in range(100_000):
                    await pool.submit(job)
                print(len(alive))

        asyncpool.run(main())
    """)
    assert int(result.stdout) < 50_000
