"""Arguments arrive equal to what was sent, or `submit` refuses them."""

import enum
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, datetime, time, timedelta, timezone
from decimal import Decimal
from math import inf, nan
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, NoReturn
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
import pytz
from asyncpg.pgproto import pgproto
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncpool import in_thread
from asyncpool.distributed import App
from tests.distributed.conftest import sql
from tests.helpers import ROOT

if TYPE_CHECKING:
    from nowhere import Session

pytestmark = pytest.mark.one_real_loop


@dataclass(frozen=True)
class Point:
    x: int


@dataclass(frozen=True)
class Point3(Point):
    z: int = 0


@dataclass(eq=False)
class Incomparable:
    points: list[Point] = field(default_factory=list)


@attrs.define
class Parcel:
    weight: float


class Invoice(pydantic.BaseModel):
    number: UUID = pydantic.Field(default_factory=uuid4)
    total: Decimal = pydantic.Field(
        Decimal("1.10"), validation_alias="sum", serialization_alias="t"
    )


class PaidInvoice(Invoice):
    paid: bool = True


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


@dataclass
class Letter:
    invoice: Invoice
    extras: dict[str, Any] = field(default_factory=dict)


class Colour(enum.Enum):
    RED = "red"


class Word(enum.StrEnum):
    YES = "yes"


class Pair(NamedTuple):
    a: int
    b: int


class Connection:
    pass


NO_HINT, BERLIN = object(), ZoneInfo("Europe/Berlin")
ARRIVE = [
    (Point, Point(1)),
    (Parcel, Parcel(1.5)),
    (Invoice, Invoice()),
    (list[Invoice] | None, [Invoice()]),
    (Invoice | PaidInvoice, PaidInvoice()),
    (Letter, Letter(Invoice(), {"a": [1]})),
    (Annotated[int, pydantic.Field(gt=0)], 5),
    (dict[int, frozenset[Point]], {1: frozenset(map(Point, range(20)))}),
    (tuple[bytes, Colour, Pair], (b"\0\xff", Colour.RED, Pair(1, 2))),
    (datetime, datetime(2030, 1, 1, tzinfo=UTC)),
    (str, "\0 \\u0000 ' \" ☃ 😀"),
    (int, 10**30),
    (float | None, inf),
    (list[Path], [Path("/a/b.csv")]),
    (datetime, datetime(2030, 1, 1, tzinfo=BERLIN)),
    (NO_HINT, {"$asyncpool": "[1]"}),
    (object, {"a": [1, None]}),
    (NO_HINT, {"a": [1.5, None, True]}),
]


def echo_as(hint, app, name="echo"):
    async def echo(value):
        return value

    echo.__annotations__ = {} if hint is NO_HINT else {"value": hint, "return": hint}
    return app.task(name=name)(echo)


async def test_values_arrive_equal_on_every_store(url):
    app = App("values")
    tasks = [echo_as(hint, app, str(number)) for number, (hint, _) in enumerate(ARRIVE)]
    async with app.connect(url, workers=5) as cluster:
        for task, (_, value) in zip(tasks, ARRIVE, strict=True):
            for arrived in (
                await cluster.run(task, value),
                await cluster.options().run(task, value=value),
            ):
                assert (arrived, type(arrived)) == (value, type(value))


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Point, Point3(1)),
        (list[Point], [Point3(1)]),
        (Invoice, PaidInvoice()),
        (Invoice, {"total": 1}),
        (Login, Login(password="secret")),
        (Annotated[int, pydantic.Field(gt=0)], 0),
        (dict[str, int], OrderedDict(a=1)),
        (str, Word.YES),
        (bytes, bytearray(b"a")),
        (frozenset[int], {1}),
        (Path, PurePosixPath("a")),
        (datetime, pytz.timezone("Europe/Berlin").localize(datetime(2030, 1, 1))),
        (datetime, datetime(2027, 10, 31, 2, 30, fold=1)),
        (time, time(9, tzinfo=BERLIN)),
        (Sequence[int], (1, 2)),
        (bytes | str, "a"),
        (Connection, Connection()),
        (NO_HINT, [Word.YES]),
        (NO_HINT, Path("a")),
        (NO_HINT, b"bytes"),
        (NO_HINT, {1: "a"}),
        (NO_HINT, {1}),
        (NO_HINT, Point(1)),
        (NO_HINT, Invoice()),
        (NO_HINT, Pair(1, 2)),
        (NO_HINT, [datetime(2030, 1, 1, tzinfo=UTC)]),
        (NO_HINT, "\udcff"),
    ],
)
async def test_a_value_that_would_change_is_refused(hint, value):
    async def take(value): ...

    take.__annotations__ = {} if hint is NO_HINT else {"value": hint}
    (app := App("values")).task(take)
    async with app.connect() as cluster:
        with pytest.raises(TypeError, match="'take'"):
            await cluster.submit(take, value)


