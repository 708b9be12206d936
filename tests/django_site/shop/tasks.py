import asyncio
import json
import os
import sys
import time
from importlib import import_module

import django
from django.contrib.auth.models import User
from django.db import connection, connections

PACKAGE = "django.tasks" if django.VERSION >= (6,) else "django_tasks"
framework, signals = import_module(PACKAGE), import_module(f"{PACKAGE}.signals")
task, used = framework.task, []


class Refusal(Exception):
    pass


def note(signal, task_result, **_):
    name = next(name for name, each in vars(signals).items() if each is signal)
    line = [task_result.id, name, task_result.status, task_result.attempts, bool(sys.exception())]
    with open(os.environ["SIGNALS"], "a") as file:
        file.write(json.dumps(line) + "\n")


for each in signals.task_enqueued, signals.task_started, signals.task_finished:
    each.connect(note)


@task
def echo(*args, **kwargs):
    return args, kwargs


formerly = echo


@task
def sleep(seconds, size):
    time.sleep(seconds)
    return "x" * size


@task(queue_name="mail", priority=10)
def name_of(user_id):
    return User.objects.get(pk=user_id).username


@task
async def count_users(seconds=0):
    await asyncio.sleep(seconds)
    return await User.objects.acount()


@task(takes_context=True)
def introspect(context, word):
    result = context.task_result
    return [context.attempt, result.status, result.args, result.task.priority, result.is_finished]


@task
def refuse():
    raise Refusal("no")


@task
def unsendable():
    return {1}


@task(takes_context=True)
def second_time_lucky(context):
    if context.attempt == 1:
        raise Refusal("not yet")
    return [error.exception_class_path for error in context.task_result.errors]


@task
def backend_pid():
    used.append(connections["default"])
    with connection.cursor() as cursor:
        return cursor.execute("SELECT pg_backend_pid()").fetchone()[0]
