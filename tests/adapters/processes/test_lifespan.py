"""Starting, replacing and stopping processes."""

import asyncio
import os
import signal
from collections import Counter
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from functools import partial

import pytest
from anyio import BrokenWorkerProcess

from asyncpool import Pool, Processes, in_process
from tests.adapters.processes import work
from tests.adapters.processes.helpers import begun, is_alive, until
from tests.adapters.processes.work import hold_async, notes, release
from tests.helpers import logged

pytestmark = pytest.mark.one_real_loop


@pytest.fixture(params=[work.lifespan, work.lifespan_async], ids=["sync", "async"])
def lifespan(request, tmp_path):
    return partial(request.param, tmp_path)


async def test_it_runs_once_around_each_process(tmp_path, lifespan):
    async with Processes(2, lifespan=lifespan) as cores:
        pids = notes(tmp_path, "enter")
        assert len(set(pids)) == 2
        for fn in work.loaded, work.loaded_async, work.loaded:
            assert await in_process(fn, cores)() in pids
        assert notes(tmp_path) == ["enter"] * 2
    assert sorted(notes(tmp_path, "leave")) == sorted(pids)


async def test_entering_raises_its_error(tmp_path, lifespan, caplog):
    release(tmp_path, "enter-fails")
    with pytest.raises(LookupError, match=r"(?s)cannot enter.*in step"):
        async with Processes(2, lifespan=lifespan):
            pass
    assert not logged(caplog)


async def test_entering_names_a_death_in_it(tmp_path):
    release(tmp_path, "enter-exits")
    with pytest.raises(BrokenWorkerProcess, match=r"exited with code 3 before it was ready$"):
        await Processes(1, lifespan=partial(work.lifespan, tmp_path)).__aenter__()


@pytest.mark.parametrize("moment", ["at once", "while it hangs"])
async def test_entering_can_be_cancelled(tmp_path, lifespan, moment):
    release(tmp_path, "enter-hangs")
    entering = asyncio.ensure_future(Processes(2, lifespan=lifespan).__aenter__())
    await (asyncio.sleep(0) if moment == "at once" else begun(tmp_path, "enter-hanging"))
    entering.cancel()
    await asyncio.wait([entering])
    assert entering.cancelled()
    assert not any(map(is_alive, notes(tmp_path, "enter-hanging")))


@pytest.mark.parametrize(
    ("trouble", "event"), [("leave-fails", "lifespan failed"), ("leave-hangs", "did not exit")]
)
async def test_trouble_at_its_end_is_logged(tmp_path, lifespan, trouble, event, caplog):
    release(tmp_path, trouble)
    async with Processes(1, lifespan=lifespan, cleanup=0.3 if "hangs" in trouble else None):
        pass
    assert [event in record.getMessage() for record in logged(caplog)] == [True]


async def test_only_a_second_cancellation_cuts_its_end_short(tmp_path):
    async def block():
        async with Processes(1, lifespan=partial(work.lifespan, tmp_path), cleanup=None):
            pass

    release(tmp_path, "leave-hangs")
    task = asyncio.create_task(block())
    pid = await begun(tmp_path, "leave-hanging")
    task.cancel()
    await asyncio.sleep(0.1)
    assert is_alive(pid)
    task.cancel()
    await asyncio.wait([task])
    assert (task.cancelled(), is_alive(pid)) == (True, False)


async def test_a_slow_start_is_not_the_jobs_time(tmp_path):
    release(tmp_path, "enter-hangs")
    cores = Processes(1, lifespan=partial(work.lifespan, tmp_path))  # on demand
    async with Pool(timeout=0.5) as pool:
        job = await pool.submit(in_process(work.loaded, cores))
        await asyncio.sleep(0.8)
        release(tmp_path, "enter-hanging")
        assert await job == await begun(tmp_path, "enter")


async def test_calls_fail_while_no_process_can_start_and_then_recover(tmp_path):
    async with Processes(1, lifespan=partial(work.lifespan, tmp_path), max_jobs=1) as cores:
        call = in_process(work.loaded, cores)
        release(tmp_path, "enter-fails")
        first, *rest = await asyncio.gather(call(), call(), call(), return_exceptions=True)
        for error in rest:
            assert (type(error), type(error.__cause__)) == (BrokenWorkerProcess, LookupError)
            assert "cannot enter" in str(error)
        (tmp_path / "enter-fails").unlink()
        assert await call() != first


async def test_the_others_serve_while_a_replacement_fails_to_start(tmp_path, caplog):
    async with Processes(2, lifespan=partial(work.lifespan, tmp_path)) as cores:
        doomed = await in_process(os.getpid, cores)()
        (survivor,) = set(notes(tmp_path, "enter")) - {doomed}
        release(tmp_path, "enter-fails")
        os.kill(doomed, signal.SIGKILL)
        await until(lambda: logged(caplog, "failed to start"))
        calls = [in_process(os.getpid, cores)() for _ in range(9)]
        assert set(await asyncio.gather(*calls)) == {survivor}
        (tmp_path / "enter-fails").unlink()
        await until(lambda: len(notes(tmp_path, "enter")) == 3)
    assert logged(caplog, "idle process died")


