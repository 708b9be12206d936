"""Programs that end by a signal or by `sys.exit`, whatever their jobs do."""

import asyncio
import gc
import itertools
import logging
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import pytest

import asyncpool
from asyncpool import Pool, Retry
from tests import loops
from tests.helpers import ROOT, nap, script

PROGRAM = """
import asyncio, atexit, multiprocessing, signal, sys, threading, time, asyncpool

async def job(seconds):
    try:
        print("ready", flush=True)
        await asyncio.sleep(seconds)
        print("finished")
    finally:
        await asyncio.sleep(0.01)
        print("cleaned")

async def immortal():
    print("ready", flush=True)
    while True:
        try:
            await asyncio.sleep(60)
        except BaseException:
            pass

async def main():
{main}

{before}
try:
    {runner}.run(main())
finally:
    print("unwound")
"""


def program(main, before="", runner="asyncpool"):
    main = textwrap.indent(textwrap.dedent(main), "    ")
    return PROGRAM.format(main=main, before=before, runner=runner)


def terminated(source, times=1):
    command = [sys.executable, "-W", "error", "-c", source]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as process:
        try:
            for _ in range(times):
                assert process.stdout.readline() == "ready\n"
                process.terminate()
            process.wait(60)
            return process.returncode, process.stdout.read().split(), process.stderr.read()
        finally:
            process.kill()


def test_sigterm_unwinds_with_the_grace_and_then_kills():
    main = """
        async with asyncpool.Pool(1, grace=30) as pool:
            await pool.map(job, [0.5, 60])
    """
    before = "atexit.register(print, 'atexit'); threading.Timer(600, print).start()"
    out = ["finished", "cleaned", "unwound", "atexit"]
    assert terminated(program(main, before)) == (-signal.SIGTERM, out, "")


def test_a_second_sigterm_stops_even_a_blocked_loop():
    main = """
        try:
            print("ready", flush=True)
            await asyncio.sleep(60)
        finally:
            print("ready", flush=True)
            while True:  # Python can miss a signal that comes just before one long sleep
                time.sleep(0.01)
    """
    assert terminated(program(main), times=2) == (-signal.SIGTERM, ["unwound"], "")


@pytest.mark.parametrize("where", ["before", "in main"])
def test_a_programs_own_handler_is_left_alone(where):
    handler = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))"
    main = f"""
        {handler if where == "in main" else ""}
        async with asyncpool.Pool() as pool:
            await pool.run(job, 60)
    """
    result = terminated(program(main, handler if where == "before" else ""))
    assert result[:2] == (7, ["cleaned", "unwound"])


def test_the_handler_is_gone_afterwards_and_in_a_forked_child():
    main = """
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        child.start()
        await asyncio.sleep(0.3)
        child.terminate()
        child.join()
        print(child.exitcode)
    """
    result = script(program(main) + "print(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL)")
    assert result.stdout.split() == [str(-signal.SIGTERM), "unwound", "True"]


@pytest.mark.parametrize("runner", ["asyncio", "asyncpool"])
@pytest.mark.parametrize("ending", ["await pool.close(0)", ""])
def test_neither_a_job_nor_a_thread_that_never_ends_holds_up_the_exit(runner, ending):
    main = f"""
        pool = asyncpool.Pool(cleanup=0.1)
        await pool.submit(immortal)
        await pool.submit(lambda: asyncio.gather(immortal()))
        await pool.submit(lambda: asyncio.wait_for(immortal(), 600))
        await pool.submit(asyncpool.in_thread(threading.Event().wait))
        await asyncio.sleep(0.1)
        {ending}
    """
    result = script(program(main, runner=runner), timeout=60)
    assert (result.returncode, result.stdout.split()) == (0, ["ready"] * 3 + ["unwound"])
    assert "in immortal" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("runner", ["asyncio", "asyncpool"])
@pytest.mark.parametrize(
    "exit_",
    [
        "await pool.run(asyncpool.in_thread(sys.exit), 7)",
        "pool.resize(9); await pool.map(asyncpool.in_thread(sys.exit), [7] * 5)",
        "await asyncio.gather(pool.run(lambda: sys.exit(7)))",
        "await pool.map(job, (sys.exit(7) for _ in 'x'))",
        "pool.add_observer(lambda _: sys.exit(7)); await pool.run(asyncio.sleep, 0)",
    ],
    ids=["thread", "threads", "job", "source", "hook"],
)
def test_sys_exit_ends_the_program_after_the_other_jobs_clean_up(runner, exit_):
    main = f"""
        async with asyncpool.Pool(3, on_done=lambda job: print(job.name)) as pool:
            for _ in range(2):
                await pool.submit(job, 60)
            await asyncio.sleep(0.01)
            {exit_}
    """
    result = script(program(main, runner=runner))
    out = result.stdout.split()
    assert (result.returncode, out.count("cleaned"), out.count("job")) == (7, 2, 2), result.stderr


