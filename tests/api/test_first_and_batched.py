import asyncio
import itertools
from contextlib import suppress

import pytest

from asyncpool import Pool, Retry, batched
from tests.helpers import assert_at_rest, assert_no_tasks, boom, echo, logged, nap, now, quiet


class Mirrors:
    """An item is how long it takes, and is negative if it then fails."""

    def __init__(self):
        self.started = []

    async def __call__(self, seconds):
        self.started.append(round(now(), 3))
        await asyncio.sleep(abs(seconds))
        if seconds < 0:
            raise OSError(seconds)
        return seconds


@pytest.mark.parametrize(
    ("items", "stagger", "winner", "started", "ends"),
    [
        ([5, -1, 2], None, 2, [0, 0, 0], 2),
        ([5, -1, 2], 0, 2, [0, 0, 0], 2),
        ([0.5, 1, 1], 1, 0.5, [0], 0.5),
        ([9, 9, 0.5, 9], 1, 0.5, [0, 1, 2], 2.5),
        ([-0.25, 9, -0.5, 0.1], 1, 0.1, [0, 0.25, 1.25, 1.75], 1.85),
        ([-2, -1, 9, 0.5], 1, 0.5, [0, 1, 2, 2], 2.5),
    ],
)
async def test_the_first_success_wins(items, stagger, winner, started, ends, caplog):
    mirrors = Mirrors()
    async with Pool() as pool:
        assert await pool.first(mirrors, items, stagger=stagger) == winner
        assert (mirrors.started[: len(started)], now()) == (started, pytest.approx(ends))
        assert_at_rest(pool)
    assert not logged(caplog)
    assert_no_tasks()


async def test_no_loser_is_logged_however_it_ends(caplog):
    async def attempt(how):
        if how == "in clean-up":
            try:
                await nap(9)
            finally:
                raise OSError
        return await (nap(1, how) if how == "wins" else boom(after=1 if how == "ties" else 0))

    async with Pool() as pool:
        items = ["in clean-up", "wins", "ties", "backs off"]
        assert await pool.first(attempt, items, retry=Retry(backoff=60)) == "wins"
    assert not logged(caplog)


async def test_if_all_fail_it_raises_them_all_without_waiting_out_the_stagger():
    async with Pool() as pool:
        with pytest.raises(ExceptionGroup, match="all 2 jobs failed") as caught:
            await pool.first(Mirrors(), [-1, -2], stagger=60)
    assert ([e.args[0] for e in caught.value.exceptions], now()) == ([-1, -2], pytest.approx(3))


@pytest.mark.parametrize("stagger", [None, 1])
async def test_it_takes_an_endless_input_inside_a_job_and_closes_it(stagger):
    async def items():
        try:
            for number in itertools.count():
                yield 0.5 if number == 30 else -0.5
        finally:
            closed.append(True)

    closed = []
    async with Pool(1, 1) as pool:
        assert await pool.run(lambda: pool.first(Mirrors(), items(), stagger=stagger)) == 0.5
        assert closed == [True]
    assert_at_rest(pool)


async def test_cancelling_it_cancels_the_jobs_and_logs_the_failures_so_far(caplog):
    async with Pool() as pool:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pool.first(Mirrors(), [-1, 9, 9], stagger=5), 2)
        assert_at_rest(pool)
    assert [record.exc_info[0] for record in logged(caplog)] == [OSError]


async def test_misuse_of_first_is_named():
    async with Pool() as pool:
        with pytest.raises(ValueError, match="at least one item"):
            await pool.first(echo, [], stagger=1)
        with pytest.raises(ValueError, match="stagger must be 0 or more"):
            await pool.first(echo, [1], stagger=-1)
        with pytest.raises(TypeError, match="must be iterable"):
            await pool.first(echo, 1)


async def arriving(*gaps, error=None):
    for number, gap in enumerate(gaps):
        await asyncio.sleep(gap)
        yield number
    if error is not None:
        raise error


@pytest.mark.parametrize(
    ("gaps", "timeout", "expected"),
    [
        ([], 1, []),
        ([0] * 7, None, [(0, [0, 1, 2]), (0, [3, 4, 5]), (0, [6])]),
        ([5, 5, 5, 5], None, [(15, [0, 1, 2]), (20, [3])]),
        ([5, 0.5, 5, 0, 0, 9], 1, [(6, [0, 1]), (10.5, [2, 3, 4]), (19.5, [5])]),
    ],
)
async def test_batches_are_cut_by_size_or_by_time(gaps, timeout, expected):
    batches = batched(arriving(*gaps), 3, timeout=timeout)
    assert [(round(now(), 3), batch) async for batch in batches] == expected
    assert_no_tasks()


async def test_a_slow_consumer_holds_the_input_back_and_closing_closes_it():
    numbers = (n for n in itertools.count())
    batches = batched(numbers, 3, timeout=1)
    assert await anext(batches) == [0, 1, 2]
    await asyncio.sleep(9)
    assert (next(numbers), await anext(batches)) == (3, [4, 5, 6])
    await batches.aclose()
    assert list(numbers) == []
    assert_no_tasks()


async def test_an_item_that_comes_while_the_consumer_is_busy_is_kept():
    seen = []
    async for batch in batched(arriving(0, 2, 0, 0, 0), 3, timeout=1):
        seen.append(batch)
        await asyncio.sleep(5)
    assert [number for batch in seen for number in batch] == [0, 1, 2, 3, 4]
    assert seen[0] == [0]


async def test_closing_ends_an_input_that_swallows_its_cancellation():
    async def stubborn():
        while True:
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(5)
            yield

    batches = batched(stubborn(), 3, timeout=1)
    assert await anext(batches) == [None]
    await batches.aclose()
    assert_no_tasks()


async def test_the_items_before_an_error_come_first():
    batches = batched(arriving(0, 0, error=KeyError()), 3)
    assert await anext(batches) == [0, 1]
    with pytest.raises(KeyError):
        await anext(batches)


async def test_an_error_that_is_never_reached_is_logged(caplog):
    batches = batched(arriving(0, error=KeyError()), 3)
    await anext(batches)
    await batches.aclose()
    assert [record.exc_info[0] for record in logged(caplog)] == [KeyError]


async def test_it_joins_two_stages_and_a_break_leaves_nothing(caplog):
    async with Pool(4) as pool:
        async with pool.map(echo, range(10)) as numbers:
            assert await pool.map(echo, batched(numbers, 4)) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
        async with pool.map(nap, itertools.count()) as naps:
            async for _ in batched(naps, 100, timeout=2.5):
                break
    await quiet()
    assert_no_tasks()
    assert not logged(caplog)


@pytest.mark.parametrize("how", ["closed", "cancelled"])
async def test_items_that_were_read_and_never_given_are_logged(how, caplog):
    batches = batched(arriving(0, 2, 0, 50), 3, timeout=1)
    assert await anext(batches) == [0]
    if how == "closed":
        await asyncio.sleep(5)
        await batches.aclose()
    else:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(batches), 1.5)
    (record,) = logged(caplog)
    assert record.getMessage().endswith("items=1" if how == "closed" else "items=2")


def test_misuse_of_batched_is_named():
    with pytest.raises(ValueError, match="size must be at least 1"):
        batched([], 0)
    with pytest.raises(ValueError, match="timeout must be greater than 0"):
        batched([], 1, timeout=0)
    with pytest.raises(TypeError, match="must be iterable"):
        batched(1, 1)
