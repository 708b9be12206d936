"""What a batch runs, stores and reuses. A thread makes the commits, so time is real."""

import asyncio
import math
import re
import sqlite3
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import reduce
from zoneinfo import ZoneInfo

import pydantic
import pytest

from asyncpool import (
    JobState,
    Journal,
    Pool,
    Rate,
    Retry,
    Snooze,
    coalesce,
    in_process,
    in_thread,
)
from tests.helpers import assert_at_rest, assert_no_tasks, logged, script, steps
from tests.journal.jobs import calls, paid, run, upper

pytestmark = pytest.mark.real_time


async def test_only_failed_and_interrupted_items_run_again(path, caplog):
    items = ["a", "bad", "b", "hang"]
    async with Pool() as pool, pool.as_completed(upper, items, journal=path) as jobs:
        assert sorted([str((await anext(jobs)).exception()) for _ in range(3)])[2] == "no bad"
    assert not logged(caplog)
    calls.clear()
    async with Pool(timeout=0.01) as pool:
        results = await pool.map(upper, items, journal=str(path), return_exceptions=True)
    assert (results[::2], calls) == (["A", "B"], ["bad", "hang"])
    assert [record.levelname for record in logged(caplog, "reused results=2 ")] == ["WARNING"]
    assert list(path.parent.iterdir()) == [path]
    assert_at_rest(pool)
    assert_no_tasks()


async def test_the_input_may_be_reordered_edited_and_extended(path):
    assert await run(paid, "aabc", path) == [1, 2, 3, 4]
    assert await run(paid, "xcaaa", path) == [5, 4, 1, 2, 6]
    assert await run(paid, "aaabcx", Journal(path)) == [1, 2, 6, 3, 4, 5]


async def test_repeats_are_counted_however_far_apart(path):
    items = [*range(2_500), 0, 0, 2_499]
    assert await run(paid, items, path) == list(range(1, 2_504))
    assert await run(paid, [0, 0, 0, 2_499, 2_499], path) == [1, 2_501, 2_502, 2_500, 2_503]


async def test_an_item_is_known_as_it_was_before_its_job_changed_it(path):
    async def take(row):
        calls.append(row)
        return row.pop("n")

    for _ in range(2):
        assert await run(take, [{"n": 1}, {"n": 2}], path) == [1, 2]
    assert len(calls) == 2


async def test_a_reused_result_takes_no_worker_rate_or_cost(path):
    await run(paid, range(300), path)
    done = []
    async with Pool(1, rate=Rate(1, per=3_600, weighted=True), on_done=done.append) as pool:
        pool.pause()
        jobs = await pool.as_completed(paid, range(300), journal=path, cost=lambda n: n + 1)
        assert await pool.for_each(paid, range(300), journal=path) == []
    assert [(job.args, job.result()) for job in jobs] == [((n,), n + 1) for n in range(300)]
    assert {(job.state, job.attempts, job.started_at) for job in jobs} == {
        (JobState.SUCCEEDED, 0, None)
    }
    assert (pool.stats().submitted, done, len(calls)) == (0, [], 300)


async def test_a_long_rerun_lets_the_loop_go_on(path):
    async def items():
        for item in range(3_000):
            read.append(item)
            yield item

    read = []
    await run(paid, range(3_000), path)
    rerun = asyncio.create_task(run(paid, items(), path, buffer=3_000))
    while not read:
        await steps(1)
    assert len(read) < 3_000
    assert await rerun == list(range(1, 3_001))


async def test_what_ends_in_a_grace_is_stored(path):
    async def slow(item):
        calls.append(item)
        await finish.wait()
        return item

    async def batch():
        async with Pool(3, grace=60) as pool:
            await pool.map(slow, range(9), journal=journal)

    finish, journal = asyncio.Event(), Journal(path, name="slow")
    task = asyncio.create_task(batch())
    while len(calls) < 3:
        await steps(1)
    task.cancel()
    await steps(10)
    finish.set()
    await asyncio.wait([task])
    assert (task.cancelled(), calls) == (True, [0, 1, 2])
    assert await run(slow, range(9), journal) == calls == list(range(9))


@pytest.mark.parametrize("delay", range(6))
async def test_no_cancellation_loses_a_result_that_was_returned(path, delay):
    task = asyncio.create_task(run(paid, range(50), path))
    while not calls:
        await steps(1)
    await steps(delay)
    while not task.done():
        task.cancel()
        await steps(1)
    await run(paid, range(50), path)
    assert Counter(calls) == Counter(range(50))


@pytest.mark.parametrize("end", ["break", "raise", "failure", "unfit result"])
async def test_running_jobs_get_the_grace_however_the_batch_ends(path, end):
    async def job(item):
        calls.append(item)
        if item:
            await finish.wait()
            return item
        asyncio.get_running_loop().call_later(0.05, finish.set)
        return 1 / 0 if end == "failure" else (0,) if end == "unfit result" else 0

    finish, journal = asyncio.Event(), Journal(path, name="job")
    async with Pool(3, grace=60) as pool:
        with suppress(ZeroDivisionError, KeyError, TypeError):
            async with pool.map(job, range(3), journal=journal) as results:
                await anext(results)
                if end == "raise":
                    raise KeyError
    assert (await run(job, [1, 2], journal), calls) == ([1, 2], [0, 1, 2])