async def test_a_refusal_names_the_field_and_quotes_no_value():
    class Account(pydantic.BaseModel):
        token: str = pydantic.Field("", exclude=True)

    async with (app := App("values")).connect() as cluster:
        with pytest.raises(TypeError, match="the str in the field 'token' would change") as caught:
            await cluster.submit(echo_as(list[Account], app), [Account(token="hunter2")])
        assert "hunter2" not in str(caught.value)
        with pytest.raises(TypeError, match="the int would arrive as str"):
            await cluster.submit(echo_as(NO_HINT, app, "other"), {1: 2})


async def test_what_counts_as_equal_enough():
    app = App("values")
    unhinted, letter = echo_as(NO_HINT, app, "a"), echo_as(Letter, app, "b")
    incomparable = echo_as(Incomparable, app, "c")
    async with app.connect() as cluster:
        assert await cluster.run(unhinted, {"a": (1, (2,))}) == {"a": [1, [2]]}
        assert (await cluster.run(letter, Letter(Invoice(), {"a": (1,)}))).extras == {"a": [1]}
        assert (await cluster.run(incomparable, Incomparable([Point(1)]))).points == [Point(1)]
        assert await cluster.run(echo_as(float, app, "d"), 1) == 1.0
        assert await cluster.run(echo_as(Decimal, app, "f"), 1) == Decimal(1)
        assert await cluster.run(echo_as(UUID, app, "e"), pgproto.UUID("0" * 32)) == UUID(int=0)


class Opaque(pydantic.BaseModel, arbitrary_types_allowed=True):
    connection: Connection


@dataclass
class Holder:
    login: Login


@pytest.mark.parametrize(
    "hint",
    [
        Connection,
        dict[str, Connection | None],
        Callable,
        Opaque,
        Holder,
        tuple[Invoice, Connection],
    ],
)
async def test_a_result_that_cannot_be_sent_is_refused_before_anything_runs(hint):
    async def make(): ...

    make.__annotations__ = {"return": hint}
    async with (app := App("values")).connect() as cluster:
        with pytest.raises(TypeError, match="'make'"):
            await cluster.submit(app.task(make))
    with pytest.raises(TypeError, match="'make'"):
        async with app.connect():
            pass


async def test_hints_that_plain_json_meets_are_not_refused():
    app = App("values")

    @app.task
    async def never() -> NoReturn:
        raise KeyError

    @app.task
    async def with_a_gap() -> list[int | None]:
        return [1, nan]  # as pandas gives it

    async with app.connect() as cluster:
        assert await cluster.run(with_a_gap) == [1, None]
        assert await cluster.run(echo_as(Iterable[int], app), [1]) == [1]


async def test_a_reader_with_no_hint_gets_plain_values():
    app, sent = App("values"), (datetime(2030, 1, 1, tzinfo=BERLIN), inf)
    async with app.connect() as cluster:
        await (job := await cluster.submit(echo_as(tuple[datetime, float], app), sent))
        details = await job.details()
    assert details.args[0] == details.result == ["2030-01-01T00:00:00+01:00", inf]


