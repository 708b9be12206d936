"""Whole programs: how they are started, what they print and how they end."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.adapters.processes.helpers import is_alive, output_of, program, wait_until, write
from tests.adapters.processes.work import notes, release
from tests.helpers import ROOT, script


def test_prints_warnings_and_records_each_appear_once(tmp_path):
    library = """
        import logging, sys
        logger = logging.getLogger("library")
        logger.addHandler(logging.StreamHandler(sys.stdout))
        logger.propagate = False
        logger.addFilter(lambda record: setattr(record, "msg", record.msg + "!") or True)
        logging.root.addHandler(logging.StreamHandler(sys.stdout))
        def speak(): logger.warning("library")
    """
    write(tmp_path, {"library.py": library})
    source = """
        import asyncio, logging, os, sys, warnings
        from asyncpool import in_process
        logging.basicConfig(format="imported: %(message)s")
        def noisy():
            print("printed", sys.argv[1:], end=" ", flush=True)
            warnings.simplefilter("always")
            warnings.warn("warned")
            logging.info("logged")
        async def main():
            import library
            await in_process(noisy)()
            await in_process(library.speak)()
            await in_process(os.write)(1, bytes(1_000_000))
        if __name__ == "__main__":
            logging.basicConfig(format="parent: %(message)s", level="INFO", force=True)
            asyncio.run(main())
    """
    out, err = output_of(tmp_path, source, "--flag")
    assert out == "printed ['--flag'] logged\nlibrary!\n" + "\0" * 1_000_000
    assert (err.count("UserWarning: warned"), err.count("logged")) == (1, 1)
    assert err.endswith("parent: logged\n")


MODULE = """
    import sys
    sys.modules["cloudpickle"] = None
    import asyncpool, dataclasses
    {imports}
    @dataclasses.dataclass
    class Box:
        value: int
    def times(box): return Box(box.value * FACTOR)
    @asyncpool.in_process
    def decorated(box): return times(box)
    async def main():
        print(await asyncpool.in_process(times)(Box(6)) == await decorated(Box(6)) == Box(42))
    if __name__ == "__main__":
        asyncpool.run(main())
