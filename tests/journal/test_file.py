"""The file: kills, a full disk, other processes, other files, its format, and the command."""

import asyncio
import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing

import pytest

from asyncpool import Journal, JournalError, Pool
from tests.helpers import ROOT, python, script
from tests.journal.jobs import calls, command, counts, paid, run, upper

pytestmark = pytest.mark.one_real_loop

WORKERS, ITEMS = 8, 3_000
BATCH = f"""
import asyncio, os, random, sys, asyncpool

async def job(item: dict) -> tuple[int, str]:
    os.write(1, b"start %d\\n" % item["n"])
    await asyncio.sleep(random.random() / 300)
    return item["n"], "x" * (item["n"] % 7 * 900)

def seen(job):
    os.write(1, b"seen %d\\n" % job.args[0]["n"])

async def main():
    os.write(1, b"ready 0\\n")
    async with asyncpool.Pool({WORKERS}, on_done=seen) as pool:
        results = await pool.map(job, ({{"n": n}} for n in range({ITEMS})), journal=sys.argv[1])
    assert results == [(n, "x" * (n % 7 * 900)) for n in range({ITEMS})]

import asyncpool._api.journaling  # so that no kill is spent on an import
asyncio.run(main())
"""


def test_a_batch_that_is_killed_again_and_again_repeats_only_what_was_in_flight(path):
    rng, starts, seen, in_flight = random.Random(1), Counter(), set(), Counter()
    for kill in range(21):
        with subprocess.Popen([sys.executable, "-c", BATCH, path], stdout=subprocess.PIPE) as batch:
            lines = [batch.stdout.readline()]
            if kill < 20:  # the first few are while it makes the file
                lines += [batch.stdout.readline() for _ in range(rng.randrange(150) * (kill > 4))]
                time.sleep(rng.random() * 0.005)
                batch.kill()
            events = [line.split() for line in [*lines, *batch.stdout]]
        assert batch.returncode == (-9 if kill < 20 else 0)
        started = [int(n) for event, n in events if event == b"start"]
        assert not seen.intersection(started)
        seen.update(int(n) for event, n in events if event == b"seen")
        unseen = set(started) - seen
        assert len(unseen) <= WORKERS
        starts.update(started)
        in_flight.update(unseen)
    assert all(1 <= starts[n] <= 1 + in_flight[n] for n in range(ITEMS))
    assert (starts.total() > ITEMS, counts(path)["succeeded"]) == (True, ITEMS)


@pytest.mark.parametrize("method", ["map", "as_completed", "for_each"])
def test_a_write_that_fails_stops_the_batch_at_once(path, method):
    source = """
        import asyncio, resource, sys, asyncpool
        calls = []
        async def job(item):
            calls.append(item)
            await asyncio.sleep(0 if item else 1_000)  # what `map` waits for
            return "x" * 5_000
        async def main():
            resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, resource.RLIM_INFINITY))
            async with asyncpool.Pool(4, retry=asyncpool.Retry()) as pool:
                try:
                    await getattr(pool, sys.argv[2])(job, range(900), journal=sys.argv[1])
                except asyncpool.JournalError as error:
                    print(len(calls), pool.stats().succeeded, error)
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        asyncio.run(main())
    """
    result = script(source, path, method)
    made, succeeded, error = result.stdout.split(maxsplit=2)
    assert (error, result.stderr) == (f"cannot use the journal '{path}': disk I/O error\n", "")
    assert 0 < counts(path)["succeeded"] == int(succeeded) < int(made) <= int(succeeded) + 4


async def test_one_process_uses_it_at_a_time_and_others_may_read(path):
    source = """
        import asyncio, sys
        from tests.journal.jobs import run, upper
        print(asyncio.run(run(upper, "a", sys.argv[1])))
    """
    (link := path.with_name("link")).symlink_to(path)
    async with Pool() as pool, pool.map(upper, ["a", "hang"], journal=path) as results:
        assert await anext(results) == "A"
        assert "is in use by another process" in script(source, link).stderr
        with pytest.raises(JournalError, match="in use by another process or event loop"):
            await asyncio.to_thread(lambda: asyncio.run(run(upper, "a", path)))
        assert counts(path)["succeeded"] == 1
    assert script(source, link).stdout == "['A']\n"


