"""What the tests run in other processes. Files in a `folder` carry signals both ways."""

import asyncio
import os
import subprocess
import time
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

state = {}


def note(folder, label):
    with Path(folder, "notes").open("a") as file:
        file.write(f"{label} {os.getpid()}\n")


def notes(folder, label=None):
    """Every label in order, or else the pids that noted one."""
    path = Path(folder, "notes")
    pairs = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
    return [seen if label is None else int(pid) for seen, pid in pairs if label in (None, seen)]


def release(folder, label):
    Path(folder, label).touch()


def hold(folder, label):
    note(folder, label)
    while not Path(folder, label).exists():
        time.sleep(0.002)
    return os.getpid()


async def hold_async(folder, label):
    note(folder, label)
    try:
        while not Path(folder, label).exists():
            await asyncio.sleep(0.002)
    except asyncio.CancelledError:
        await asyncio.sleep(0.05)
        note(folder, f"{label}-cleaned")
        raise
    return os.getpid()


async def block_loop(folder, label):
    return hold(folder, label)


async def deaf(folder, label, cancellations):
    note(folder, label)
    for _ in range(cancellations):
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            pass
    return "late"


def run_command(folder):
    command = subprocess.Popen(["sleep", "100"])
    note(folder, command.pid)
    hold(folder, "command")


def same(value=None):
    return value


async def same_async(value=None):
    return value


async def pid_async():
    return os.getpid()


def call(fn, *args):
    return fn(*args)


async def call_async(fn, *args):
    return fn(*args)


def loaded():
    return state["model"]


async def loaded_async():
    return state["model"]


@contextmanager
def lifespan(folder):
    """A file named after a step makes that step fail or hang."""
    step(folder, "enter")
    state["model"] = os.getpid()
    yield
    step(folder, "leave")


@asynccontextmanager
async def lifespan_async(folder):
    with lifespan(folder):
        await asyncio.sleep(0)
        yield


def step(folder, name):
    if Path(folder, f"{name}-fails").exists():
        raise LookupError(f"cannot {name}")
    if Path(folder, f"{name}-exits").exists():
        os._exit(3)
    if Path(folder, f"{name}-hangs").exists():
        hold(folder, f"{name}-hanging")
    note(folder, name)
