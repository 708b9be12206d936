"""All that the harness knows of SQLite. It has no server, so an outage is a held lock."""

import asyncio
import sqlite3
from contextlib import closing

from tests.chaos import load
from tests.chaos.store import SQL_BACKLOG, Store


class SqliteStore(Store):
    def __init__(self, folder, options):
        super().__init__()
        folder.mkdir(parents=True)
        self._path = folder / "jobs.db"
        self.url = f"sqlite:///{self._path}"
        self.description = f"SQLite {sqlite3.sqlite_version}"

    def is_locked(self):
        try:
            self._rows("BEGIN IMMEDIATE", patience=0)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                raise
            return True
        return False

    async def spoil_statistics(self):
        self._rows("ANALYZE")

    async def long_outage(self, random, announce):
        seconds = random.uniform(*load.LONG_OUTAGE)
        with closing(sqlite3.connect(self._path, 30, check_same_thread=False)) as connection:
            await asyncio.to_thread(connection.execute, "BEGIN IMMEDIATE")
            announce(f"the write lock is held for {seconds:.1f} s")
            await asyncio.sleep(seconds)

    async def backlog(self):
        return dict(self._rows(SQL_BACKLOG))

    async def audit(self):
        try:
            findings = [line for (line,) in self._rows("PRAGMA integrity_check(3)")]
        except sqlite3.DatabaseError as error:
            findings = [str(error)]
        if findings != ["ok"]:
            self.problems.append(f"the database is damaged: {', '.join(findings)}")

    def _rows(self, statement, patience=30):
        with closing(sqlite3.connect(self._path, patience, isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()
