"""What `asyncpool journal` prints. It only reads, so a batch may be running."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any, Final

from asyncpool._base.log import printable
from asyncpool._journal.file import explaining, has_tables, is_journal

_COUNTS: Final = """
SELECT name, count(result), count(failure)
FROM functions LEFT JOIN outcomes ON function = id GROUP BY id ORDER BY id
"""
_FAILURES: Final = """
SELECT name, failure FROM outcomes JOIN functions ON function = id
WHERE failure IS NOT NULL ORDER BY outcomes.rowid
"""


def print_counts(path: Path, as_json: bool) -> None:
    rows = _read(path, _COUNTS)
    if as_json:
        functions = {name: {"succeeded": good, "failed": bad} for name, good, bad in rows}
        totals = {"succeeded": sum(row[1] for row in rows), "failed": sum(row[2] for row in rows)}
        print(json.dumps(totals | {"functions": functions}))
        return
    for name, succeeded, failed in rows:
        print(f"{printable(name)}: {succeeded:,} succeeded, {failed:,} failed")
    if not rows:
        print("The journal is empty.")


def print_failures(path: Path, as_json: bool) -> None:
    for name, stored in _read(path, _FAILURES):
        failure = {"function": name, **json.loads(stored)}
        if as_json:
            print(json.dumps(failure))
        else:
            item, error = json.dumps(failure["item"], ensure_ascii=False), failure["error"]
            cells = failure["failed_at"], name, item, f"{error['type']}: {error['message']}"
            print(printable("  ".join(cells)))


def _read(path: Path, query: str) -> list[Any]:
    """All at once, since a reader that lingered in a pager would make the batch's log grow."""
    with explaining(path):
        if not is_journal(path):
            return []
        with closing(sqlite3.connect(path)) as connection:
            return connection.execute(query).fetchall() if has_tables(path, connection) else []
