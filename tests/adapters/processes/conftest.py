import gc
from multiprocessing import resource_tracker

import psutil
import pytest
import uvloop


@pytest.fixture(scope="session")
def long_lived():
    """What `multiprocessing` and libuv open once for the whole program."""
    resource_tracker.ensure_running()
    uvloop.new_event_loop().close()


@pytest.fixture(autouse=True)
def nothing_is_left(long_lived):
    """No process and no file descriptor outlasts a test and its loop."""
    this = psutil.Process()
    gc.collect(1)
    children, descriptors = set(this.children(recursive=True)), this.num_fds()
    yield
    assert set(this.children(recursive=True)) <= children
    assert this.num_fds() <= descriptors
