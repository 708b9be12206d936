"""Progress bars and the live table, in a log and on a real terminal."""

import asyncio
import os
import pty
import subprocess
import sys
from contextlib import suppress

import asyncpool
from asyncpool import Lane, Pool
from tests.helpers import ROOT, boom, nap


async def test_progress_in_a_log_is_a_plain_line_now_and_then(capsys):
    async def job(item):
        await (boom(after=3) if item == 0 else nap(3))

    job.__qualname__ = "[red]job\n"
    async with Pool(1) as pool, pool.as_completed(job, range(5), progress=True) as jobs:
        async for each in jobs:
            each.exception()
    out, err = capsys.readouterr()
    assert (out, err.splitlines()) == (
        "",
        [
            r"[red]job\n: 3/5 done, 1 failed, 0.3/s, 0:00:07 left",
            r"[red]job\n: 5/5 done, 1 failed, 0.3/s, 0:00:15 elapsed",
        ],
    )


async def test_total_gives_the_length_of_an_iterator(capsys):
    async with Pool(1) as pool:
        await pool.for_each(nap, iter([3] * 5), progress=True, total=5)
    assert capsys.readouterr().err.startswith("nap: 3/5 done, 0 failed, 0.3/s, 0:00:07 left")


async def test_a_groups_total_grows_as_jobs_are_added(capsys):
    async with Pool() as pool, pool.group(progress=True) as group:
        for _ in range(3):
            await group.submit(nap)
    assert capsys.readouterr().err.startswith("group: 3/3 done, 0 failed, 3.0/s")


async def test_the_live_table_shows_every_lane(capsys):
    async with Pool(2, lanes={"[bold]a": Lane(target=2), "b": Lane()}) as pool:
        pool.lanes["b"].pause()
        await pool.submit(nap, lane="b")
        async with asyncpool.monitor.live(pool):
            for _ in range(8):
                await pool.submit(nap, 4, lane="[bold]a")
            await asyncio.sleep(150)
    rows = [" ".join(line.split()) for line in capsys.readouterr().err.splitlines()]
    assert rows[2] == "[bold]a 2/2 2 0 0.4 4.0s 8.0s 10.0s 0% <2s"
    assert rows[6].startswith("[bold]a 0/2 0 0 0.4 █")
    assert rows[-1].startswith("b (paused) 0/2 1 0 0.0 ▁▁▁▁▁▁▁▁▁▁ 0ms 0ms 2min")


PROGRAM = """
import asyncio, asyncpool

async def main():
    async with asyncpool.Pool(1) as pool, asyncpool.monitor.live(pool, every=0.1):
        async with pool.map(asyncio.sleep, iter([0.1] * 3), progress=True) as results:
            async for _ in results:
                print("result")

asyncpool.run(main())
"""


def test_on_a_terminal_views_share_the_screen_and_leave_stdout_alone():
    reader, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "NO_COLOR": "1"}
    streams = {"stdout": subprocess.PIPE, "stderr": terminal, "env": environment}
    with subprocess.Popen([sys.executable, "-c", PROGRAM], cwd=ROOT, **streams) as program:
        os.close(terminal)
        screen = b""
        with open(reader, "rb", buffering=0) as file, suppress(OSError):  # Linux's end of file
            while chunk := file.read(4096):
                screen += chunk
        assert program.stdout.read() == b"result\n" * 3
    text = screen.decode()
    assert "━" in text and "3 done, 0 failed" in text and "jobs/s" in text
    assert text.count("\x1b[?25l") == text.count("\x1b[?25h") == 1  # the cursor, hidden once