"""


@pytest.mark.parametrize(
    ("file", "arguments"),
    [("main", ["-m", "pkg.main"]), ("__main__", ["-m", "pkg"]), ("__main__", ["pkg"])],
)
def test_every_way_to_run_a_module_works(tmp_path, file, arguments):
    source = MODULE.format(imports="from . import FACTOR" if "-m" in arguments else "FACTOR = 7")
    write(tmp_path, {"pkg/__init__.py": "FACTOR = 7", f"pkg/{file}.py": source})
    with program(tmp_path, *arguments) as process:
        assert process.communicate() == ("True\n", "")


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_slow_import_is_not_the_jobs_time(tmp_path, kind):
    slow = f"""
        import multiprocessing, time
        if multiprocessing.parent_process(): time.sleep(1)
        {kind} same(number): return number
    """
    write(tmp_path, {"slow.py": slow})
    source = """
        import asyncpool
        async def main():
            from slow import same
            async with asyncpool.Pool(timeout=0.7) as pool:
                print(await pool.map(asyncpool.in_process(same), range(3)))
        if __name__ == "__main__":
            asyncpool.run(main())
    """
    assert output_of(tmp_path, source) == ("[0, 1, 2]\n", "")


UNGUARDED = """
import asyncpool
def own(): return 1
print(asyncpool.run(asyncpool.in_process(own)()))
"""


@pytest.mark.parametrize("arguments", [["main.py"], ["-m", "pkg"]])
def test_a_missing_guard_is_named(tmp_path, arguments):
    source = UNGUARDED + "if __name__ == '__main__': print('too late')"
    write(tmp_path, dict.fromkeys(["main.py", "pkg/__main__.py"], source))
    with program(tmp_path, *arguments) as process:
        out, err = process.communicate()
    assert (process.returncode, out) == (1, "")
    assert "work under if __name__ == '__main__'" in err.splitlines()[-1]


@pytest.mark.parametrize("arguments", [["-"], ["-m", "pkg"]])
def test_no_guard_is_needed_where_nothing_is_imported_again(tmp_path, arguments):
    write(tmp_path, {"pkg/__main__.py": UNGUARDED})
    with program(tmp_path, *arguments, stdin=subprocess.PIPE) as process:
        assert process.communicate(UNGUARDED) == ("1\n", "")


@pytest.mark.parametrize(
    ("has_extra", "arguments"),
    [
        (False, ["pkg/__main__.py"]),
        (True, ["pkg/__main__.py"]),
        (True, ["-m", "pkg"]),
        (True, ["-m", "cProfile", "-o", os.devnull, "pkg/__main__.py"]),
    ],
)
def test_what_is_defined_under_the_guard_needs_cloudpickle(tmp_path, has_extra, arguments):
    source = f"""
        import sys
        if not {has_extra}: sys.modules["cloudpickle"] = None
        import asyncpool, contextlib
        model = None
        @contextlib.contextmanager
        def load():
            global model
            model = "loaded"
            yield
        def imported(): return model
        async def main():
            async with asyncpool.Processes(1, lifespan=load) as cores:
                for fn in imported, guarded, lambda: imported():
                    try: print(await asyncpool.in_process(fn, cores)())
                    except TypeError as error: print("'cloudpickle' extra" in str(error))
        if __name__ == "__main__":
            def guarded(): return imported()
            asyncpool.run(main())
    """
    write(tmp_path, {"pkg/__main__.py": source})
    with program(tmp_path, *arguments) as process:
        out, _ = process.communicate()
    assert out.split() == ["loaded", *["loaded" if has_extra else "True"] * 2]


def test_it_works_on_any_loop_and_in_any_process_and_the_program_exits(tmp_path):
    source = """
        import asyncio, asyncpool, multiprocessing, os, warnings
        warnings.simplefilter("ignore")  # a loop that is never shut down leaves its transports
        pid = asyncpool.in_process(os.getpid)
        def in_a_daemon(): print(asyncio.run(pid()))
        if __name__ == "__main__":
            print(asyncio.run(pid()), asyncpool.run(pid()))
            multiprocessing.set_start_method("spawn")
            daemon = multiprocessing.Process(target=in_a_daemon, daemon=True)
            daemon.start()
            daemon.join()
            closed = asyncio.new_event_loop()
            print(closed.run_until_complete(pid()))
            closed.close()
            print(asyncio.new_event_loop().run_until_complete(pid()))
    """
    out, err = output_of(tmp_path, source)
    assert (len(set(out.split())), err) == (5, "")
    assert not any(map(is_alive, out.split()))


@pytest.mark.skipif(sys.version_info < (3, 14, 4), reason="multiprocessing would block for ever")
def test_a_process_that_dies_before_it_reads_its_orders_is_reaped(tmp_path):
    source = """
        import asyncpool, multiprocessing.resource_tracker, psutil, shutil, sys
        async def main():
            try: await asyncpool.Processes(1).__aenter__()
            except Exception as error: print(type(error).__name__, *str(error).split()[2:5])
        multiprocessing.resource_tracker.ensure_running()
        multiprocessing.set_executable(shutil.which("false"))
        sys.argv.append("more than a pipe holds" * 100_000)
        asyncpool.run(main())
        print(len(psutil.Process().children()))
    """
    assert output_of(tmp_path, source)[0] == "BrokenWorkerProcess exited with code\n1\n"


SERVICE = """
    import asyncio, asyncpool, functools, os, sys, time
    from tests.adapters.processes import work
    if __name__ == "__mp_main__" and sys.argv[1] == "importing":
        work.hold(".", "importing")
    def hog():
        work.note(".", "hog")
        return 9 ** 9 ** 9  # which holds the GIL
    async def main():
        lifespan = functools.partial(work.lifespan, ".")
        async with asyncpool.Processes(2, lifespan=lifespan) as cores:
            async with asyncpool.Pool(grace=60) as pool:
                if sys.argv[1] == "signal":
                    for fn in work.hold, work.hold_async:
                        job = await pool.submit(asyncpool.in_process(fn, cores), ".", fn.__name__)
                        job.add_done_callback(lambda job: print(job.state.value))
                else:
                    if os.fork() == 0:
                        work.hold(".", "fork")
                        os._exit(0)
                    await pool.submit(asyncpool.in_process(work.run_command, cores), ".")
                    await pool.submit(asyncpool.in_process(hog, cores))
                await asyncio.Event().wait()
    if __name__ == "__main__":
        asyncpool.run(main())
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_process_lets_calls_finish_within_the_grace(tmp_path, number):
    write(tmp_path, {"main.py": SERVICE})
    with program(tmp_path, "main.py", "signal") as process:
        wait_until(lambda: {"hold", "hold_async"} <= set(notes(tmp_path)))
        os.killpg(process.pid, number)
        for pid in notes(tmp_path, "enter"):  # as systemd does
            os.kill(pid, number)
        release(tmp_path, "hold")
        release(tmp_path, "hold_async")
        out, err = process.communicate()
    assert (out.split(), process.returncode) == (["succeeded"] * 2, -number)
    assert err.count("Traceback") <= 2 and "multiprocessing" not in err
    assert sorted(notes(tmp_path, "leave")) == sorted(notes(tmp_path, "enter"))


