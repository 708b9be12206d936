"""What crosses the pipe: functions, arguments, results, errors and log records."""

import asyncio
import gc
import json
import logging
import os
import subprocess
import sysconfig
import threading
from collections import defaultdict
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial, wraps
from types import SimpleNamespace
from typing import NamedTuple

import psutil
import pytest
import structlog

from asyncpool import Pool, Processes, Retry, current_job, in_process
from tests.adapters.processes import work
from tests.adapters.processes.helpers import until

pytestmark = pytest.mark.one_real_loop


def wrapping(fn):
    @wraps(fn)
    def wrapper(*args):
        return fn(*args)

    return wrapper


def hiding(fn):
    return lambda *args: fn(*args)


class Registered:
    def __init__(self, fn):
        self.run = fn


UNPICKLABLE = threading.Lock()  # named below, so that those can only go by name


@in_process
def bare():
    return UNPICKLABLE and "bare"


@wrapping
@in_process
def under_wraps():
    return UNPICKLABLE and "under_wraps"


@hiding
@in_process
def under_hiding():
    return UNPICKLABLE and "under_hiding"


@in_process
@hiding
def over_hiding():
    return UNPICKLABLE and "over_hiding"


@in_process
@hiding
async def over_hidden_async():
    return UNPICKLABLE and "over_hidden_async"


@in_process
@lru_cache
def over_cache():
    return UNPICKLABLE and "over_cache"


@Registered
@in_process
def registered():
    return UNPICKLABLE and "registered"


def rebound():
    return UNPICKLABLE and "rebound"


rebound = in_process(rebound)
# A child wraps these in another order.
in_a_loop = {unit: in_process(lambda unit=unit: unit) for unit in {*"abcdefgh"}}


class Counting:
    def __init__(self, fn):
        self.fn = fn

    def __call__(self):
        return self.fn()


@in_process
@Counting
def over_object():
    return UNPICKLABLE and "over_object"


weights = defaultdict(lambda: 0)
weight_of = in_process(weights.__getitem__)


class Parser:
    def __init__(self, label):
        self.label = label

    @in_process
    def method(self):
        return UNPICKLABLE and self.label

    async def __call__(self):
        return self.label


async def test_a_function_works_however_it_was_wrapped():
    names = [
        "bare",
        "under_wraps",
        "under_hiding",
        "over_hiding",
        "over_hidden_async",
        "over_cache",
        "rebound",
        "over_object",
    ]
    assert [await globals()[name]() for name in names] == names
    assert await registered.run() == "registered"
    assert [await each() for each in in_a_loop.values()] == list(in_a_loop)
    assert await Parser("method").method() == "method"
    assert await in_process(partial(work.same_async, 1))() == 1


async def test_an_object_goes_as_it_is_at_each_call():
    parser = Parser("first")
    call = in_process(parser)
    assert await call() == "first"
    parser.label = "second"
    assert await call() == "second"
    weights["a"] = 42
    assert await weight_of("a") == 42


TENANT = ContextVar("tenant", default="nobody")


class AsTenant:
    def __reduce__(self):
        return str, (TENANT.get(),)


async def test_a_call_that_waited_is_pickled_in_its_callers_context():
    async def as_tenant(name):
        TENANT.set(name)
        return await in_process(work.same)(AsTenant())

    assert await asyncio.gather(*map(as_tenant, "abc")) == [*"abc"]


async def test_lambdas_closures_and_local_classes_go_by_value():
    @dataclass
    class Point:
        x: int

    offset = 5
    assert await in_process(lambda point: Point(point.x + offset))(Point(1)) == Point(6)
    assert await in_process(work.call)(lambda: offset) == 5


class WillNotLoad:
    def __reduce__(self):
        return int, ("x",)