@pytest.mark.parametrize("fn", [work.loaded, work.loaded_async])
async def test_a_process_is_replaced_after_max_jobs(tmp_path, fn):
    async with Processes(1, lifespan=partial(work.lifespan, tmp_path), max_jobs=3) as cores:
        pids = await asyncio.gather(*(in_process(fn, cores)() for _ in range(8)))
    assert list(Counter(pids).values()) == [3, 3, 2]
    assert set(notes(tmp_path, "leave")) == set(pids)


async def test_a_long_async_call_does_not_hold_up_the_replacement(tmp_path):
    async with Processes(1, max_jobs=1) as cores, Pool() as pool:
        long = await pool.submit(in_process(hold_async, cores), tmp_path, "long")
        pid = await pool.run(in_process(work.pid_async, cores))
        release(tmp_path, "long")
        assert await long != pid


SESSION = ContextVar("session")


@contextmanager
def with_session():
    SESSION.set(asyncio.run(work.same_async("open")))  # no loop is running yet
    yield


def swap_session():
    seen = SESSION.get()
    SESSION.set("swapped")
    return asyncio.run(work.same_async(seen))


async def test_each_call_has_a_copy_of_its_context():
    async with Processes(1, lifespan=with_session) as cores:
        assert [await in_process(swap_session, cores)() for _ in range(2)] == ["open"] * 2


@asynccontextmanager
async def with_helper(folder):
    async def helper():
        await hold_async(folder, f"helper{os.getpid()}")
        raise LookupError("the helper failed")

    async with asyncio.TaskGroup() as group:
        task = group.create_task(helper())
        yield
        task.cancel()


async def test_a_lifespan_that_fails_later_has_its_process_replaced(tmp_path, caplog):
    async with Processes(1, lifespan=partial(with_helper, tmp_path)) as cores:
        pid = await in_process(os.getpid, cores)()
        release(tmp_path, f"helper{pid}")
        (record,) = await until(lambda: logged(caplog, "lifespan failed"))
        assert record.exc_info[1].exceptions[0].args == ("the helper failed",)
        assert await in_process(os.getpid, cores)() != pid


@asynccontextmanager
async def with_broken_helper():
    async with asyncio.TaskGroup() as group:
        group.create_task(work.call_async(int, "x"))
        yield


async def test_a_lifespan_that_fails_as_soon_as_it_is_entered_has_failed_to_start(caplog):
    try:
        async with Processes(3, lifespan=with_broken_helper):  # if all were ready for a moment
            raise (await until(lambda: logged(caplog, "failed to start")))[0].exc_info[1]
    except* ValueError as group:
        errors = group.exceptions
    assert "invalid literal" in str(errors[0])


async def test_a_start_that_hangs_has_an_end(tmp_path):
    release(tmp_path, "enter-hangs")
    cores = Processes(1, lifespan=partial(work.lifespan, tmp_path), startup=0.5)
    with pytest.raises(BrokenWorkerProcess, match=r"no process could start.*startup=0\.5"):
        await in_process(os.getpid, cores)()


async def test_a_replacement_that_is_starting_at_the_close_leaves_its_lifespan(tmp_path):
    async with Processes(1, lifespan=partial(work.lifespan, tmp_path), max_jobs=1) as cores:
        release(tmp_path, "enter-hangs")
        await in_process(os.getpid, cores)()
        await begun(tmp_path, "enter-hanging")
        asyncio.get_running_loop().call_later(0.05, release, tmp_path, "enter-hanging")
    assert notes(tmp_path) == ["enter", "leave", "enter-hanging", "enter", "leave"]


def test_a_set_in_an_unfinished_generator_ends_with_the_loop(tmp_path):
    async def pids():
        async with Processes(1, lifespan=partial(work.lifespan, tmp_path)) as cores:
            yield await in_process(os.getpid, cores)()

    async def main():
        return await anext(held)

    held = pids()
    assert [asyncio.run(main())] == notes(tmp_path, "leave")


@pytest.mark.parametrize(
    ("lifespan", "text"),
    [
        (dict, "returned dict, not a context manager"),
        (work.same_async, "returned coroutine"),
        (partial(work.lifespan, (n for n in ())), "cannot pickle the lifespan"),
    ],
)
async def test_what_is_no_lifespan_is_named(lifespan, text):
    with pytest.raises(TypeError, match=text):
        await Processes(1, lifespan=lifespan).__aenter__()


@pytest.mark.parametrize(
    ("mistake", "kind", "text"),
    [
        (lambda: Processes(0), ValueError, "count must be at least 1"),
        (lambda: Processes(1.5), TypeError, "whole number"),
        (lambda: Processes(max_jobs=0), ValueError, "max_jobs"),
        (lambda: Processes(lifespan=3), TypeError, "a function, not int"),
        (lambda: Processes(startup=0), ValueError, "startup"),
        (lambda: Processes(cleanup=-1), ValueError, "cleanup"),
        (lambda: Processes(lifespan=work.lifespan(".")), TypeError, r"not load\(\)"),
        (lambda: in_process(5), TypeError, "takes a function"),
        (lambda: in_process(Processes()), TypeError, "function first"),
        (lambda: in_process(len, 4), TypeError, "cores must be a Processes"),
    ],
)
def test_misuse_is_named(mistake, kind, text):
    with pytest.raises(kind, match=text):
        mistake()
