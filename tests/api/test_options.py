"""`options(...)`, and keywords that could be the pool's or the function's."""

import functools

import pytest

from asyncpool import JobTimeout, Lane, Pool, Retry, in_thread
from tests.helpers import forever


async def greet(user, name="nobody", *, timeout=None, key=None):
    return user, name, timeout, key


class Greeter:
    async def __call__(self, user, name="nobody"):
        return name

    async def greet(self, user, name="nobody"):
        return name


@functools.wraps(greet)
async def decorated(*args, **kwargs):
    return await greet(*args, **kwargs)


async def test_every_keyword_goes_to_the_function_and_the_options_can_be_reused():
    async with Pool(lanes={"default": Lane(), "b": Lane()}) as pool, pool.group() as group:
        for owner, lane in (pool, "default"), (pool.lanes["b"], "b"), (group, "default"):
            urgent = owner.options(priority=2, key="k", timeout=5)
            jobs = [
                await urgent.submit(greet, 1, key=3),
                urgent.submit_nowait(greet, user=1, key=3),
            ]
            for job in jobs:
                assert (job.name, job.lane, job.priority, job.key) == ("greet", lane, 2, "k")
                assert await job == (1, "nobody", None, 3)
            assert await urgent.run(greet, 1, name="Bob", timeout=7) == (1, "Bob", 7, None)


async def test_a_groups_options_make_its_own_jobs():
    async with Pool(1, 1) as pool:
        with pytest.raises(ExceptionGroup) as caught:
            async with pool.group(fail_fast=False) as group:
                for _ in range(4):
                    await group.options(timeout=1).submit(forever)
    assert [type(error) for error in caught.value.exceptions] == [JobTimeout] * 4


@pytest.mark.parametrize(
    "fn",
    [greet, decorated, Greeter(), Greeter().greet, functools.partial(greet, key=1)],
    ids=["function", "decorated", "instance", "method", "partial"],
)
async def test_a_keyword_that_the_function_declares_too_is_refused(fn):
    async with Pool() as pool, pool.group() as group:
        for submit in pool.submit, pool.run, pool.lanes["default"].run, group.submit:
            with pytest.raises(TypeError, match=r"options\(name=...\).*options\(\).*name=..."):
                await submit(fn, 1, name="Bob")
        with pytest.raises(TypeError, match=r"name= is both.*partial"):
            pool.map(fn, [1], name="Bob")
        assert pool.stats().submitted == 0
        assert pool.submit_nowait(fn, 1, "Bob", name="filled").name == "filled"


async def test_so_it_is_for_a_decorators_own_parameter_until_partial_binds_it():
    @functools.wraps(forever)
    async def wrapper(item, *, name=None):
        return name

    async with Pool() as pool:
        with pytest.raises(TypeError, match="name= is both"):
            await pool.run(wrapper, 1, name="Bob")
        (job,) = await pool.as_completed(functools.partial(wrapper, name="Bob"), [1], name="job")
    assert (job.name, job.result()) == ("job", "Bob")


async def test_so_it_is_for_a_builtin_and_for_a_streams_own_keywords():
    async def download(url, progress=False):
        pass

    pool = Pool()
    with pytest.raises(TypeError, match=r"key= is both.*sorted"):
        pool.submit_nowait(in_thread(sorted), ["a"], key=len)
    with pytest.raises(TypeError, match="progress= is both"):
        pool.map(download, ["a"], progress=True)


async def test_a_keyword_that_can_mean_only_one_thing_is_the_pools():
    async def anything(name="positional only", /, **kwargs):
        return name, kwargs

    async with Pool() as pool:
        assert await pool.run(greet, 1, timeout=5, retry=Retry()) == (1, "nobody", None, None)
        assert await pool.run(anything, name="job", key=1) == ("positional only", {})
        assert (await pool.run(functools.partial(greet, name="Bob"), 1, name="job"))[1] == "Bob"
        assert (await pool.run(functools.partial(greet, 1), "Bob", name="job"))[1] == "Bob"


@pytest.mark.parametrize("keyword", ["model", "retries", "buffer"])
async def test_a_keyword_that_is_only_the_functions_gets_advice_that_works(keyword):
    async def ask(prompt, *, model=None, retries=None, buffer=None):
        return model or retries or buffer

    async with Pool() as pool:
        advice = rf"^{keyword}= is a parameter of ask.*options\(\).submit\(ask, ..., {keyword}="
        with pytest.raises(TypeError, match=advice):
            await pool.run(ask, "p", **{keyword: 2})
        assert await pool.options().run(ask, "p", **{keyword: 2}) == 2
        problem = "both an option" if keyword == "buffer" else "a parameter of"
        with pytest.raises(TypeError, match=f"^{keyword}= is {problem}.*partial"):
            pool.map(ask, "p", **{keyword: 2})
        assert await pool.map(functools.partial(ask, **{keyword: 2}), "p") == [2]