@pytest.mark.parametrize("runner", [work.call, work.call_async])
async def test_what_cannot_be_pickled_fails_its_own_call_by_name(runner):
    lock = threading.Lock()
    async with Processes(1) as cores:
        call = in_process(runner, cores)
        cases = {
            r"cannot pickle argument 3 of call\w*\(\), of type lock": call(max, 1, lock),
            r"cannot pickle argument 'fn' of": call(fn=lock),
            r"cannot pickle the function": in_process(partial(runner, lock), cores)(),
            r"cannot pickle the result of call": call(threading.Lock),
            r"cannot unpickle the arguments of call.*invalid literal": call(WillNotLoad()),
            r"cannot unpickle the result of call": call(WillNotLoad),
        }
        *errors, last = await asyncio.gather(*cases.values(), call(int), return_exceptions=True)
    assert last == 0
    for text, error in zip(cases, errors, strict=True):
        with pytest.raises(TypeError, match=text):
            raise error


class ApiError(Exception):
    def __init__(self, message, status):
        super().__init__(message)
        self.status = status


class KeywordsOnly(OSError):
    __slots__ = ("hint",)

    def __init__(self, *, path):
        super().__init__(2, "gone", path)
        self.hint = None


class Prefixed(Exception):
    def __init__(self, text):
        super().__init__(f"prefix: {text}")


@dataclass(frozen=True)
class Frozen(Exception):
    code: int


class Several(ExceptionGroup):
    def __new__(cls, errors, code):
        self = super().__new__(cls, "several", errors)
        self.code = code
        return self


def with_note():
    error = ValueError("noted")
    error.add_note("a note")
    return error


def nested():
    error = ApiError("outer", 1)
    error.inner = ApiError("inner", 2)
    return error


ERRORS = [
    lambda: ApiError("busy", 503),
    lambda: KeywordsOnly(path="/x"),
    lambda: Prefixed("once"),
    lambda: Frozen(7),
    lambda: FileNotFoundError(2, "gone", "a", None, "b"),
    lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
    lambda: ImportError("no", name="x"),
    lambda: AttributeError("no"),
    lambda: SyntaxError("bad", ("file", 1, 2, "text")),
    lambda: json.JSONDecodeError("bad", "doc", 1),
    lambda: subprocess.CalledProcessError(3, "ls", output=b"out"),
    lambda: ExceptionGroup("two", [ApiError("a", 1), ExceptionGroup("b", [Prefixed("c")])]),
    lambda: Several([ApiError("a", 1)], 9),
    with_note,
    nested,
]
FIELDS = "args status hint code errno filename filename2 name lineno pos output reason inner"


def raise_number(number):
    raise ERRORS[number]()


def summary(error):
    fields = {name: repr(getattr(error, name, "unset")) for name in FIELDS.split()}
    parts = [summary(each) for each in getattr(error, "exceptions", ())]
    return type(error), str(error), fields, parts


async def test_an_error_keeps_its_type_arguments_attributes_and_traceback():
    for number, make in enumerate(ERRORS):
        (error,) = await asyncio.gather(in_process(raise_number)(number), return_exceptions=True)
        assert summary(error) == summary(make())
        assert error.__notes__[:-1] == getattr(make(), "__notes__", [])
        assert "raise ERRORS[number]()" in error.__notes__[-1]


def raise_awkward():
    error = ApiError(threading.Lock(), 429)
    error.itself, error.response = error, WillNotLoad()
    raise error from KeyError("the cause")


async def test_what_an_error_cannot_carry_arrives_as_text_and_a_retry_sees_its_type():
    async with Pool(retry=Retry(3, on=ApiError, backoff=0)) as pool:
        job = await pool.submit(in_process(raise_awkward))
        with pytest.raises(ApiError, match=r"(?s)unlocked.*KeyError: 'the cause'"):
            await job
    error = job.exception()
    assert (job.attempts, error.status, "WillNotLoad" in error.response) == (3, 429, True)


class HeadersView(dict):
    def __reduce__(self):
        raise TypeError("a view cannot be pickled")


class Request(NamedTuple):
    url: str
    headers: object


class HttpError(Exception):
    def __str__(self):
        return f"{self.response.status} {self.request.url} {self.request.headers['Accept']}"


def raise_http_error():
    error = HttpError()
    error.request = Request("u", HeadersView(Accept="*"))
    error.response = SimpleNamespace(status=429, connection=threading.Lock())
    raise error


async def test_an_error_can_still_be_shown_when_a_part_of_it_cannot_come():
    with pytest.raises(HttpError, match=r"^429 u \*"):
        await in_process(raise_http_error)()


