"""Reads the input of `api_batch.py`: JSON Lines or CSV, in which each row has a `prompt`."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path

# The first is for a file of one column, in which a comma is part of the prompt.
DELIMITERS = "\x1f", ",", ";", "\t", "|"

csv.field_size_limit(2**30)


def read_rows(path: Path, encoding: str | None = None) -> list[dict]:
    """Raises `ValueError`, which names the line, rather than skip or misread a row."""
    data = path.read_bytes()
    try:
        text = data.decode(encoding or json.detect_encoding(data)).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: {error}. Pass --encoding, such as cp1252") from None
    lines = io.StringIO(text, newline=None).readlines()
    is_json = "json" in path.suffix.lower() or text.lstrip().startswith("{")
    rows = []
    try:
        for number, row in from_json(lines) if is_json else from_csv(lines):
            prompt = row.get("prompt") if isinstance(row, dict) else None
            if not (isinstance(prompt, str) and prompt.strip()):
                raise ValueError(f"line {number} has no prompt")
            rows.append(row)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if not rows:
        raise ValueError(f"{path} has no prompts")
    return rows


def from_json(lines: list[str]) -> Iterator[tuple[int, object]]:
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield number, json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not one JSON object: {error.msg}") from None


def from_csv(lines: list[str]) -> Iterator[tuple[int, dict]]:
    start, delimiter, names = find_header(lines)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if "".join(cells[len(names) :]).strip():
                raise csv.Error(f"it has too many cells: put quotes round any with {delimiter!r}")
            is_header = [
                cell.strip(" \ufeff").lower() for cell in cells
            ] == names  # of joined files
            if "".join(cells).strip() and not is_header:
                row = {name: cell.strip() for name, cell in zip(names, cells, strict=False) if name}
                yield start + reader.line_num, row
    except csv.Error as error:
        why = (
            "a quote must be doubled, in a quoted cell" if "expected after" in str(error) else error
        )
        raise ValueError(f"line {start + reader.line_num}: {why}") from None


def find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Its line's number, its delimiter and its names. A title may come before it."""
    for number, line in enumerate(lines[:20], 1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if (names := [cell.strip().lower() for cell in cells]).count("prompt") == 1:
                return number, delimiter, names
    raise ValueError("it needs a header with one column named prompt")