async def test_what_a_job_returns_after_catching_its_cancellation_is_not_stored(path):
    async def fallback(item):
        with suppress(asyncio.CancelledError):
            calls.append(item)
            await asyncio.sleep(60 if len(calls) == 1 else 0)
            return "answer"

    assert await run(fallback, "a", path, timeout=0.01) == [None]
    assert await run(fallback, "a", path) == ["answer"]


async def test_a_slow_commit_is_no_timeout_and_no_stuck_job(path, caplog):
    async def job(item):
        other.execute("BEGIN IMMEDIATE")
        return item

    await run(paid, "", path)
    with closing(sqlite3.connect(path)) as other:
        async with Pool(timeout=0.05, cleanup=0) as pool:
            batch = asyncio.ensure_future(pool.map(job, "a", journal=Journal(path, name="job")))
            while "storing its result" not in pool.dump():
                await asyncio.sleep(0.001)
            await asyncio.sleep(0.1)
            other.rollback()
            assert (await batch, logged(caplog)) == (["a"], [])


async def test_batches_that_race_for_an_item_give_the_result_that_was_stored(path):
    async def job(item):
        await both.wait()
        return await paid(item)

    both, journal = asyncio.Barrier(2), Journal(path, name="job")
    first, second = await asyncio.gather(run(job, "a", journal), run(job, "a", journal))
    assert (first, second, len(calls)) == (await run(job, "a", journal), first, 2)


@pytest.mark.parametrize("case", ["other function", "unfit result", "left early"])
async def test_a_batch_harms_no_job_that_it_shares(path, case):
    async def theirs(item):
        await finish.wait()
        return (item,)

    finish, journal = asyncio.Event(), Journal(path, name="ours")
    async with Pool() as pool:
        job = await pool.submit(theirs, "a", unique="a")
        fn = paid if case == "other function" else theirs
        with suppress(TypeError, RuntimeError):
            async with pool.map(fn, "a", journal=journal, unique=str) as results:
                await steps(10)
                if case != "left early":
                    finish.set()
                    await anext(results)
        finish.set()
        assert await job == ("a",)
    assert await run(paid, "a", journal) == [1]


@pytest.mark.parametrize("error", [None, KeyError])
async def test_a_journals_error_that_comes_after_the_last_read_is_not_lost(path, caplog, error):
    async def job(item):
        await (finish.wait() if item else steps(1))
        return (item,) if item else None

    finish = asyncio.Event()
    with pytest.raises(error or TypeError):
        async with Pool(grace=60) as pool:
            async with pool.map(job, [0, 1], journal=Journal(path, name="job")) as results:
                await anext(results)
                finish.set()
                if error:
                    raise error
    assert len(logged(caplog, "could not store")) == bool(error)


async def test_retries_and_snoozes_store_the_last_attempt(path):
    async def flaky(item):
        calls.append(item)
        if len(calls) < 3:
            raise OSError if len(calls) == 1 else Snooze(0)
        return len(calls)

    for _ in range(2):
        assert await run(flaky, [0], path, retry=Retry(2, backoff=0)) == [3]


async def test_items_that_share_a_job_each_keep_its_result(path):
    assert await run(paid, "aAb", path, unique=str.lower) == [1, 1, 2]
    assert await run(paid, "bAa", path) == [2, 1, 1]


async def test_stages_and_nested_batches_share_a_file(path):
    async def outer(word):
        return "".join(await pool.map(upper, word, journal=path))

    for _ in range(2):
        async with Pool(2) as pool:
            async with pool.map(outer, ["ab", "cd"], journal=Journal(path, name="outer")) as words:
                assert await pool.map(upper, words, journal=path) == ["AB", "CD"]
    assert sorted(calls) == ["AB", "CD", "a", "b", "c", "d"]


def pair(item: int) -> tuple[int, Decimal]:
    calls.append(item)
    return item, Decimal("1.10")


async def pairs(items: list[int]) -> list[tuple[int, Decimal] | Exception]:
    return list(map(pair, items))


async def one_pair(item: int) -> tuple[int, Decimal]:
    return pair(item)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda pool: in_thread(pair),
        lambda pool: pool.limit(one_pair),
        lambda pool: coalesce(size=2)(pairs),
    ],
)
async def test_our_wrappers_need_no_name_and_keep_the_hint(path, wrap):
    for _ in range(2):
        async with Pool() as pool:
            results = await pool.map(wrap(pool), range(3), journal=path)
        assert results == [(n, Decimal("1.10")) for n in range(3)]
    assert sorted(calls) == [0, 1, 2]


