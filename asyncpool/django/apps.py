"""The app, which has `manage.py migrate` see to the tables.

It uses a signal, since a migration would be skipped by tests that run without them, and by routers.
"""

from typing import Any, Final

from django.apps import AppConfig
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections, transaction
from django.db.models.signals import pre_migrate
from django.utils.module_loading import import_string

from asyncpool.distributed._store.sql import schema
from asyncpool.distributed._store.sql.database import HAS_TABLES, Dialect

_DIALECTS: Final[dict[str, Dialect]] = {"postgresql": "postgres", "sqlite": "sqlite"}


class AsyncpoolConfig(AppConfig):
    name = "asyncpool.django"
    label = "asyncpool"

    def ready(self) -> None:
        pre_migrate.connect(_bring_up_to_date, sender=self)


def _bring_up_to_date(using: str, **_: Any) -> None:
    connection = connections[using]
    if using not in _databases() or (dialect := _DIALECTS.get(connection.vendor)) is None:
        return
    with transaction.atomic(using), connection.cursor() as cursor:
        cursor.execute(HAS_TABLES[dialect])
        version = 0
        if cursor.fetchall():
            cursor.execute("SELECT version FROM asyncpool_schema")
            version = min(cursor.fetchone()[0], schema.VERSION)
        for statement in schema.statements(dialect, version):
            cursor.execute(statement)


def _databases() -> set[str]:
    """Those of our backends, or the default one for an `App` of the project's own."""
    named = {
        params.get("OPTIONS", {}).get("database", DEFAULT_DB_ALIAS)
        for params in getattr(settings, "TASKS", {}).values()
        for kind in import_string(params["BACKEND"]).__mro__
        if kind.__module__.startswith("asyncpool.")
    }
    return named or {DEFAULT_DB_ALIAS}
