"""What happened, in files that owe nothing to the store under test."""

import json
import os
from collections import defaultdict


class Ledger:
    """A file of JSON lines for each kind of record, which any process may append to."""

    def __init__(self, folder):
        self._folder = folder / "ledger"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._records = defaultdict(list)
        self._bytes_read = defaultdict(int)

    def append(self, kind, **record):
        # One write to the end of the file, so that no kill or other writer can split a record.
        file = os.open(self._path(kind), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        try:
            os.write(file, json.dumps(record).encode() + b"\n")
        finally:
            os.close(file)

    def read(self, kind):
        """Every record so far. Only the new ones are parsed, so polling is cheap."""
        with self._path(kind).open("a+b") as file:
            file.seek(self._bytes_read[kind])
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._bytes_read[kind] += len(line)
                self._records[kind].append(json.loads(line))
        return self._records[kind]

    def _path(self, kind):
        return self._folder / f"{kind}.jsonl"
