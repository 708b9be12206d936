"""Which repeat of its value an item is, in memory that does not grow with the batch."""

import mmap
import sqlite3
from typing import Final

_IN_MEMORY: Final = 2_000  # so few that writing them out holds the loop for milliseconds
_FILTER_BITS: Final = 22  # of an identity


class Repeats:
    """Counts items by identity. The older counts go to a temporary file.

    A Bloom filter with one hash saves most new items a look in that file.
    """

    def __init__(self) -> None:
        self._recent: dict[bytes, int] = {}
        self._filter = mmap.mmap(-1, 2**_FILTER_BITS)  # zeros, which cost nothing until used
        self._older = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._older.executescript(
            """
            PRAGMA journal_mode = OFF;
            CREATE TABLE seen (item BLOB PRIMARY KEY, times INTEGER) WITHOUT ROWID; BEGIN
            """
        )

    def count(self, item: bytes) -> int:
        """How many times it came before."""
        times, slot = self._recent.get(item, 0), int.from_bytes(item[:3]) >> (24 - _FILTER_BITS)
        if not times and self._filter[slot]:
            row = self._older.execute("SELECT times FROM seen WHERE item = ?", [item]).fetchone()
            times = row[0] if row else 0
        self._recent[item], self._filter[slot] = times + 1, 1
        if len(self._recent) == _IN_MEMORY:
            self._older.executemany("REPLACE INTO seen VALUES (?, ?)", self._recent.items())
            self._recent.clear()
        return times

    def close(self) -> None:
        self._older.close()
        self._filter.close()
