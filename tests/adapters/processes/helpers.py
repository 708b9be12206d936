import asyncio
import os
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager

import psutil

from tests.adapters.processes.work import notes
from tests.helpers import ROOT


async def until(condition):
    async with asyncio.timeout(60):
        while not (value := condition()):
            await asyncio.sleep(0.005)
    return value


async def begun(folder, label):
    """The pid of the process that has noted `label`."""
    return (await until(lambda: notes(folder, label)))[-1]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def write(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(textwrap.dedent(source))


@contextmanager
def program(folder, *args, **options):
    """Python in `folder`, in a process group of its own, with warnings as errors."""
    with subprocess.Popen(
        [sys.executable, "-W", "error", *args],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(folder, source, *args):
    """The stdout and stderr of a script, which must succeed."""
    write(folder, {"main.py": source})
    with program(folder, "main.py", *args) as process:
        out, err = process.communicate(timeout=100)
    assert process.returncode == 0, err
    return out, err
