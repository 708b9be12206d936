"""Each private part of CPython that the package uses. A failure here means that Python changed."""

import asyncio
import logging
import queue
import re
import threading
from pathlib import Path

import anyio
import pytest

from asyncpool._base import cpython
from tests.helpers import forever, future, quiet, script


def test_every_function_of_the_module_is_tested_here():
    own = [n for n, x in vars(cpython).items() if getattr(x, "__module__", "") == cpython.__name__]
    tested = set(re.findall(r"cpython\.(\w+)", Path(__file__).read_text()))
    assert {name for name in own if name[0] not in "_A"} - tested == set()


async def test_running_loop():
    found = []
    (thread := threading.Thread(target=lambda: found.append(cpython.running_loop()))).start()
    thread.join()
    assert (cpython.running_loop(), found) == (asyncio.get_running_loop(), [None])


def test_a_hidden_task_is_not_waited_for():
    result = script("""
        import asyncio
        from asyncpool._base import cpython

        async def main():
            task = asyncio.create_task(asyncio.sleep(600))
            await asyncio.sleep(0)
            cpython.hide_from_all_tasks(task)
            cpython.keep_for_ever(task)
            print(task in asyncio.all_tasks())

        asyncio.run(main())
    """)
    assert (result.stdout, result.stderr) == ("False\n", "")


async def test_force_cancelled():
    task = asyncio.create_task(forever())
    await quiet()
    cpython.force_cancelled(task)
    assert task.cancelled()
    task.get_coro().close()


async def test_is_asyncio_wait():
    class Spy(asyncio.Future):
        def add_done_callback(self, fn, **options):
            seen.append(cpython.is_asyncio_wait(fn))

    seen = []
    await asyncio.wait([Spy()], timeout=1)
    assert (seen, cpython.is_asyncio_wait(print)) == ([True], False)


async def in_task_group(awaited):
    async with asyncio.TaskGroup() as group:
        group.create_task(plainly(awaited))


async def in_anyio_group(awaited):
    async with anyio.create_task_group() as group:
        group.start_soon(plainly, awaited)


async def plainly(awaited):
    await awaited


async def under(manager, awaited):
    if hasattr(manager := manager(), "__aenter__"):
        async with manager:
            await awaited
    else:
        with manager:
            await awaited


@pytest.mark.parametrize(
    ("wait", "any_will_do", "is_timed"),
    [
        (plainly, False, False),
        (lambda x: plainly(asyncio.gather(x)), False, False),
        (lambda x: asyncio.wait([x]), False, False),
        (lambda x: asyncio.wait([x], return_when=asyncio.FIRST_COMPLETED), True, False),
        (lambda x: asyncio.wait([x], timeout=9), False, True),
        (lambda x: asyncio.wait_for(x, 9), False, True),
        (lambda x: under(lambda: asyncio.timeout(9), x), False, True),
        (lambda x: under(lambda: asyncio.timeout(None), x), False, False),
        (lambda x: under(lambda: anyio.fail_after(9), x), False, True),
        (in_task_group, False, False),
        (in_anyio_group, True, False),
    ],
)
async def test_what_a_task_waits_for(wait, any_will_do, is_timed):
    def leaves(waiter):
        members = cpython.awaited_by(waiter).members
        return {leaf for each in members if each is not waiter for leaf in leaves(each)} or {waiter}

    task = asyncio.create_task(wait(awaited := future()))
    await quiet()
    assert awaited in leaves(task)
    assert [cpython.is_awaiting_any(task, {x}) for x in (awaited, future())] == [True, False]
    assert cpython.awaited_by(task).any_will_do == any_will_do
    assert cpython.has_time_limit(task) == is_timed
    awaited.set_result(None)
    await task


async def test_the_chain_of_awaits_goes_through_async_generators():
    async def inner():
        yield await awaited

    async def outer():
        await anext(generator, None)

    awaited, generator = future(), inner()
    task = asyncio.create_task(outer())
    await quiet()
    frames = cpython.summarise(frame for _, frame in cpython.await_chain(task))
    assert [frame.name for frame in frames] == ["outer", "inner"]
    assert cpython.blocking_future(task) is cpython.blocking_future(awaited) is awaited
    awaited.set_result(None)
    await task
    await generator.aclose()


def test_the_stack_of_another_thread():
    def waits_here():
        arrived.set()
        go_on.wait(60)

    arrived, go_on = threading.Event(), threading.Event()
    (thread := threading.Thread(target=waits_here)).start()
    arrived.wait(60)
    names = [frame.name for frame in cpython.thread_stack(thread)]
    go_on.set()
    thread.join()
    assert names[names.index("waits_here") - 1] == "run"
    assert cpython.thread_stack(thread) == []


def test_real_queue():
    assert cpython.RealQueue is queue.SimpleQueue


def test_has_gil():
    result = script("""
        import sysconfig
        from asyncpool._base import cpython
        print(cpython.has_gil() != bool(sysconfig.get_config_var("Py_GIL_DISABLED")))
    """)
    assert result.stdout == "True\n"


def test_the_order_of_things_at_exit():
    result = script("""
        import atexit, multiprocessing, threading, time
        from asyncpool._base import cpython

        threading.Thread(target=(over := threading.Event()).wait).start()
        cpython.before_threads_are_joined(over.set)
        cpython.start_resource_tracker()
        atexit.register(print, "atexit")
        child = multiprocessing.get_context("spawn").Process(target=time.sleep, args=[600])
        child.start()
        cpython.before_children_are_joined(child.kill)
        cpython.before_children_are_joined(lambda: print("undone"))()
        cpython.run_atexit_functions()
        print(child.is_alive())
    """)
    assert (result.stdout.split(), result.stderr) == (["atexit", "False"], "")


def test_logging():
    cpython.log_levels_have_changed()
    assert not cpython.log_levels_have_changed()
    logging.getLogger(__name__).setLevel(logging.INFO)
    assert cpython.log_levels_have_changed()
    assert cpython.format_string_of(logging.Formatter("%(name)s")) == "%(name)s"


def test_starting_processes():
    result = script("""
        import multiprocessing
        from asyncpool._base import cpython

        spawn = multiprocessing.get_context("spawn")
        cpython.start_resource_tracker()
        try:
            with cpython.importing_main():
                spawn.Process(target=int).start()
        except RuntimeError as error:
            print("bootstrapping" in str(error))

        def broken(*_, **__):
            raise BrokenPipeError

        multiprocessing.set_executable("/bin/false")
        multiprocessing.popen_spawn_posix.open = broken
        try:
            spawn.Process(target=int).start()
        except BrokenPipeError as error:
            print(cpython.reap_unstarted(error))
    """)
    assert (result.stdout.split(), result.stderr) == (["True", "1"], "")
