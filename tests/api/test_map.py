"""`map` and `as_completed`."""

import asyncio
import gc
import itertools
import weakref
from contextlib import suppress

import pytest

from asyncpool import JobCancelled, Pool, PoolClosed, Retry, current_job
from tests.helpers import (
    Trace,
    assert_at_rest,
    assert_no_tasks,
    deaf,
    echo,
    forever,
    future,
    logged,
    nap,
    now,
    quiet,
    stuck_in_cleanup,
)


async def wait_then_return(seconds):
    if seconds < 0:
        raise ValueError(await nap(-seconds, seconds))
    return await nap(seconds, seconds)


async def collect(stream, into=None):
    into = [] if into is None else into
    async with stream as results:
        async for result in results:
            into.append(result)
    return into


async def test_input_order_or_finishing_order():
    async with Pool() as pool:
        assert await collect(pool.map(wait_then_return, [3, 1, 2])) == [3, 1, 2]
        assert await collect(pool.map(wait_then_return, [3, 1, 2], ordered=False)) == [1, 2, 3]
        assert await collect(pool.map(echo, [])) == []


async def test_as_completed_gives_failed_jobs_too():
    async with Pool() as pool:
        jobs = await collect(pool.as_completed(wait_then_return, [3, -1, 2]))
        assert [(job.args, job.exception() is None) for job in jobs] == [
            ((-1,), False),
            ((2,), True),
            ((3,), True),
        ]


@pytest.mark.parametrize(("buffer", "ahead"), [(None, 6), (1, 1), (4, 4)])
@pytest.mark.parametrize("method", ["map", "as_completed"])
async def test_an_endless_input_is_read_only_a_buffer_ahead(method, buffer, ahead):
    source = itertools.count()
    async with Pool(3) as pool:
        async with getattr(pool, method)(echo, source, buffer=buffer) as results:
            for _ in range(10):
                await anext(results)
            await asyncio.sleep(5)
        assert next(source) == 10 + ahead


async def test_a_ready_result_arrives_while_the_source_is_idle():
    async def source():
        yield 1
        await forever()

    async with Pool() as pool, pool.map(wait_then_return, source()) as results:
        assert (await anext(results), now()) == (1, 1)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(results), 1)
    assert_no_tasks()


@pytest.mark.parametrize("overflow", ["reject", "drop_lowest"])
async def test_map_waits_for_room_whatever_overflow_says(overflow):
    async with Pool(1, 1, overflow=overflow) as pool:
        assert await collect(pool.map(wait_then_return, [1] * 9, buffer=9)) == [1] * 9


async def test_a_failure_is_raised_in_its_turn_and_cancels_the_rest():
    got = []
    async with Pool() as pool:
        with pytest.raises(ValueError):
            await collect(pool.map(wait_then_return, [2, -1, 50]), got)
        assert (got, now(), pool.stats().cancelled) == ([2], 2, 1)


async def test_reading_on_after_a_failure_raises_again():
    async with Pool() as pool, pool.map(wait_then_return, [-1, 5]) as results:
        with pytest.raises(ValueError):
            await anext(results)
        with pytest.raises(JobCancelled):
            await anext(results)


async def test_leaving_early_cancels_and_waits():
    cleaned = []

    async def job(item):
        try:
            return await nap(item)
        finally:
            cleaned.append(await nap(1, item))

    async with Pool(3, 1) as pool:
        async with pool.map(job, [0, *[100] * 9]) as results:
            await anext(results)
        assert cleaned[:3] == [0, 100, 100]
        assert_at_rest(pool)


async def test_a_failing_source_raises_after_the_earlier_results():
    def source():
        yield from (1, 2)
        raise OSError

    got = []
    async with Pool() as pool:
        with pytest.raises(OSError):
            await collect(pool.map(wait_then_return, source()), got)
    assert got == [1, 2]


async def test_a_source_failure_that_is_never_reached_is_logged(caplog):
    async with Pool() as pool, pool.map(nap, (1 / n for n in (1, 0))) as results:
        await anext(results)
    assert logged(caplog, "input failed")[0].exc_info[0] is ZeroDivisionError


@pytest.mark.parametrize("stop", [StopAsyncIteration, asyncio.CancelledError])
@pytest.mark.parametrize("where", ["job", "option"])
async def test_nothing_passes_for_the_end_of_the_results(stop, where):
    def raising(_):
        raise stop

    async with Pool() as pool:
        stream = pool.map(raising, [1]) if where == "job" else pool.map(echo, [1], key=raising)
        with pytest.raises((RuntimeError, JobCancelled)):
            await collect(stream)


async def test_closing_the_pool_makes_map_raise():
    pool = Pool(1)
    reader = asyncio.create_task(collect(pool.map(wait_then_return, [1] * 9)))
    await asyncio.sleep(1.5)
    await pool.close()
    with pytest.raises(PoolClosed):
        await reader


