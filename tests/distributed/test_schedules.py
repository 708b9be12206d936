"""`cron` and `every`. The store in memory goes by the loop's clock, so nights pass in a moment."""

import asyncio
import time
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
import pytz

from asyncpool import Lane
from asyncpool.distributed import App
from tests.distributed.conftest import eventually, until
from tests.helpers import script


def ticking(lane="default", **schedule):
    app, ticks = App("clock", lanes={lane: Lane()}), []

    @app.task(lane=lane, **schedule)
    async def tick():
        ticks.append(datetime.fromisoformat(app.current_job().id.partition("@")[2]))

    return app, ticks


def set_clock(monkeypatch, moment):
    offset = datetime.fromisoformat(moment).timestamp() - time.monotonic()
    monkeypatch.setattr(time, "time", lambda: offset + time.monotonic())


@pytest.mark.parametrize(
    ("cron", "start", "hours", "expected"),
    [
        # In spring 02:00 becomes 03:00. A time that is skipped runs as the gap ends.
        ("30 2 * * *", "2027-03-28T00:10+01:00", 4, ["03:00+02:00"]),
        ("0 3 * * *", "2027-03-28T00:10+01:00", 4, ["03:00+02:00"]),
        ("0,30 2 * * *", "2027-03-28T00:10+01:00", 4, ["03:00+02:00"]),
        ("0 * * * *", "2027-03-28T00:10+01:00", 3, ["01:00+01:00", "03:00+02:00", "04:00+02:00"]),
        # In autumn 03:00 becomes 02:00. A time that is repeated runs once.
        ("30 2 * * *", "2027-10-31T01:10+02:00", 4, ["02:30+02:00"]),
        ("30 2 * * *", "2027-10-31T02:10+01:00", 2, []),
        ("0 * * * *", "2027-10-31T01:10+02:00", 3, ["02:00+02:00", "02:00+01:00", "03:00+01:00"]),
    ],
)
async def test_the_nights_on_which_clocks_change(monkeypatch, cron, start, hours, expected):
    set_clock(monkeypatch, start)
    app, ticks = ticking(cron=cron, timezone="Europe/Paris")
    async with app.connect():
        await asyncio.sleep(hours * 3600)
    local = [tick.astimezone(ZoneInfo("Europe/Paris")).isoformat("T", "minutes") for tick in ticks]
    assert [moment.partition("T")[2] for moment in local] == expected


async def test_every_ticks_at_the_multiples_of_its_period(monkeypatch):
    set_clock(monkeypatch, "2027-01-01T00:00:10+00:00")
    app, ticks = ticking(every=timedelta(minutes=1))
    async with app.connect():
        await asyncio.sleep(200)
    assert ticks == [datetime(2027, 1, 1, 0, minute, tzinfo=UTC) for minute in (1, 2, 3)]


@pytest.mark.one_real_loop
async def test_after_a_long_downtime_only_the_latest_tick_runs(monkeypatch, sqlite_url):
    app, ticks = ticking(cron="0 3 * * *")
    app.result_ttl = 1
    for now in ["2027-01-01T12:00", "2031-05-05T12:00", "2031-05-05T13:00"]:
        set_clock(monkeypatch, f"{now}+00:00")
        async with app.connect(sqlite_url, workers=1):
            await asyncio.sleep(0.3)
            await until(lambda now=now: ticks or now < "2031")
    assert ticks == [datetime(2031, 5, 5, 3, tzinfo=UTC)]


@pytest.mark.one_real_loop
async def test_one_job_for_each_tick_however_many_workers_run(shared_url):
    app, ticks = ticking(every=0.1)
    async with AsyncExitStack() as stack:
        for _ in range(3):
            await stack.enter_async_context(app.connect(shared_url, workers=2))
        await until(lambda: len(ticks) >= 5)
    await asyncio.sleep(0.6)
    back_at = datetime.now(UTC)
    async with app.connect(shared_url, workers=2):
        await until(lambda: max(ticks) > back_at)
    assert len(set(ticks)) == len(ticks)
    assert not [tick for tick in ticks if 0.1 < (back_at - tick).total_seconds() < 0.55]


async def needs_an_argument(x): ...


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"cron": "61 * * * *"}, "no cron expression: Bad minute"),
        ({"cron": "0 0 30 2 *"}, "no cron expression"),
        ({"cron": 5}, "cron must be a str"),
        ({"cron": "* * * * *", "timezone": "Paris"}, "no time zone 'Paris'"),
        ({"cron": "* * * * *", "every": 5}, "not both"),
        ({"every": 5, "timezone": "UTC"}, "pass cron too"),
        ({"every": 0}, "greater than 0"),
        ({"every": 1e-9}, "at least 0.01"),
        ({"every": 5}, "missing a required argument: 'x'"),
    ],
)
async def test_a_schedule_that_cannot_work_is_refused(options, text):
    app = App("clock")
    with pytest.raises((TypeError, ValueError), match=text):
        app.task(**options)(needs_an_argument)
        async with app.connect():
            pass


@pytest.mark.parametrize("start", ["2027-03-28T01:30+01:00", "2027-10-31T01:30+02:00"])
async def test_a_pytz_zone_follows_the_date(monkeypatch, start):
    set_clock(monkeypatch, start)
    app, ticks = ticking(cron="0 4 * * *", timezone=pytz.timezone("Europe/Paris"))
    async with app.connect():
        await asyncio.sleep(5 * 3600)
    assert [tick.astimezone(ZoneInfo("Europe/Paris")).hour for tick in ticks] == [4]


def test_with_no_zones_at_all_the_error_says_so():
    result = script(
        """
        import sys, zoneinfo
        sys.modules["tzdata"] = None
        zoneinfo.reset_tzpath([])
        from asyncpool.distributed import App
        App("clock").task(cron="0 9 * * *", timezone="Europe/Paris")
        """
    )
    assert result.stderr.endswith("install tzdata\n")


async def test_a_tick_is_skipped_while_the_one_before_has_yet_to_start(monkeypatch):
    set_clock(monkeypatch, "2027-01-01T00:00:10+00:00")
    app, ticks = ticking(every=60)
    async with app.connect() as cluster:
        await cluster.pause("default")
        await asyncio.sleep(600)
        await cluster.resume("default")
        await asyncio.sleep(120)
    assert [tick.minute for tick in ticks] == [1, 11, 12]


@pytest.mark.one_real_loop
async def test_a_schedule_misses_no_tick_while_it_is_out_of_the_code(monkeypatch, sqlite_url):
    (app, ticks), without = ticking(cron="0 3 * * *"), App("clock")
    for day, code in enumerate([app, without, app, app, app], 1):
        set_clock(monkeypatch, f"2027-01-0{day}T12:00+00:00")
        async with code.connect(sqlite_url, workers=1):
            await asyncio.sleep(0.3)
            await until(lambda day=day: len(ticks) >= day - 3)
    assert [tick.day for tick in ticks] == [4, 5]


@pytest.mark.one_real_loop
async def test_a_tick_in_a_lane_that_has_left_the_code_holds_up_no_other(sqlite_url):
    (before, _), (after, ticks) = ticking(every=0.05), ticking("new", every=0.05)

    async def has_a_tick():
        return (await cluster.stats()).lanes["default"].ready

    async with before.connect(sqlite_url, workers=1) as cluster:
        await cluster.pause("default")
        await eventually(has_a_tick)
    async with after.connect(sqlite_url, workers=1):
        assert await until(lambda: ticks)
