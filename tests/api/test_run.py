"""`asyncpool.run` and `paced_gc`."""

import asyncio
import gc
import sys

import pytest

import asyncpool
from asyncpool import Pool
from tests.helpers import forever, nap, quiet, script, steps


def test_run_uses_uvloop_and_restores_the_collector():
    before = gc.get_threshold()

    async def main():
        async with Pool(5000, None) as pool:
            for _ in range(5000):
                pool.submit_nowait(forever)
            await steps(25)
            raise LookupError(type(asyncio.get_running_loop()).__module__, gc.get_threshold())

    with pytest.raises(LookupError) as caught:
        asyncpool.run(main())
    module, during = caught.value.args
    assert (module == "uvloop") == (sys.platform != "win32")
    assert during[0] >= 50_000
    assert gc.get_threshold() == before


async def test_pacing_follows_the_running_jobs_and_a_pool_alone_changes_nothing():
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


async def test_a_small_pool_is_left_alone_however_many_jobs_wait():
    before = gc.get_threshold()
    with asyncpool.paced_gc():
        async with Pool(400, None) as pool:
            for number in range(10_000):
                pool.submit_nowait(nap, delay=number % 2)
            await quiet()
            assert gc.get_threshold() == before


@pytest.mark.parametrize("when", ["before", "while paced"])
async def test_the_programs_own_thresholds_are_never_undone(when):
    before, own = gc.get_threshold(), (5000, 20, gc.get_threshold()[2])
    try:
        if when == "before":
            gc.set_threshold(*own)
        with asyncpool.paced_gc():
            async with Pool(6000) as pool:
                for number in range(6000):
                    await pool.submit(nap)
                    if number == 3500 and when == "while paced":
                        assert gc.get_threshold() != before
                        gc.set_threshold(*own)
                await quiet()
                assert gc.get_threshold() == own
        assert gc.get_threshold() == own
    finally:
        gc.set_threshold(*before)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("running", [100, 5000])
def test_garbage_is_bounded_by_memory(running):
    source = """
        import asyncio, re, sys, asyncpool

        class Page:
            def __init__(self):
                self.text, self.me = b"x" * 100_000, self

        async def job():
            for _ in range(10_000 // running):  # no job ends meanwhile
                await asyncio.sleep(0.1 if running > 100 else 0)
                Page()

        async def main():
            async with asyncpool.Pool(running) as pool:
                for _ in range(running):
                    await pool.submit(job)

        running = int(sys.argv[2])
        sys.modules[sys.argv[1]].run(main())
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    plain, ours = (int(script(source, by, running).stdout) for by in ("asyncio", "asyncpool"))
    assert ours < plain + 400_000  # kilobytes, of the 1,000,000 that it leaves


def test_cycles_are_still_collected():
    # In a fresh process: an incremental collector's pace depends on the size of the heap.
    result = script("""
        import weakref, asyncpool

        class Cycle:
            def __init__(self):
                self.me, self.text = self, bytes(1000)  # with no GIL, Python goes by memory too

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
