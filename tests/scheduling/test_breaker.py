import asyncio
import logging
from functools import partial

import pytest

from asyncpool import (
    Breaker,
    BreakerOpen,
    JobDropped,
    Lane,
    Pool,
    QueueFull,
    Retry,
    Snooze,
)
from tests.helpers import (
    Trace,
    assert_at_rest,
    boom,
    broken,
    echo,
    forever,
    logged,
    nap,
    now,
    quiet,
)


class Service:
    """It is down until a time, and takes a second either way."""

    def __init__(self, up_from):
        self.up_from, self.calls = up_from, []

    async def __call__(self, label=None):
        self.calls.append((round(now(), 4), label))
        if await nap(1, now() < self.up_from):
            raise OSError("down")
        return label


async def fail(pool, fn=boom, **options):
    await asyncio.gather(pool.run(fn, **options), return_exceptions=True)


async def opened(**settings):
    pool = Pool(**{"breaker": Breaker(1, cooldown=10, give_up=25), **settings})
    await fail(pool, retry=None)
    return pool


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize(("breaker", "any_fail"), [(Breaker(), False), (None, True)])
async def test_an_outage_does_not_use_up_the_retries(breaker, any_fail, key):
    async with Pool(10, retry=Retry(5), breaker=breaker) as pool:
        failed = await pool.for_each(Service(100), range(300), key=key, max_failures=None)
        assert {type(job.exception()) for job in failed} == ({OSError} if any_fail else set())


@pytest.mark.parametrize("key", [None, "k\n"])
async def test_it_opens_probes_with_the_freshest_job_and_closes(key, caplog):
    caplog.set_level(logging.INFO, "asyncpool")
    service = Service(15)
    async with Pool(1, breaker=Breaker(2, cooldown=10), retry=Retry(9, backoff=0)) as pool:
        for label, priority in ("a", 5), ("b", 0), ("c", 1):
            await pool.submit(service, label, key=key, priority=priority)
        await nap(5)
        stats, dump = pool.stats(), pool.dump()
        assert await pool.run(nap, 0, "others go on", key="other" if key is None else None)
    assert service.calls == [(0, "a"), (1, "a"), (12, "c"), (23, "b"), (24, "a"), (25, "c")]
    assert (stats.open_breakers, stats.queued, stats.lanes["default"].paused) == (1, 3, key is None)
    assert "3 waiting for a breaker" in dump
    assert f"{'' if key is None else f'{key!r} in '}lane 'default' has been open for 3.0 s" in dump
    turns = [(r.levelname, r.getMessage().split()[1]) for r in logged(caplog, f"key={key!r}")]
    assert turns == [("WARNING", "opened"), ("INFO", "closed")]


async def test_only_failures_in_a_row_count():
    async def raises(error):
        raise error

    pool = Pool(breaker=Breaker(2, on=(ValueError, TimeoutError, Snooze)))
    for between in echo, lambda: raises(KeyError()):
        await fail(pool)
        await fail(pool, between)
    await fail(pool, forever, timeout=1)
    await fail(pool, forever, deadline=1)
    await fail(pool, lambda: raises(Snooze(5)), deadline=1)
    await fail(pool, lambda: raises(asyncio.CancelledError()))
    await fail(pool, key="other")
    assert pool.stats().open_breakers == 0
    await fail(pool)
    assert pool.stats().open_breakers == 1


async def test_attempts_from_before_it_opened_change_nothing():
    pool = Pool(breaker=Breaker(1, cooldown=10))
    await asyncio.gather(fail(pool), pool.run(nap, 3), fail(pool, lambda: boom(after=5)))
    await pool.run(echo)
    assert now() == 10


@pytest.mark.parametrize("key_order", [False, True])
async def test_it_gives_up_until_a_probe_succeeds(key_order):
    pool = Pool(1, 2, breaker=Breaker(1, 10, give_up=25), retry=Retry(9), key_order=key_order)
    service = Service(40)
    errors = await asyncio.gather(
        *(pool.run(service, key=1) for _ in range(9)), return_exceptions=True
    )
    assert ({type(error) for error in errors}, now()) == ({BreakerOpen}, 26)
    assert "key 1 in lane 'default' has been open for 25 s" in str(errors[0])
    assert type(errors[0].__cause__) is OSError
    with pytest.raises(BreakerOpen):
        await pool.run(service, key=1)
    assert (now(), len(service.calls)) == (26, 3)
    await nap(20)
    assert await pool.run(service, "probe", key=1) == "probe"
    assert await pool.map(service, "ab", key=1) == ["a", "b"]
    assert_at_rest(pool)


async def test_a_probe_that_hangs_does_not_keep_the_rest_from_giving_up():
    pool = await opened()
    probe = await pool.submit(forever)
    with pytest.raises(BreakerOpen):
        await pool.run(echo)
    assert (now(), probe.cancel()) == (25, True)
    await pool.close()


