"""The commands that see to the tables of SQLite and PostgreSQL. They need no app."""

import sys
from argparse import Namespace

import asyncpool
from asyncpool.distributed._cli.loading import UsageError, as_usage_error
from asyncpool.distributed._store.sql import schema
from asyncpool.distributed._store.sql.database import Dialect
from asyncpool.distributed._store.urls import database_at, file_of, scheme_of


def run(options: Namespace) -> None:
    with as_usage_error(ValueError, ModuleNotFoundError):
        scheme = scheme_of(options.url or "postgresql://")
        if scheme not in ("sqlite", "postgresql"):
            raise ValueError(f"only SQLite and PostgreSQL have tables, and this is a {scheme} URL")
        dialect: Dialect = "sqlite" if scheme == "sqlite" else "postgres"
        if options.command == "migrate":
            asyncpool.run(_migrate(options.url, options.check))
        elif options.no_transaction:
            print(*schema.statements(dialect, options.old), sep="\n\n-- next statement\n")
        else:
            sys.stdout.write(schema.script(dialect, options.old))


async def _migrate(url: str, only_checks: bool) -> None:
    if only_checks and (file := file_of(url)) is not None and not file.exists():
        raise UsageError(f"there is no store at {str(file)!r}")
    database = database_at(url)
    try:
        await database.open()
        if only_checks:
            await schema.check(database)
        version = await schema.migrate(database)
    finally:
        await database.close()
    if version == schema.VERSION:
        print("the tables are up to date")
    else:
        print(f"migrated the tables from schema {version}" if version else "created the tables")
