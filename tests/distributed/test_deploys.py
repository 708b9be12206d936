"""Workers with old and new code, side by side."""

import asyncio
from dataclasses import dataclass

import pydantic
import pytest

from asyncpool.distributed import App, RemoteError
from tests.distributed.conftest import eventually

pytestmark = pytest.mark.one_real_loop


def version(number, **settings):
    app = App("shop", **settings)

    @dataclass
    class Order:
        item: str

    class Model(pydantic.BaseModel):
        item: str

    if number == 2:

        @dataclass
        class Order(Order):
            dry_run: bool = True

        class Model(Model):
            dry_run: bool = True

    async def old_parameters(item: str):
        return number

    async def new_parameters(item: str, gift: bool = False):
        return number

    async def ship(orders: list[Order]):
        return number

    async def bill(model: Model):
        return number

    async def refund():
        return number

    wrap = app.task(name="wrap")(new_parameters if number == 2 else old_parameters)
    app.task(ship), app.task(bill)
    if number == 2:
        app.task(refund)
    calls = [
        (refund, (), {}),
        (wrap, ("a", True), {}),
        (wrap, ("a",), {"gift": True}),
        (ship, ([Order("a")],), {}),
        (bill, (Model(item="a"),), {}),
    ]
    return app, calls


async def submit_all(cluster, calls):
    return [await cluster.options().submit(fn, *args, **kwargs) for fn, args, kwargs in calls]


async def test_an_old_worker_leaves_what_it_does_not_know_to_a_new_one(shared_url):
    (old, _), (new, calls) = version(1), version(2)
    async with old.connect(shared_url, workers=5), new.connect(shared_url) as cluster:
        jobs = await submit_all(cluster, calls)

        async def reasons():
            errors = [(await job.status()).error for job in jobs]
            return all(errors) and list(map(str, errors))

        task, positional, keyword, *fields = await eventually(reasons)
        assert "no task 'refund'" in task
        assert "too many" in positional and "'gift'" in keyword
        assert all("no field 'dry_run'" in reason for reason in fields)
        async with new.connect(shared_url, workers=5):
            assert await asyncio.gather(*jobs) == [2] * 5
        assert [(await job.status()).attempts for job in jobs] == [1] * 5


async def test_a_job_that_no_worker_knows_fails_in_the_end(shared_url):
    (old, _), (new, calls) = version(1, unknown_after=0.4), version(2)
    async with old.connect(shared_url, workers=5), new.connect(shared_url) as cluster:
        began = asyncio.get_running_loop().time()
        errors = await asyncio.gather(*await submit_all(cluster, calls), return_exceptions=True)
        assert asyncio.get_running_loop().time() - began > 0.39
    assert all(isinstance(error, RemoteError) for error in errors)
    assert [error.type for error in errors] == ["UnknownTask", *["MalformedMessage"] * 4]


async def test_an_alias_keeps_an_old_name(shared_url):
    old, new = App("shop"), App("shop")

    @old.task
    async def before() -> tuple[int, int]: ...

    @new.task(aliases=["before"])
    async def after() -> tuple[int, int]:
        return 1, 2

    async with new.connect(shared_url, workers=1), old.connect(shared_url) as cluster:
        assert await cluster.run(before) == (1, 2)
    with pytest.raises(ValueError, match="two tasks are named 'before'"):
        new.task(before)