async def test_jobs_in_other_processes_are_stored(path):
    for submitted in 2, 0:
        async with Pool() as pool:
            assert await pool.map(in_process(math.sqrt), [4, 9], journal=path) == [2, 3]
        assert pool.stats().submitted == submitted


class Message(pydantic.BaseModel):
    text: str
    score: float


@dataclass
class Answer:
    message: Message
    at: datetime
    raw: bytes


ANSWER = Answer(
    Message(text="é\0", score=math.inf),
    datetime(2030, 7, 1, tzinfo=ZoneInfo("Europe/Paris")),
    b"\xff",
)


async def test_both_runs_give_a_hinted_result_whole(path):
    async def answer(item) -> Answer:
        calls.append(item)
        return ANSWER

    for _ in range(2):
        (result,) = await run(answer, [0], path)
        assert (result, result.at.tzinfo.key, calls) == (ANSWER, "Europe/Paris", [0])
        assert result is not ANSWER


async def test_text_that_is_not_valid_unicode_is_stored_too(path):
    for _ in range(2):
        assert await run(upper, ["cut \ud83d"], path) == ["CUT \ud83d"]
    assert len(calls) == 1


@pytest.mark.parametrize("method", ["map", "as_completed", "for_each"])
@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ((1, "a"), "`-> tuple[int, str]`"),
        ({1: {2.5}}, "`-> dict[int, set[float]]`"),
        ([ANSWER, None], "`-> list[Answer | None]`"),
        (reduce(lambda inner, _: (inner,), range(150), 1), "`-> tuple[tuple["),
        (object(), "Return plain data, or None"),
    ],
)
async def test_a_result_that_would_change_stops_the_batch(path, method, value, complaint):
    async def give(item):
        calls.append(item)
        return value

    options = {"map": {"return_exceptions": True}, "for_each": {"max_failures": None}}
    options = {"journal": Journal(path, name="give"), **options.get(method, {})}
    async with Pool(2, retry=Retry()) as pool:
        with pytest.raises(TypeError, match=re.escape(complaint)) as caught:
            await getattr(pool, method)(give, range(100), **options)
    assert (calls, caught.value.__notes__) == ([0, 1], ["for the item 0"])
    assert_at_rest(pool)


async def test_hints_that_cannot_work_are_named(path):
    async def connect(item) -> asyncio.Lock:
        calls.append(item)

    async def lie(item) -> int:
        return "text"

    with pytest.raises(TypeError, match="JSON cannot hold Lock"):
        await run(connect, [1], path)
    assert not (calls or path.exists())
    with pytest.raises(TypeError, match=r"does not fit its hint.*allow for this `str`"):
        await run(lie, [1], path)
    await run(upper, "a", Journal(path, name="same"))
    with pytest.raises(TypeError, match=r"a stored result of lie\(\) does not fit its hint"):
        await run(lie, "a", Journal(path, name="same"))


async def test_a_result_is_stored_before_anyone_sees_it(path):
    def on_done(job):
        copy.mkdir()
        for suffix in "", "-wal":  # what a kill would leave
            (copy / f"run.db{suffix}").write_bytes(path.with_name(f"run.db{suffix}").read_bytes())

    copy = path.with_name("copy")
    async with Pool(on_done=on_done) as pool:
        await pool.map(paid, "a", journal=path)
    assert await run(paid, "a", copy / "run.db") == [1]


async def test_a_failing_input_keeps_what_came_before(path):
    def items():
        yield "a"
        raise OSError

    with suppress(OSError):
        await run(paid, items(), path)
    assert await run(paid, "ab", path) == [1, 2]


async def test_progress_counts_reused_results_but_not_in_its_pace(path, capsys):
    await run(paid, range(5), path)
    await run(paid, iter(range(5)), path, progress=True, total=7)
    assert capsys.readouterr().err.startswith("paid: 5/7 done (5 reused), 0 failed, 0.0/s")


@pytest.mark.one_real_loop
async def test_default_logging_shows_the_reuse_and_a_missing_extra_is_named(path):
    source = """
        import asyncio, sys, asyncpool
        sys.modules.update(dict.fromkeys(sys.argv[2:]))
        async def job(item): return item
        async def main(): await asyncpool.Pool().map(job, "ab", journal=sys.argv[1])
        asyncio.run(main())
    """
    assert "journal= needs the 'durable' extra" in script(source, path, "msgspec").stderr
    assert script(source, path).stderr == ""
    assert script(source, path).stderr.startswith("results were reused results=2 ")


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda path: True, "a path or a Journal, not bool"),
        (lambda path: ":memory:", "needs the path of a file"),
        (lambda path: Journal(path, id="url"), "id must be a function"),
        (lambda path: Journal(path, id=paid), "id"),
        (lambda path: Journal(path, name=""), "a line of text"),
    ],
)
async def test_bad_settings_are_refused(path, make, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        await run(paid, "a", make(path))
    assert not calls