@pytest.mark.parametrize("how", ["snoozes", "is cancelled", "expires"])
async def test_a_probe_with_no_answer_makes_way_for_the_next(how):
    pool = await opened(workers=1)

    async def probe():
        await nap(2 if how == "snoozes" else 60)
        raise Snooze(60)

    if how == "expires":
        await pool.submit(nap, 12, key="takes the worker")
    first, second = await pool.submit(probe, expires=11), await pool.submit(echo)
    await nap(12)
    await quiet()
    first.cancel()
    await second
    assert round(now()) == 12
    first.done() and first.exception()


@pytest.mark.parametrize("after", [0, 30])
@pytest.mark.parametrize("way", ["run", "later", "map", "through another key"])
async def test_the_children_that_the_probe_awaits_pass(way, after):
    pool = await opened(workers=1, queue_size=1)
    await nap(after)

    async def probe():
        if way == "later":
            jobs = [await pool.submit(echo, n) for n in range(5)]
            return await asyncio.gather(*await nap(1, jobs))
        if way == "map":
            return await pool.map(echo, range(5))
        if way == "run":
            return [await pool.run(echo, n) for n in range(5)]
        return await pool.run(lambda: pool.map(echo, range(5)), key="other")

    assert await pool.run(probe) == list(range(5))
    assert pool.stats().open_breakers == 0


async def test_the_jobs_that_the_probe_only_submits_wait_for_its_end():
    pool, trace = await opened(queue_size=1), Trace()
    await nap(30)

    async def probe():
        for _ in range(5):
            await pool.submit(trace)
        await nap(2)

    await pool.submit(probe)
    await pool.close()
    assert trace.times == [32] * 5


async def test_parents_that_hold_every_worker_do_not_starve_the_probe():
    pool, service = Pool(2, breaker=Breaker(1, cooldown=10), retry=Retry(3)), Service(1)

    async def parent(_):
        await pool.submit(service, "not awaited", key="k", delay=2)
        return await pool.run(service, "awaited", key="k")

    assert await pool.map(parent, range(2)) == ["awaited"] * 2
    assert service.calls[1] == (11, "not awaited")
    await pool.close()


@pytest.mark.parametrize("overflow", ["reject", "drop_lowest"])
async def test_held_jobs_count_against_the_bound(overflow):
    pool = await opened(queue_size=2, overflow=overflow)
    results = await asyncio.gather(*(pool.run(echo, n) for n in range(4)), return_exceptions=True)
    assert results[:2] == [0, 1]
    assert {type(each) for each in results[2:]} == {
        QueueFull if overflow == "reject" else JobDropped
    }


async def test_resume_closes_it():
    pool = await opened()
    job = await pool.submit(echo)
    await nap(1)
    pool.resume()
    await job
    assert (now(), pool.stats().open_breakers) == (1, 0)


async def test_dead_keys_are_forgotten_and_a_dump_shows_only_a_few():
    pool = Pool(breaker=Breaker(1))
    await asyncio.gather(*(fail(pool, key=key) for key in range(15)))
    await nap(629)
    assert pool.stats().open_breakers == 15
    assert pool.dump().endswith("and 5 more breakers are open")
    await nap(2)
    assert pool.stats().open_breakers == 0


async def test_a_predicate_that_raises_is_logged_and_counts_as_a_failure(caplog):
    pool = await opened(breaker=Breaker(1, on=broken))
    assert (pool.stats().open_breakers, len(logged(caplog, "Breaker.on"))) == (1, 1)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: Breaker(0), "failures must be at least 1"),
        (lambda: Breaker(cooldown=0), "cooldown must be greater than 0"),
        (lambda: Breaker(give_up=-1), "give_up must be 0 or more"),
        (lambda: Breaker(on=500), "on must be an exception type"),
        (lambda: Lane(breaker=True), r"like Breaker\(failures=5\)"),
    ],
)
def test_bad_settings(make, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        make()


async def test_probes_that_await_each_others_keys_do_not_hang():
    pool = Pool(breaker=Breaker(1, cooldown=10, give_up=None))
    await asyncio.gather(fail(pool, key="a"), fail(pool, key="b"))
    calls = [pool.run(partial(pool.map, echo, range(9), key=b), key=a) for a, b in ("ab", "ba")]
    assert (await asyncio.gather(*calls), now()) == ([list(range(9))] * 2, 20)


async def test_a_slow_probe_runs_alone_and_its_answer_counts():
    pool, trace = await opened(breaker=Breaker(1, cooldown=10)), Trace()
    await asyncio.gather(*(pool.run(trace, None, 35) for _ in range(3)))
    assert trace.times == [10, 45, 45]
