"""Creates the tables of schema 3, unless a worker or another tool has."""

from typing import Any

from django.db import migrations

from asyncpool.distributed._store.sql import schema
from asyncpool.distributed._store.sql.database import HAS_TABLES, Dialect

DIALECTS: dict[str, Dialect] = {"postgresql": "postgres", "sqlite": "sqlite"}


def bring_up_to_date(_: object, editor: Any) -> None:
    if (dialect := DIALECTS.get(editor.connection.vendor)) is None:
        return
    with editor.connection.cursor() as cursor:
        cursor.execute(HAS_TABLES[dialect])
        version = 0
        if cursor.fetchall():
            cursor.execute("SELECT version FROM asyncpool_schema")
            version = min(cursor.fetchone()[0], schema.VERSION)
        for statement in schema.statements(dialect, version):
            cursor.execute(statement)


class Migration(migrations.Migration):
    initial = True
    # Going back leaves the tables, which other apps' jobs may share.
    operations = (migrations.RunPython(bring_up_to_date, migrations.RunPython.noop),)
