import gc
import logging

import pytest

from tests import loops


def pytest_asyncio_loop_factories(config, item):
    if item.get_closest_marker("one_real_loop"):
        return {"asyncio": loops.REAL["asyncio"]}
    return loops.REAL if item.get_closest_marker("real_time") else loops.VIRTUAL


@pytest.fixture(autouse=True)
def loop_stays_quiet(caplog):
    """Fail on whatever asyncio only logs, such as an error in a callback or a lost task."""
    yield
    gc.collect(1)
    records = caplog.get_records("call") + caplog.records
    noise = [r for r in records if r.name == "asyncio" and r.levelno >= logging.ERROR]
    noise += [r for r in records if "dispatcher died" in r.getMessage()]
    assert not noise, [(r.getMessage(), r.exc_info) for r in noise]