async def test_a_stored_zone_and_infinity_open(sqlite_url):
    app = App("values")
    echo = echo_as(tuple[datetime, float], app)
    async with app.connect(sqlite_url) as cluster:
        await cluster.submit(echo, (datetime.now(UTC), 0.0), id="stored")
    message = (ROOT / "tests" / "fixtures" / "values" / "message.json").read_text()
    await sql(sqlite_url, f"UPDATE asyncpool_jobs SET message = CAST('{message}' AS blob)")
    async with app.connect(sqlite_url, workers=1) as cluster:
        when, number = await cluster.job("stored")
    assert (when.isoformat(), when.tzinfo, number) == ("2027-10-31T02:30:00+01:00", BERLIN, inf)


class Text(str):
    pass


class Moment(datetime):
    pass


# The hours around both changes of the clock, in zones that agree on them.
LOCAL = st.builds(
    lambda night, minutes, zone, fold: (night + timedelta(minutes=minutes)).replace(
        tzinfo=zone, fold=fold
    ),
    st.sampled_from([datetime(2027, 3, 28, 1), datetime(2027, 10, 31, 1)]),
    st.sampled_from([0, 90, 180]),
    st.sampled_from([BERLIN, ZoneInfo("Europe/Paris"), timezone(timedelta(hours=1))]),
    st.integers(0, 1),
)
# A hint, its values, and whether they must arrive.
LEAVES = [
    (int, st.integers(), True),
    (float, st.sampled_from([nan, inf, -inf, -0.0, 0.1, 1e300]), True),
    (str, st.sampled_from(["", "null", "NaN", "2027-03-28T01:00:00+01:00", "☃"]), True),
    (Decimal, st.sampled_from(["1.10", "-0", "1E+3"]).map(Decimal), True),
    (Path, st.sampled_from(["/a/b", "c", "."]).map(Path), True),
    (Colour, st.just(Colour.RED), True),
    (datetime, LOCAL, True),
    (Any, st.sampled_from([nan, None, [inf, "a"]]), True),
    (Any, st.sampled_from([Word.YES, Text("a"), OrderedDict(), Decimal(1), Path("a")]), False),
    (str, st.sampled_from([Word.YES, Text("a")]), False),
    (int, st.just(True), False),
    (datetime, st.just(Moment(2030, 1, 1)), False),
    (Point, st.just(Point3(1)), False),
]
RECORDS = [
    lambda hint: make_dataclass("Box", [("item", hint)], frozen=True),
    lambda hint: attrs.make_class("Box", {"item": attrs.field(type=hint)}, frozen=True, slots=True),
    lambda hint: msgspec.defstruct("Box", [("item", hint)], frozen=True),
    lambda hint: NamedTuple("Box", [("item", hint)]),
]


def inside(shape, way):
    hint, values, must_arrive = shape
    if way == "list":
        return list[hint], st.lists(values, min_size=1, max_size=3), must_arrive
    if way == "dict":
        return dict[int, hint], values.map(lambda value: {7: value}), must_arrive
    if way == "tuple":
        return tuple[hint, hint], st.tuples(values, values), must_arrive
    if way == "model":
        config = {"arbitrary_types_allowed": True}
        box = pydantic.create_model("Box", item=(hint, ...), __config__=config)
        return box, values.map(lambda value: box.model_construct(item=value)), must_arrive
    box = way(hint)
    return box, values.map(box), must_arrive


