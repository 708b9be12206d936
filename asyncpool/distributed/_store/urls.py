"""Opens the store that a URL names."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from importlib import import_module
from math import inf
from pathlib import Path
from typing import Any, Final

from asyncpool._base import checks
from asyncpool._base.extras import needs_extra
from asyncpool.distributed._store.interface import Store, StoreSettings
from asyncpool.distributed._store.sql.database import Database
from asyncpool.distributed._store.sql.sqlite import InMemory, SqliteFile, path_of
from asyncpool.distributed._store.sql.store import SqlStore

MEMORY: Final = "memory://"
EXAMPLES: Final = "sqlite:///jobs.db, postgresql://HOST/DATABASE, nats://HOST or memory://"


def scheme_of(url: str) -> str:
    """No error quotes the URL, which may hold a password."""
    if url is None or not checks.instance("url", url, str, "a str").strip():
        raise ValueError(f"the store's URL is {url!r}: pass one such as {EXAMPLES}")
    scheme, separator, _ = url.strip().partition("://")
    kind = scheme.lower().partition("+")[0] if separator else ""
    if kind in ("nats", "tls", "ws", "wss"):
        return "nats"
    if kind in ("postgres", "postgresql", "postgis", "pgsql", "psql"):
        return "postgresql"
    if kind in ("memory", "sqlite"):
        return kind
    named = f" for {kind}://" if kind.isalnum() else " at such a URL"
    raise ValueError(f"there is no store{named}: use {EXAMPLES}")


def file_of(url: str) -> Path | None:
    return path_of(url.strip().partition("://")[2]) if scheme_of(url) == "sqlite" else None


def import_driver(scheme: str) -> None:
    if scheme == "nats":
        with needs_extra("nats", "the NATS store"):
            import_module("asyncpool.distributed._store.nats")
    elif scheme == "postgresql":
        with needs_extra("postgres", "the PostgreSQL store"):
            import_module("asyncpool.distributed._store.sql.postgres")


def open_store(
    app: StoreSettings, url: str, nats_options: Mapping[str, Any], lease: float = inf
) -> AbstractAsyncContextManager[Store]:
    """A server that falls silent is left well within `lease`."""
    import_driver(scheme := scheme_of(url))
    if scheme == "nats":
        from asyncpool.distributed._store.nats import NatsStore

        return NatsStore.connect(app, url, nats_options, lease)
    return SqlStore.connect(app, database_at(url, app.name, lease))


def database_at(url: str, app: str = "", lease: float = inf) -> Database:
    """For a URL of SQLite, PostgreSQL or memory."""
    scheme, rest = scheme_of(url), url.strip().partition("://")[2]
    import_driver(scheme)
    if scheme == "postgresql":
        from asyncpool.distributed._store.sql.postgres import Postgres

        return Postgres(f"postgresql://{rest}", app, lease)
    if scheme == "sqlite":
        return SqliteFile(rest, app)
    if rest:
        raise ValueError(f"{MEMORY} takes no name: each connection has a store of its own")
    return InMemory()