async def test_a_fork_that_outlives_a_killed_batch_holds_no_lock(path):
    source = """if True:
        import asyncio, os, sys, asyncpool
        async def job(item):
            if item == "fork" and os.fork() == 0:
                print(flush=True)
                os._exit(len(sys.stdin.read()))
            if item == "die":
                os._exit(0)
        async def main():
            await asyncpool.Pool(1).map(job, ["a", "fork", "die"], journal=sys.argv[1])
        asyncio.run(main())
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source, path], **pipes) as batch:
        assert (batch.stdout.readline(), batch.wait()) == (b"\n", 0)
        assert await run(paid, ["a", "fork", "die"], Journal(path, name="job")) == [None, None, 1]


def test_a_fork_of_a_resumed_batch_may_use_the_journal_afterwards(path):
    source = """
        import asyncio, os, sys, warnings, asyncpool
        warnings.simplefilter("ignore")
        reader, writer = os.pipe()
        async def job(item):
            if item == "fork" and os.fork() == 0:
                os.read(reader, 1)
                asyncio._set_running_loop(None)
                print(asyncio.run(batch("a", "b")), flush=True)
                os._exit(0)
            return item
        async def batch(*items):
            return await asyncpool.Pool().map(job, items, journal=sys.argv[1])
        asyncio.run(batch("a"))
        asyncio.run(batch("a", "fork"))
        os.write(writer, b"x")
        os.wait()
    """
    assert script(source, path).stdout == "['a', 'b']\n"


def test_a_loop_that_is_closed_in_a_batch_leaves_the_pool_and_the_journal_usable(path):
    source = """
        import asyncio, sys, asyncpool
        pool, loop = asyncpool.Pool(), asyncio.new_event_loop()
        async def job(item):
            loop.is_running() and loop.stop()
            return item
        async def batch(): print(await pool.map(job, "a", journal=sys.argv[1]))
        task = loop.create_task(batch())
        loop.run_forever()
        loop.close()
        asyncio.run(batch())
    """
    assert script(source, path).stdout == "['a']\n"


@pytest.mark.parametrize("place", ["_deliver", "_commit", "_committed", "commit", "_encoded"])
def test_an_exit_in_the_middle_of_a_commit_does_not_hang(path, place):
    source = """
        import sys, asyncpool
        def tear(frame, event, _):
            if event == "call" and frame.f_code.co_name == sys.argv[2]:
                raise SystemExit(7)
        async def job(item):
            sys.setprofile(tear) if item == 9 else None
        async def main():
            async with asyncpool.Pool(4, cleanup=None) as pool:
                await pool.map(job, range(1_000), journal=sys.argv[1])
        asyncpool.run(main())
    """
    assert script(source, path, place, timeout=60).returncode == 7


async def test_the_command_stops_quietly_at_a_closed_pipe(path):
    await run(upper, [f"bad {n:9000}" for n in range(20)], path, return_exceptions=True)
    arguments = [sys.executable, "-m", "asyncpool", "journal", path, "--failed"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def sql(path, statements):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(statements)


@pytest.mark.parametrize(
    "make",
    [
        lambda path: path.write_text("prompt\nwhy?\n"),
        lambda path: sql(path, "CREATE TABLE outcomes (x); PRAGMA user_version = 1"),
        lambda path: sql(path, "PRAGMA journal_mode = WAL; CREATE TABLE users (x)"),
    ],
)
async def test_another_file_is_refused_and_left_as_it_is(path, make):
    make(path)
    before = path.read_bytes()
    with pytest.raises(JournalError, match="is not a journal"):
        await run(paid, "a", path)
    assert command(path).stderr == f"asyncpool: '{path}' is not a journal, and was left as it is\n"
    assert (path.read_bytes(), list(path.parent.iterdir()), calls) == (before, [path], [])


async def test_a_path_that_cannot_be_used_is_named(path):
    os.mkfifo(pipe := path.with_name("pipe"))
    path.mkdir()
    for bad, why in (path / "no" / "such.db", "No such file"), (path, "not a"), (pipe, "not a"):
        with pytest.raises(JournalError, match=f"{bad}.*{why}"):
            await run(paid, "a", bad)
        assert (command(bad).returncode, calls) == (1, [])


async def test_an_empty_file_is_a_new_journal_and_a_damaged_one_raises(path):
    path.touch()
    assert command(path).stdout == "The journal is empty.\n"
    await run(paid, range(2_000), path)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(JournalError, match="malformed"):
        await run(paid, range(2_000), path)
    assert len(calls) == 2_000


async def test_a_newer_format_is_refused(path):
    await run(paid, "a", path)
    sql(path, "PRAGMA user_version = 2")
    before = path.read_bytes()
    with pytest.raises(JournalError, match="has format 2, and this asyncpool knows only up to 1"):
        await run(paid, "ab", path)
    assert "has format 2" in command(path).stderr
    assert (path.read_bytes(), calls) == (before, ["a"])


def test_a_journal_of_format_1_opens_whole(tmp_path):
    shutil.copytree(ROOT / "tests" / "fixtures" / "journal1", tmp_path, dirs_exist_ok=True)
    (failure,) = command(tmp_path / "run.db", "--failed").stdout.splitlines()
    assert failure.endswith('number  "bad"  ValueError: no good')
    assert python("batch.py", cwd=tmp_path).stdout.splitlines() == [
        str([*range(31), ValueError("no good")]),
        "[Answer(text='large a 31', at=datetime.datetime(2030, 7, 1, 12, 0, "
        "tzinfo=zoneinfo.ZoneInfo(key='Europe/Paris')))]",
        "[32]",
    ]


async def test_the_command_lists_each_failure_until_its_item_succeeds(path):
    journal, items = Journal(path, name="shout"), ["a", "bad \x1b[2J\né", "bad"]
    for _ in range(2):
        await run(upper, items, journal, return_exceptions=True)
    assert command(path).stdout == "shout: 1 succeeded, 2 failed\n"
    assert [line.split("  ", 1)[1] for line in command(path, "--failed").stdout.splitlines()] == [
        r'shout  "bad \u001b[2J\né"  ValueError: no bad \x1b[2J\né',
        'shout  "bad"  ValueError: no bad',
    ]
    await run(paid, ["bad"], journal)
    (failure,) = map(json.loads, command(path, "--failed", "--json").stdout.splitlines())
    assert (failure["function"], failure["item"], failure["attempts"]) == ("shout", items[1], 1)
    assert "in upper" in failure["error"]["traceback"]
    totals = {"succeeded": 2, "failed": 1}
    assert counts(path) == totals | {"functions": {"shout": totals}}
