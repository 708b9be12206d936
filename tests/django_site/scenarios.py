"""Enqueues tasks, has the worker in its arguments run them, and prints what Django shows."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import django
from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.db import transaction
from django.utils import timezone
from django.utils.safestring import mark_safe

django.setup()
call_command("migrate", verbosity=0)

from django.contrib.auth.models import User  # noqa: E402
from shop import tasks  # noqa: E402


def raised(call, *args):
    try:
        call(*args)
    except Exception as error:
        return type(error).__name__


def shown(result):
    times = [result.enqueued_at, result.started_at, result.last_attempted_at, result.finished_at]
    return {
        "task": [result.task.module_path, result.task.priority, result.task.queue_name],
        "run_after": result.task.run_after and result.task.run_after - began,
        "call": [result.args, result.kwargs, result.backend],
        "status": [result.status, result.attempts],
        "times": [each is not None for each in times],
        "is_in_order": sorted(known := list(filter(None, times))) == known,
        "value": raised(lambda: result.return_value) or result.return_value,
        "errors": [[x.exception_class, "Refusal: no" in x.traceback] for x in result.errors],
    }


began = timezone.now()
with suppress(KeyError), transaction.atomic():
    undone = tasks.echo.enqueue()
    raise KeyError
with transaction.atomic():
    results = {"orm": tasks.name_of.enqueue(User.objects.create_user("ann").pk)}
    inside = shown(tasks.name_of.get_result(results["orm"].id))
results |= {
    "low": tasks.echo.using(priority=-5).enqueue(),
    "values": tasks.echo.enqueue((1, b"a"), {2: None}, id="☃", word=mark_safe("a")),
    "async": async_to_sync(tasks.count_users.aenqueue)(),
    "context": tasks.introspect.using(priority=5).enqueue("word"),
    "error": tasks.refuse.enqueue(),
    "bad result": tasks.unsendable.enqueue(),
    "past": tasks.echo.using(run_after=began - timedelta(days=1)).enqueue(),
    "future": tasks.echo.using(run_after=began + timedelta(days=1)).enqueue(),
}
worker = subprocess.Popen([sys.executable, "manage.py", *sys.argv[1:]], stdout=sys.stderr)
try:
    log, give_up_at = Path(os.environ["SIGNALS"]), time.monotonic() + 60
    while log.read_text().count("task_finished") < len(results) - 1:
        assert time.monotonic() < give_up_at and worker.poll() is None
        time.sleep(0.05)
finally:
    worker.terminate(), worker.wait()
for result in results.values():
    result.refresh()
signals = [json.loads(line) for line in log.read_text().splitlines()]
in_order = sorted(["low", "values", "context"], key=lambda name: results[name].started_at)
seen = {
    "inside": inside,
    "results": {name: shown(result) for name, result in results.items()},
    "signals": {name: [x[1:] for x in signals if x[0] == y.id] for name, y in results.items()},
    "order": in_order,
    "refused": [
        raised(tasks.echo.get_result, undone.id),
        raised(tasks.echo.get_result, "nonsense"),
        raised(tasks.echo.get_result, results["orm"].id),
        raised(tasks.echo.enqueue, began),
        raised(lambda: tasks.echo.using(queue_name="none")),
        raised(lambda: tasks.echo.using(priority=101)),
    ],
}
print(json.dumps(seen, default=str))
