"""No-op tasks for any backend of `django.tasks`. The last one says how long they all took."""

import os
import time
from importlib import import_module
from pathlib import Path

import django

task = import_module("django.tasks" if django.VERSION >= (6,) else "django_tasks").task
starts = []


def note(count):
    starts.append(time.perf_counter())
    if len(starts) == count:
        Path(os.environ["BENCH_RESULT"]).write_text(f"{(starts[-1] - starts[0]) / (count - 1)}\n")


@task
def plain(count):
    note(count)


@task
async def coroutine(count):
    note(count)