def test_a_signal_does_not_reach_a_process_that_is_still_importing(tmp_path):
    write(tmp_path, {"main.py": SERVICE})
    with program(tmp_path, "main.py", "importing") as process:
        wait_until(lambda: len(notes(tmp_path, "importing")) == 2)
        os.killpg(process.pid, signal.SIGINT)
        _, err = process.communicate()
    assert (process.returncode, "multiprocessing" in err) == (-signal.SIGINT, False)


@pytest.mark.parametrize(
    ("mode", "busy"), [("importing", ["importing"] * 2), ("working", ["command", "fork", "hog"])]
)
def test_nothing_outlives_a_parent_that_is_killed(tmp_path, mode, busy):
    write(tmp_path, {"main.py": SERVICE})
    with program(tmp_path, "-Wignore", "main.py", mode) as process:
        wait_until(lambda: sorted(each for each in notes(tmp_path) if each in busy) == busy)
        family = psutil.Process(process.pid).children(recursive=True)
        ours = [each for each in family if "resource_tracker" not in " ".join(each.cmdline())]
        ours = [each.pid for each in ours if each.pid not in notes(tmp_path, "fork")]
        process.kill()
        try:
            wait_until(lambda: not any(map(is_alive, ours)))
        finally:
            for each in family:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
    assert len(ours) == (2 if mode == "importing" else 3)


CELLS = [
    """
    import asyncio, contextlib, dataclasses, logging, os
    from asyncpool import Pool, Processes, in_process
    model, cache, LABEL = None, {}, "old"
    @contextlib.contextmanager
    def load():
        global model
        model, cache["label"] = "loaded", LABEL
        yield
    @dataclasses.dataclass
    class Row:
        text: str
        def label(self): return LABEL, model
    class Refused(Exception):
        def __init__(self, text, code):
            self.code = code
    cores = await Processes(1, lifespan=load).__aenter__()
    """,
    """
    LABEL = "new"
    def predict(row): return Row(f"{row.text} {model} {cache['label']} {LABEL}")
    async with Pool() as pool:
        assert await pool.run(in_process(predict, cores), Row("a")) == Row("a loaded old new")
    """,
    """
    LABEL = "newer"
    assert Row("").label() == ("newer", None)
    @in_process
    async def predict(): raise Refused("no", 7)
    assert (await asyncio.gather(predict(), return_exceptions=True))[0].code == 7
    """,
    """
    await cores.__aexit__(None, None, None)
    await in_process(lambda: (print("printed"), logging.error("logged")))()
    await asyncio.sleep(0.5)
    """,
]
NOTEBOOK = """
    import json, sys, textwrap, psutil
    from jupyter_client.manager import start_new_kernel
    kernel, client = start_new_kernel()
    try:
        for cell in {cells!r}:
            show = lambda message: print(message["content"].get("text", ""), end="")
            reply = client.execute_interactive(textwrap.dedent(cell), output_hook=show, timeout=60)
            assert reply["content"]["status"] == "ok", reply["content"]
        family = psutil.Process().children(recursive=True)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel()
    print("pids", *(each.pid for each in family))
"""


def test_a_real_notebook_kernel(tmp_path):
    write(tmp_path, {"main.py": NOTEBOOK.format(cells=CELLS)})
    # Under pytest, a kernel would not show what is written to its descriptors.
    environment = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    environment |= {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "main.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    shown, pids = result.stdout.rsplit("pids", 1)
    assert "printed" in shown and "logged" in shown
    wait_until(lambda: not any(map(is_alive, pids.split())))


def test_a_set_that_is_dropped_as_its_loop_ends_leaves_no_process():
    result = script("""
        import asyncio, multiprocessing, os
        from asyncpool import Processes, in_process

        async def main():
            call = in_process(os.getpid, Processes(1))
            await call()
            return call

        with asyncio.Runner() as runner:
            kept = [runner.run(main())]
            runner.run(asyncio.sleep(0))
            kept.clear()
        print(multiprocessing.active_children())
    """)
    assert (result.stdout, result.stderr) == ("[]\n", "")