async def test_a_source_that_swallows_cancellation_is_still_stopped():
    class Stubborn:
        def __aiter__(self):
            return self

        async def __anext__(self):
            try:
                await asyncio.sleep(1)
            except asyncio.CancelledError:
                pass

    async with Pool() as pool, pool.map(echo, Stubborn()) as results:
        await anext(results)
    assert pool.stats().submitted == 1


@pytest.mark.parametrize("ordered", [True, False])
async def test_options_as_functions_of_the_item(ordered):
    trace = Trace()
    async with Pool(1) as pool:
        options = {"priority": abs, "unique": abs, "buffer": 9, "ordered": ordered}
        results = await collect(pool.map(trace, [1, 3, -3, 2], **options))
    assert trace.order == [3, 2, 1]
    assert results == ([1, 3, 3, 2] if ordered else [3, 3, 2, 1])


async def test_misuse_is_named():
    async with Pool() as pool:
        stream = pool.map(echo, [1])
        with pytest.raises(RuntimeError, match="async with"):
            await anext(stream)
        await collect(stream)
        with pytest.raises(RuntimeError, match="async with"):
            await anext(stream)
        with pytest.raises(RuntimeError, match="entered already"):
            await collect(stream)


async def test_awaited_it_is_a_list():
    async with Pool(2) as pool:
        assert await pool.map(wait_then_return, [3, 1, 2]) == [3, 1, 2]
        jobs = await pool.as_completed(wait_then_return, [2, 1], name=lambda n: f"item {n}")
        assert [job.name for job in jobs] == ["item 1", "item 2"]


@pytest.mark.parametrize("method", ["map", "as_completed"])
async def test_a_stream_that_is_not_read_says_so(method):
    async with Pool() as pool:
        with pytest.raises(RuntimeError, match="for_each"):
            async with getattr(pool, method)(forever, [1]):
                await quiet()
        assert_at_rest(pool)
        with pytest.raises(KeyError):
            async with getattr(pool, method)(nap, [1]):
                raise KeyError
        with pytest.warns(RuntimeWarning, match=f"{method}.*never awaited"):
            getattr(pool, method)(nap, [1])


@pytest.mark.parametrize("kind", ["sync", "async"])
@pytest.mark.parametrize("leaving", ["break", "at once", "job fails", "option fails", "cancelled"])
async def test_a_generator_is_closed_when_the_block_is_left(kind, leaving):
    closed = []

    def rows():
        try:
            yield from itertools.repeat(-1 if leaving == "job fails" else 1)
        finally:
            closed.append(True)

    async def async_rows():
        try:
            for row in rows():
                yield row
        finally:
            await nap(1)
            closed.append("slowly")

    source = rows() if kind == "sync" else async_rows()
    next(source) if kind == "sync" else await anext(source)
    key = (lambda _: 1 / 0) if leaving == "option fails" else None
    async with Pool(2) as pool:
        with suppress(ValueError, ZeroDivisionError, TimeoutError):
            async with asyncio.timeout(9), pool.map(wait_then_return, source, key=key) as results:
                if leaving == "at once":
                    raise ValueError
                async for _ in results:
                    if leaving == "break":
                        break
        assert (True if kind == "sync" else "slowly") in closed


@pytest.mark.parametrize(("is_deaf", "ends_at"), [(False, 11), (True, 12)])
async def test_a_source_that_will_not_end_is_given_up(is_deaf, ends_at, caplog):
    async def source():
        yield 1
        await (deaf(release) if is_deaf else stuck_in_cleanup())

    release = future()
    async with Pool() as pool, pool.map(nap, source()) as results:
        await anext(results)
    assert (now(), len(logged(caplog, "input is stuck"))) == (ends_at, 1)
    assert_no_tasks()
    release.set_result(None)
    await quiet()


async def time_of(stream):
    began = now()
    await stream
    return now() - began


async def test_slow_items_idle_no_worker():
    async with Pool(10) as pool:
        items = [100 if n % 200 == 0 else 1 for n in range(1000)]
        assert await time_of(pool.map(nap, items)) < 1.2 * 200


@pytest.mark.parametrize("ordered", [True, False])
async def test_runs_of_one_key_idle_no_worker(ordered):
    async with Pool(20, key_limit=2) as pool:
        hosts = sorted([*range(10)] * 100)
        assert await time_of(pool.map(lambda _: nap(), hosts, key=int, ordered=ordered)) == 50


async def test_jobs_that_back_off_idle_no_worker():
    async def fails_once(item):
        await nap()
        if current_job().attempts == 1:
            raise OSError

    async with Pool(2, retry=Retry(backoff=100, jitter=False)) as pool:
        assert await time_of(pool.map(fails_once, range(40))) == 121


