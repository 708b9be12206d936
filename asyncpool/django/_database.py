"""The ways into one of Django's databases: by its own connection, and by a URL for workers."""

from typing import Any, Final
from urllib.parse import urlencode

from django.core.exceptions import ImproperlyConfigured

from asyncpool.distributed import App
from asyncpool.distributed._store.sql.transactions import OnPostgres, OnSqlite, Transactions
from asyncpool.distributed._store.urls import import_driver

_SETTINGS: Final = {
    "NAME": "dbname",
    "USER": "user",
    "PASSWORD": "password",
    "HOST": "host",
    "PORT": "port",
}
# These OPTIONS are Django's or psycopg's, and the rest libpq's.
_NOT_LIBPQS: Final = frozenset(
    {"context", "cursor_factory", "isolation_level", "pool", "server_side_binding"}
)


def transactions_on(connection: Any, app: App) -> Transactions:
    if _vendor_of(connection) == "sqlite":
        return OnSqlite(app, None)
    import_driver("postgresql")
    from asyncpool.distributed._store.sql.postgres import Postgres

    return OnPostgres(app, Postgres, None)


def url_of(connection: Any) -> str:
    settings = connection.settings_dict
    if _vendor_of(connection) == "sqlite":
        if connection.is_in_memory_db():
            raise ImproperlyConfigured("no worker can reach an SQLite database in memory")
        return f"sqlite:///{settings['NAME']}"
    options = {ours: settings[theirs] for theirs, ours in _SETTINGS.items()} | settings["OPTIONS"]
    options["role"] = options.pop("assume_role", None)
    given = {k: v for k, v in options.items() if v not in (None, "") and k not in _NOT_LIBPQS}
    return f"postgresql://?{urlencode(given)}"


def _vendor_of(connection: Any) -> str:
    if connection.vendor not in ("sqlite", "postgresql"):
        raise ImproperlyConfigured(
            f"asyncpool keeps jobs in PostgreSQL or SQLite, not in {connection.display_name}: "
            'name another database in OPTIONS["database"]'
        )
    return str(connection.vendor)