def test_run_lets_no_later_exit_cut_a_clean_up_short():
    main = """
        async def exits():
            sys.exit(7)

        async def passes_it_on():
            async with asyncio.TaskGroup() as group:
                group.create_task(exits())

        async with asyncpool.Pool() as pool:
            await pool.submit(job, 60)
            await asyncio.sleep(0.01)
            await pool.run(passes_it_on)
    """
    result = script(program(main))
    assert (result.returncode, result.stdout.split()) == (7, ["ready", "cleaned", "unwound"])


def test_an_input_that_never_ends_does_not_hold_up_an_exit():
    main = """
        async def source():
            yield 7
            await immortal()

        async with asyncpool.Pool(cleanup=0.1) as pool:
            await pool.map(lambda status: sys.exit(status), source())
    """
    assert script(program(main, runner="asyncio"), timeout=60).returncode == 7


def test_a_terminated_child_does_not_run_its_parents_atexit_functions():
    result = script("""
        import asyncio, atexit, multiprocessing, signal, asyncpool

        async def main():
            signal.raise_signal(signal.SIGTERM)
            await asyncio.sleep(60)

        atexit.register(print, "once")
        child = multiprocessing.get_context("fork").Process(target=lambda: asyncpool.run(main()))
        child.start()
        child.join()
        print(child.exitcode)
    """)
    assert result.stdout.split() == [str(-signal.SIGTERM), "once"]


def test_an_exit_that_lands_in_a_finaliser_is_not_lost():
    main = """
        async with asyncpool.Pool() as pool:
            await pool.submit(job, 60)
            await asyncio.sleep(0.01)
            type("Doomed", (), {"__del__": lambda _: signal.raise_signal(signal.SIGTERM)})()
    """
    result = script(program(main, "signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))"))
    assert (result.returncode, result.stdout.split()) == (7, ["ready", "cleaned", "unwound"])


class Tear:
    """Raises `SystemExit` at one of the places in the package where a signal handler could."""

    package = str(Path(asyncpool.__file__).parent)

    def __init__(self, place):
        self.left = place

    def __call__(self, frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(self.package):
            self.left -= 1
            if not self.left:
                raise SystemExit(7)


async def busy(tear, started, cleaned):
    async def job(number):
        started.append(number)
        try:
            await nap(1)
            if number == 3:
                await pool.run(job, 9)
        finally:
            cleaned.append(number)

    async with Pool(2, 1, timeout=5, retry=Retry(), key_limit=1) as pool:
        sys.setprofile(tear)
        await pool.submit(job, 0)
        async with pool.group() as group:
            for number in 1, 2, 3:
                await group.submit(job, number, key=number % 2, unique=number)
        await pool.map(job, [4, 5])


def time_to_exit(tear, started, cleaned):
    with suppress(SystemExit), asyncio.Runner(loop_factory=loops.VirtualUvloop) as runner:
        loop = runner.get_loop()
        for second in range(30):  # or the loop would take one lost wake-up for a deadlock
            loop.call_later(second, bool)
        try:
            runner.run(busy(tear, started, cleaned))
        finally:
            sys.setprofile(None)
    return loop.time()


@pytest.mark.skipif("uvloop" not in loops.VIRTUAL, reason="the standard loop can itself be torn")
@pytest.mark.filterwarnings("ignore")  # of the coroutines and finalisers that it cuts short
def test_an_exit_between_any_two_steps_of_the_pool_does_not_hang():
    logging.disable()
    try:
        for place in itertools.count(1, 3):
            tear, started, cleaned = Tear(place), [], []
            assert time_to_exit(tear, started, cleaned) < 20, place
            assert sorted(cleaned) == sorted(started), place
            if tear.left > 0:
                break
        gc.collect()
    finally:
        logging.disable(logging.NOTSET)
    assert len(cleaned) == 7


def test_a_hook_that_exits_at_every_job_cuts_no_clean_up_short():
    source = """
        import asyncio, asyncpool, sys
        async def slow_to_end(seconds):
            try: await asyncio.Event().wait()
            finally:
                await asyncio.sleep(seconds)
                print("cleaned up")
        async def main():
            async with asyncpool.Pool(on_done=lambda job: sys.exit(3)) as pool:
                for seconds in 0.01, 0.1: await pool.submit(slow_to_end, seconds)
                await pool.submit(asyncio.sleep, 0)
        asyncpool.run(main())
    """
    result = script(source)
    assert (result.returncode, result.stdout) == (3, "cleaned up\n" * 2)