@pytest.mark.parametrize(
    ("queue_size", "buffer", "most"), [(50, None, 56), (None, None, 1006), (50, 9, 9)]
)
async def test_reading_ahead_for_idle_workers_is_bounded(queue_size, buffer, most):
    source = itertools.count()
    async with Pool(3, queue_size) as pool:
        async with pool.map(lambda n: nap(0 if n else 9), source, buffer=buffer) as results:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(results), 5)
    assert next(source) == most


@pytest.mark.parametrize(
    ("budget", "is_spent_at"), [(0, 10), (2, 30), (0.05, 100), (0.1, None), (None, None)]
)
async def test_for_each_stops_past_its_budget(budget, is_spent_at, caplog):
    items = [-1 if n % 10 == 9 else 1 for n in range(200)]
    async with Pool(1) as pool:
        if is_spent_at is None:
            failed = await pool.for_each(wait_then_return, items, max_failures=budget)
            assert [job.exception().args for job in failed] == [(-1,)] * 20
        else:
            with pytest.raises(ExceptionGroup) as caught:
                await pool.for_each(wait_then_return, items, max_failures=budget)
            assert (now(), len(caught.value.exceptions)) == (is_spent_at, is_spent_at // 10)
    assert not logged(caplog)


async def test_the_failures_that_for_each_returns_are_logged_if_they_are_ignored(caplog):
    async with Pool() as pool:
        await pool.for_each(wait_then_return, [-1] * 9, max_failures=0.05)
    assert len(logged(caplog)) == 9


@pytest.mark.parametrize("overflow", ["wait", "reject", "drop_lowest"])
async def test_reading_ahead_leaves_room_for_other_submitters(overflow):
    async with Pool(10, 100, key_limit=2, overflow=overflow) as pool:
        mapping = asyncio.ensure_future(pool.map(nap, [1] * 300, key="one"))
        await asyncio.sleep(0.5)
        others = [pool.submit_nowait(echo, delay=1) for _ in range(10)]
        assert len(await mapping) + len(await asyncio.gather(*others)) == 310


async def test_the_input_is_freed_when_the_block_is_left():
    class Row:
        pass

    async def break_out(rows):
        async with pool.map(echo, rows) as results:
            await anext(results)

    rows = [Row() for _ in range(999)]
    last = weakref.ref(rows[-1])
    gc.disable()
    try:
        async with Pool(2) as pool:
            await break_out(rows)
            del rows
            await quiet()
            assert last() is None
    finally:
        gc.enable()


async def test_a_cancelled_for_each_logs_the_failures_that_it_had(caplog):
    async with Pool(1) as pool:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(5):
                await pool.for_each(wait_then_return, [-1, 9], max_failures=None)
    assert len(logged(caplog, "nobody read it")) == 1


@pytest.mark.parametrize("is_sync_too", [False, True])
async def test_any_input_that_async_for_takes_is_read_that_way(is_sync_too):
    class Cursor:
        rows = iter([1, 2])

        async def __anext__(self):
            for row in self.rows:
                return row
            raise StopAsyncIteration

    class Both(Cursor):
        def __iter__(self):
            return self

        def __next__(self):
            raise AssertionError("this would block the loop")

    class Query:
        def __aiter__(self):
            return Both() if is_sync_too else Cursor()

    async with Pool() as pool:
        assert await pool.map(echo, Query()) == [1, 2]


async def odd_fails(item):
    if item % 2:
        raise ValueError(item)
    return item


async def test_return_exceptions_gives_errors_in_place(caplog):
    async def job(item):
        if item == 2:
            current_job().cancel()
            await forever()
        return await odd_fails(item)

    async with Pool(2) as pool:
        results = await pool.map(job, range(5), return_exceptions=True)
    assert list(map(type, results)) == [int, ValueError, JobCancelled, ValueError, int]
    assert not logged(caplog)


async def test_an_error_that_a_stream_raises_names_its_item():
    async with Pool() as pool:
        for batch, item in [
            (lambda: pool.map(odd_fails, [0, 1]), "1"),
            (lambda: pool.for_each(odd_fails, [0, 3]), "3"),
            (lambda: pool.first(odd_fails, [5]), "5"),
            (lambda: pool.map(echo, ["a", "\x1b"], priority={"a": 1}.__getitem__), r"'\x1b'"),
        ]:
            with pytest.raises((ValueError, KeyError, ExceptionGroup)) as caught:
                await batch()
            (error,) = getattr(caught.value, "exceptions", [caught.value])
            assert error.__notes__ == [f"for the item {item}"]
        with pytest.raises(TypeError) as caught:
            await pool.map(odd_fails, [["x" * 10_000] * 10_000])
        assert len(caught.value.__notes__[0]) < 1_000
