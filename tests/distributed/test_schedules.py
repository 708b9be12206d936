"""`cron` and `every`. The store in memory goes by the loop's clock, so nights pass in a moment."""

import asyncio
import json
import sqlite3
import time
from collections import Counter
from contextlib import AsyncExitStack, closing
from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
import pytz

from asyncpool import Lane
from asyncpool.distributed import App, ScheduleInfo
from tests.distributed import mail
from tests.distributed.conftest import command, eventually, until
from tests.distributed.test_unique import DRIVERS, transaction
from tests.helpers import forever, script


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
        ({"overlap": False}, "overlap is for a periodic task"),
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


@pytest.mark.parametrize("is_in_code", [True, False])
@pytest.mark.parametrize(("overlap", "minutes"), [(True, [1, 2, 3, 4]), (False, [1, 4])])
async def test_without_overlap_a_tick_waits_for_the_last_to_end(
    monkeypatch, is_in_code, overlap, minutes
):
    set_clock(monkeypatch, "2027-01-01T00:00:10+00:00")
    app, ticks, schedule = App("clock"), [], {"every": 60, "overlap": overlap}

    @app.task(**schedule if is_in_code else {})
    async def slow():
        ticks.append(datetime.fromisoformat(app.current_job().id.partition("@")[2]).minute)
        await asyncio.sleep(150)

    async with app.connect() as cluster:
        if not is_in_code:
            await cluster.schedule("slow", slow, **schedule)
        await asyncio.sleep(250)
    assert ticks == minutes


# Schedules that are made at run time


def reports(**settings):
    app, runs = App("reports", **settings), []

    @app.task
    async def report(customer: int) -> None:
        runs.append((app.current_job().id, customer))

    return app, report, runs


async def test_a_schedule_is_made_replaced_listed_and_removed(monkeypatch):
    set_clock(monkeypatch, "2027-03-27T07:50+00:00")
    (app, report, runs), hour = reports(), 3_600
    hourly = {"cron": "0 9-17 * * *", "timezone": ZoneInfo("Europe/Paris")}
    async with app.connect() as cluster:
        await cluster.schedule("r", report, 1, **hourly, key=1, expires=60)
        await asyncio.sleep(hour / 2)
        await cluster.schedule("r", report, 2, **hourly, deadline=60)
        await asyncio.sleep(hour)
        (listed,) = await cluster.schedules()
        await cluster.schedule("r", report, 3, every=timedelta(minutes=30))
        await asyncio.sleep(hour / 2)
        assert [await cluster.unschedule("r") for _ in range(2)] == [True, False]
        await asyncio.sleep(hour)
    assert runs == [
        ("r@2027-03-27T08:00:00+00:00", 1),
        ("r@2027-03-27T09:00:00+00:00", 2),
        ("r@2027-03-27T09:30:00+00:00", 3),
    ]
    times = [datetime(2027, 3, 27, at, tzinfo=UTC) for at in (10, 9)]
    assert listed == ScheduleInfo(
        "r", "report", [2], "default", "0 9-17 * * *", "Europe/Paris", None, True, *times
    )


async def test_ticks_do_not_pile_up_and_each_has_its_own_time_limits(monkeypatch):
    set_clock(monkeypatch, "2027-01-01T00:00:10+00:00")
    app, report, runs = reports()
    async with app.connect() as cluster:
        await cluster.pause("default")
        await cluster.schedule("kept", report, 1, every=60)
        await cluster.schedule("late", report, 2, every=60, expires=30)
        await asyncio.sleep(600)
        await cluster.resume("default")
        await asyncio.sleep(60)
    ticks = ["kept@2027-01-01T00:01", "kept@2027-01-01T00:11", "late@2027-01-01T00:11"]
    assert sorted(name[:21] for name, _ in runs) == ticks


@pytest.mark.one_real_loop
async def test_making_it_again_after_a_downtime_keeps_the_latest_tick(monkeypatch, sqlite_url):
    app, report, runs = reports()
    for now in "2027-01-01T12:00", "2031-05-05T12:00":
        set_clock(monkeypatch, f"{now}+00:00")
        async with app.connect(sqlite_url) as cluster:
            await cluster.schedule("r", report, 1, cron="0 3 * * *")
    async with app.connect(sqlite_url, workers=1):
        await until(lambda: runs)
    assert runs == [("r@2031-05-05T03:00:00+00:00", 1)]


@pytest.mark.one_real_loop
async def test_each_tick_of_many_schedules_is_one_job_however_many_workers_run(shared_sql_url):
    app, report, runs = reports()
    async with AsyncExitStack() as stack:
        for _ in range(3):
            cluster = await stack.enter_async_context(app.connect(shared_sql_url, workers=20))
        await asyncio.gather(*(cluster.schedule(f"'{n}", report, n, every=0.3) for n in range(150)))
        await until(lambda: len([n for n in Counter(n for _, n in runs).values() if n > 1]) == 150)
    assert len(set(runs)) == len(runs)
    assert all(name.startswith(f"'{customer}@") for name, customer in runs)


@pytest.mark.one_real_loop
@pytest.mark.parametrize("driver", DRIVERS)
async def test_a_schedule_commits_with_its_transaction(request, driver):
    (app, report, runs), url = reports(), request.getfixturevalue(f"{DRIVERS[driver]}_url")
    async with app.connect(url, workers=1) as cluster:
        async with transaction(driver, url) as connection:
            await cluster.schedule("r", report, 1, every=0.05, connection=connection)
            assert await cluster.schedules() == []
        await until(lambda: runs)
        async with transaction(driver, url) as connection:
            assert await cluster.unschedule("r", connection=connection)
        assert await cluster.schedules() == []


@pytest.mark.one_real_loop
async def test_the_synchronous_client_and_the_command_have_schedules(sqlite_url):
    with mail.app.connect_sync(sqlite_url) as sync:
        with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as db, db:
            sync.schedule("a", mail.send, "x", every=86_400, connection=db)
            assert not sync.unschedule("b", connection=db)
        sync.schedule("b", mail.send, "y", cron="0 9 * * 1")
        plain, as_json = await asyncio.gather(
            command("schedules", sqlite_url), command("schedules", sqlite_url, "--json")
        )
        rows = [line.split("  ")[2:] for line in plain.stdout.splitlines()]
        assert rows == [["send", "every 86400 s"], ["send", "0 9 * * 1 UTC"]]
        assert [json.loads(line)["args"] for line in as_json.stdout.splitlines()] == [["x"], ["y"]]
        done = await asyncio.gather(*(command("unschedule", sqlite_url, x) for x in "ac"))
        assert [each.returncode for each in done] == [0, 1]
        assert (sync.unschedule("b"), sync.schedules()) == (True, [])


@pytest.mark.parametrize(
    ("name", "args", "options", "complaint"),
    [
        ("r", [1], {}, "needs its times"),
        ("r", [], {"every": 5}, "missing a required argument"),
        ("r", [1], {"every": 5, "delay": 1}, "delay cannot be used here"),
        ("r", [1], {"every": 1e99}, "under 1,000 years"),
        ("r", [1], {"cron": "* * * * *", "timezone": timezone(timedelta(hours=1))}, "by name"),
        ("", [1], {"every": 5}, "1 to 160 printable"),
        ("periodic", [1], {"every": 5}, "is a periodic task"),
    ],
)
async def test_a_bad_schedule_is_refused(name, args, options, complaint):
    app, report, _ = reports()
    app.task(name="periodic", every=60)(forever)
    async with app.connect(workers=0) as cluster:
        with pytest.raises((TypeError, ValueError), match=complaint):
            await cluster.schedule(name, report, *args, **options)
