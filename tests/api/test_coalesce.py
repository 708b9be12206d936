import asyncio
import gc
import traceback
import weakref
from contextvars import ContextVar

import pytest

from asyncpool import Breaker, JobCancelled, Pool, Retry, coalesce, current_job
from tests import loops
from tests.helpers import (
    CountingCalls,
    assert_at_rest,
    assert_no_tasks,
    forever,
    logged,
    nap,
    now,
    quiet,
)


class Doubler:
    def __init__(self):
        self.batches = []

    async def __call__(self, items):
        self.batches.append((round(now(), 4), list(items)))
        await asyncio.sleep(1)
        return [KeyError(item) if item < 0 else 2 * item for item in items]


async def test_a_batch_goes_when_it_is_full_or_its_first_item_has_waited():
    double = coalesce(size=3, wait=2)(doubler := Doubler())

    async def late():
        return await double(await nap(1.5, 9))

    assert await asyncio.gather(*map(double, range(4)), late()) == [0, 2, 4, 6, 18]
    assert doubler.batches == [(0, [0, 1, 2]), (2, [3, 9])]
    await quiet()
    assert_no_tasks()


async def test_with_no_wait_it_gathers_the_calls_of_one_step():
    double = coalesce(wait=0)(doubler := Doubler())
    await asyncio.gather(double(1), double(1))
    assert doubler.batches == [(0, [1, 1])]


async def test_an_exception_in_the_list_goes_to_its_own_caller():
    double = coalesce()(Doubler())
    first, second = await asyncio.gather(double(-1), double(1), return_exceptions=True)
    assert (repr(first), second) == ("KeyError(-1)", 2)


@pytest.mark.parametrize(
    ("outcome", "kind", "words"),
    [
        (OSError("down"), OSError, "down"),
        (asyncio.CancelledError(), JobCancelled, "was cancelled"),
        ([asyncio.CancelledError()] * 50, JobCancelled, "was cancelled"),
        ([StopIteration()] * 50, RuntimeError, "StopIteration"),
        ([1], ValueError, "1 results for 50 items"),
        (None, TypeError, "returned NoneType"),
        (dict.fromkeys(range(50)), TypeError, "returned dict"),
    ],
)
async def test_every_caller_hears_of_a_batch_that_fails(outcome, kind, words):
    @coalesce()
    async def call(items):
        items.clear()
        if isinstance(outcome, BaseException):
            raise outcome.with_traceback(None)
        return outcome

    errors = await asyncio.gather(*map(call, range(50)), return_exceptions=True)
    assert all(type(error) is kind and words in str(error) for error in errors)
    assert len(traceback.extract_tb(errors[-1].__traceback__)) < 6


async def test_a_cancelled_caller_leaves_the_others_alone(caplog):
    double = coalesce(wait=1)(doubler := Doubler())
    early, late, staying = [asyncio.create_task(double(item)) for item in (1, -2, 3)]
    await nap(0.5)
    early.cancel()
    await nap(1)
    late.cancel()
    assert (await staying, doubler.batches) == (6, [(1, [-2, 3])])
    assert [repr(record.exc_info[1]) for record in logged(caplog)] == ["KeyError(-2)"]


@pytest.mark.parametrize("after", [0.5, 1.5])
async def test_the_last_caller_to_leave_cancels_the_batch(after):
    @coalesce(wait=1)
    async def call(items):
        await forever()

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(asyncio.gather(call(1), call(2)), after)
    await nap(5)
    assert_no_tasks()


async def test_a_batch_sees_no_callers_context():
    user = ContextVar("user", default=None)

    @coalesce(size=1)
    async def look(items):
        return [(user.get(), current_job())]

    user.set("first")
    assert await look(1) == await Pool().run(look, 1) == (None, None)


async def test_a_method_gathers_for_each_instance_and_keeps_none():
    class Model:
        __hash__ = None

        def __eq__(self, other):
            return True

        @coalesce()
        async def embed(self, texts, suffix="!"):
            return [(id(self), len(texts), suffix)] * len(texts)

    a, b = Model(), Model()
    results = await asyncio.gather(a.embed(1), b.embed(2), a.embed(3))
    assert results == [(id(a), 2, "!"), (id(b), 1, "!"), (id(a), 2, "!")]
    a = weakref.ref(a)
    await quiet()
    gc.collect(1)
    assert a() is None