def spelled_out(value):
    """Every class, digit and zone shows in this, but not which class holds a fixed offset."""
    if isinstance(value, datetime):
        return type(value), value.isoformat(), getattr(value.tzinfo, "key", None)
    if hasattr(value, "item"):
        return type(value), spelled_out(value.item)
    if isinstance(value, list | tuple | dict):
        parts = value.items() if isinstance(value, dict) else value
        return type(value), list(map(spelled_out, parts))
    return type(value), repr(value)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    leaf=st.sampled_from(LEAVES),
    ways=st.lists(st.sampled_from(["list", "dict", "tuple", "model", *RECORDS]), max_size=3),
    data=st.data(),
)
def test_a_value_arrives_as_it_was_sent_or_no_work_is_done(leaf, ways, data):
    hint, values, must_arrive = functools.reduce(inside, ways, leaf)
    if "model" in ways and {*ways} & {*RECORDS[1:3]}:  # pydantic knows no attrs class or struct
        must_arrive = False
    app, sent, seen = App("values"), data.draw(values), []

    async def echo(value):
        seen.append(value)
        return value

    echo.__annotations__ = {"value": hint, "return": hint}
    app.task(echo)
    try:
        with app.connect_sync(workers=1) as jobs:
            seen.append(jobs.run(echo, sent))
    except TypeError:
        assert (seen, must_arrive) == ([], False)
    else:
        assert list(map(spelled_out, seen)) == [spelled_out(sent)] * 2


async def test_a_model_that_a_task_returns_without_a_hint_arrives_as_json():
    app, invoice = App("values"), Invoice()

    @app.task
    async def make():
        return invoice

    async with app.connect() as cluster:
        assert await cluster.run(make) == {"number": str(invoice.number), "total": "1.10"}


async def test_a_model_keeps_which_fields_were_set():
    app = App("values")

    @app.task
    async def patch(letter: Letter, *, more: list[Invoice]):
        return [sorted(each.model_fields_set) for each in (letter.invoice, *more)]

    async with app.connect() as cluster:
        sent = cluster.options().run(patch, Letter(Invoice(sum=2)), more=[Invoice()])
        assert await sent == [["total"], []]


def supplying(*first, **named):
    def decorate(fn):
        @functools.wraps(fn)
        async def wrapper(*args, **kwargs):
            return await fn(*first, *args, **named, **kwargs)

        return wrapper

    return decorate


def by_id(fn):
    @functools.wraps(fn)
    async def wrapper(number):
        return await fn(Connection(), f"found {number}")

    return wrapper


async def test_a_decorator_may_supply_arguments():
    app = App("values")

    @app.task
    @supplying("db")
    async def unhinted_first(db, point: Point, *more: Point):
        return [db, point.x, *(each.x for each in more)]

    @app.task
    @supplying(Connection())
    async def hinted_first(db: Connection, point: Point | None = None):
        return point.x

    @app.task
    @supplying(db="db")
    async def last(point: Point, db: "Session"):
        return [point.x, db]

    @app.task
    @by_id
    async def looked_up(db: Connection, text: Connection):
        return text

    @app.task
    @supplying()
    async def transparent(name, count: int = 1):
        return name * count

    @app.task
    @in_thread
    def blocking(a: int, b: int): ...

    async with app.connect() as cluster:
        assert await cluster.run(unhinted_first, Point(1)) == ["db", 1]
        assert await cluster.options().run(unhinted_first, point=Point(1)) == ["db", 1]
        assert await cluster.run(hinted_first, Point(2)) == 2
        assert await cluster.run(last, Point(3)) == [3, "db"]
        assert await cluster.run(looked_up, 4) == "found 4"
        assert await cluster.run(transparent, "a") == "a"
        with pytest.raises(TypeError, match="argument 1 of 'unhinted_first'"):
            await cluster.submit(unhinted_first, "no point")
        with pytest.raises(TypeError, match="unexpected keyword argument 'typo'"):
            await cluster.options().submit(transparent, "a", typo=1)
        with pytest.raises(TypeError, match="missing a required argument: 'b'"):
            await cluster.submit(blocking, 1)


async def test_a_hint_that_cannot_be_resolved_counts_as_none():
    app = App("values")

    @dataclass
    class Inner:
        session: "Session"

    @app.task
    async def load(session: "Session", point: "Point", inner: Inner, **rest: Point) -> "Session":
        return [session, point.x, inner, rest["other"].x]

    async with app.connect() as cluster:
        assert await cluster.options().run(load, "s", Point(1), 2, other=Point(3)) == ["s", 1, 2, 3]
