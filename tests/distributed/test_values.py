"""Arguments arrive equal to what was sent, or `submit` refuses them."""

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from math import inf, nan
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple
from uuid import UUID, uuid4

import attrs
import pydantic
import pytest

from asyncpool import in_thread
from asyncpool.distributed import App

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


class Pair(NamedTuple):
    a: int
    b: int


class Connection:
    pass


NO_HINT = object()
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
        (float | None, inf),
        (float, nan),
        (Sequence[int], (1, 2)),
        (bytes | str, "a"),
        (Connection, Connection()),
        (NO_HINT, nan),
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


async def test_what_counts_as_equal_enough():
    app = App("values")
    unhinted, letter = echo_as(NO_HINT, app, "a"), echo_as(Letter, app, "b")
    incomparable = echo_as(Incomparable, app, "c")
    async with app.connect() as cluster:
        assert await cluster.run(unhinted, {"a": (1, (2,))}) == {"a": [1, [2]]}
        assert (await cluster.run(letter, Letter(Invoice(), {"a": (1,)}))).extras == {"a": [1]}
        assert (await cluster.run(incomparable, Incomparable([Point(1)]))).points == [Point(1)]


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