@pytest.mark.parametrize("overflow", ["wait", "reject"])
async def test_callers_that_fill_a_closing_pool_do_not_starve_their_batch(overflow):
    async with Pool(workers=4, queue_size=8, overflow=overflow) as pool:
        double = coalesce(size=3, wait=0.5)(pool.limit(doubler := Doubler()))
        jobs = [await pool.submit(double, item) for item in range(12)]
    assert [job.result() for job in jobs] == list(range(0, 24, 2))
    assert pool.stats().submitted == 12 + len(doubler.batches)
    assert_at_rest(pool)


async def test_limit_under_it_limits_and_retries_the_batches():
    pool, failures = Pool(workers=1, retry=Retry(2, backoff=1, jitter=False)), [OSError()]

    @coalesce(size=2)
    @pool.limit(cost=len)
    async def call(items):
        if failures:
            raise failures.pop()
        return [(now(), current_job().cost) for _ in await nap(2, items)]

    assert await asyncio.gather(*map(call, "abcd")) == [(4, 2), (4, 2), (2, 2), (2, 2)]


async def test_the_batch_of_a_breakers_probe_passes():
    pool = Pool(breaker=Breaker(1, cooldown=5), retry=Retry(3, backoff=0))

    @coalesce(wait=1)
    @pool.limit(retry=None)
    async def call(items):
        if now() < 3:
            raise OSError
        return items

    assert (await pool.map(call, range(5)), now()) == (list(range(5)), 8)


def test_a_batch_that_its_loop_left_is_not_joined_by_the_next():
    double = coalesce(size=2, wait=5)(doubler := Doubler())

    async def leave_one():
        return asyncio.create_task(double(1)), await quiet()

    for main in leave_one, lambda: double(2):
        with asyncio.Runner(loop_factory=loops.VirtualLoop) as runner:
            runner.run(main())
    assert doubler.batches == [(5, [2])]


async def test_bad_input_names_the_fix():
    async def needs_more(items, *, model): ...

    for make, complaint in [
        (lambda: coalesce(Doubler()), r"@coalesce\(size=64\)"),
        (lambda: coalesce(size=0), "size must be at least 1"),
        (lambda: coalesce(wait=None), "wait must be a number"),
        (lambda: coalesce()(sorted), "in_thread under it"),
        (lambda: coalesce()(needs_more), "put them into each item"),
    ]:
        with pytest.raises((TypeError, ValueError), match=complaint):
            make()
    for args, kwargs in ((1, 2), {}), ((), {"items": 1}):
        with pytest.raises(TypeError, match=r"write Doubler\(item\)"):
            await coalesce()(Doubler())(*args, **kwargs)


async def test_no_limit_bends_for_a_batch_that_does_not_use_the_pool():
    pool, double = Pool(workers=4), coalesce()(doubler := Doubler())
    await pool.run(lambda: asyncio.gather(*(pool.run(double, n) for n in range(30))))
    assert max(len(items) for _, items in doubler.batches) == 3


async def test_the_callers_of_a_batch_that_calls_another_are_parked_once():
    pool = Pool(workers=200)
    inner = coalesce(size=500)(pool.limit(Doubler()))

    @coalesce(size=500)
    async def outer(items):
        return await asyncio.gather(*map(inner, items))

    with CountingCalls() as work:
        assert await pool.map(outer, range(200)) == list(range(0, 400, 2))
    assert work.calls < 200 * 1000


async def test_a_caller_that_the_batch_must_follow_in_its_keys_order_gets_an_error():
    pool = Pool(key_order=True)
    double = coalesce()(pool.limit(Doubler(), key="k"))
    calls = pool.run(double, 1, key="other"), pool.run(double, 2, key="k")
    other, own = await asyncio.gather(*calls, return_exceptions=True)
    assert (other, "key_order runs only after it" in str(own)) == (2, True)