async def test_an_unread_error_is_logged_when_its_handle_is_dropped(caplog):
    gc.disable()
    try:
        async with Pool(timeout=60) as pool:
            await pool.submit(in_process(int), "x")
            await pool.join()
            await asyncio.sleep(0.01)
            assert "nobody read it" in caplog.text
    finally:
        gc.enable()


def raise_local():
    class Local(KeyError):
        lock = threading.Lock()

    raise Local("key")


async def test_errors_that_cannot_come_as_they_are():
    with pytest.raises(KeyError, match="Local"):
        await in_process(raise_local)()
    with pytest.raises(RuntimeError, match="StopIteration"):
        await in_process(next)(iter(()))


class Unreadable(Exception):
    args = None


async def raise_unreadable():
    raise Unreadable


async def raise_long_chain():
    error = None
    for number in range(2_000):
        previous, error = error, KeyError(number)
        error.previous = previous
    raise error


async def test_every_error_gets_an_answer():
    with pytest.raises(RuntimeError, match="Unreadable, which cannot be sent"):
        await in_process(raise_unreadable)()
    with pytest.raises(KeyError, match="1999"):
        await in_process(raise_long_chain)()


def cyclic_size(data):
    ring = [data]
    ring.append(ring)
    return len(data)


@pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="its allocator keeps freed memory"
)
@pytest.mark.parametrize("runner", [work.call, work.call_async])
async def test_200_mb_go_both_ways_and_do_not_stay(runner):
    data = os.urandom(1_000) * 200_000
    async with Processes(1) as cores:
        call = in_process(runner, cores)
        child = psutil.Process(await call(os.getpid))
        idle = child.memory_info().rss
        echo, size = await asyncio.gather(call(work.same, data), call(cyclic_size, data))
        assert (echo == data, size) == (True, len(data))
        await until(lambda: child.memory_info().rss < idle + 30e6)


def log_at_every_level():
    logger = logging.getLogger("crawler")
    logger.debug("debug")
    logger.info("info %s", threading.Lock(), extra={"url": "u", "lock": threading.Lock()})
    try:
        raise KeyError("logged")
    except KeyError:
        thread = threading.Thread(target=logger.warning, args=["from a thread"])
        thread.start()
        thread.join()
        logger.exception("error")


async def test_records_reach_the_parents_handlers_at_its_levels_of_the_moment(caplog):
    pid = await in_process(os.getpid)()
    await in_process(log_at_every_level)()
    assert [record.levelname for record in caplog.records] == ["WARNING", "ERROR"]
    assert "KeyError: 'logged'" in caplog.text
    caplog.clear()
    with caplog.at_level("INFO", "crawler"):
        await in_process(log_at_every_level)()
    info = caplog.records[0]
    assert (len(caplog.records), info.name, info.url, info.process) == (3, "crawler", "u", pid)
    assert "unlocked" in info.getMessage()
    caplog.clear()
    await in_process(log_at_every_level)()
    assert len(caplog.records) == 2


async def test_a_record_is_handled_in_the_context_of_its_job(on_log):
    seen = []
    on_log(lambda record: seen.append((record.getMessage(), current_job().name)), "crawler")
    async with Processes(1) as cores, Pool() as pool:
        for runner in work.call, work.call_async:
            warn = partial(in_process(runner, cores), logging.getLogger("crawler").warning)
            await pool.for_each(warn, "abc", name=str)
    assert seen == [(label, label) for label in "abcabc"]


def log_an_event():
    processors = [structlog.stdlib.ProcessorFormatter.wrap_for_formatter]
    logger = structlog.wrap_logger(
        logging.getLogger("events"), processors, structlog.stdlib.BoundLogger
    )
    try:
        raise KeyError("logged")
    except KeyError:
        logger.exception("failed", count=3)


async def test_structlogs_formatter_gets_its_event(on_log):
    formatter = structlog.stdlib.ProcessorFormatter(processor=structlog.processors.JSONRenderer())
    events = []
    on_log(lambda record: events.append(json.loads(formatter.format(record))), "events")
    await in_process(log_an_event)()
    assert [(each["event"], each["count"], each["exception"][-8:]) for each in events] == [
        ("failed", 3, "'logged'")
    ]
