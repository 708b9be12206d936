"""An app of its own, whose tasks each say which database connection they used."""

import django
from asgiref.sync import sync_to_async
from django.db import connection

from asyncpool import in_process, in_thread
from asyncpool.distributed import App

django.setup()
app = App("shop")


def backend_pid():
    with connection.cursor() as cursor:
        return cursor.execute("SELECT pg_backend_pid()").fetchone()[0]


@app.task
async def pids() -> list[int]:
    assert await in_process(abs)(-1) == 1  # in a process that has not set Django up
    return [await way(backend_pid)() for way in (in_thread, in_process, sync_to_async)]
