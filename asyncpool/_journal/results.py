"""A result's way to a journal and back, by the function's return hint, and a failure's way in."""

import json
import traceback
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Final

from asyncpool._base.functions import short_name_of
from asyncpool._base.log import short_repr
from asyncpool._storage.codec import Codec
from asyncpool._storage.hints import result_hint
from asyncpool._storage.values import first_change

LARGEST_RESULT: Final = 256 * 2**20
TEXT_KEPT: Final = 20_000  # characters of a failure's item, of its message and of its traceback


class Results:
    """Raises `TypeError` for a hint, or a result, that would not come back as it was."""

    def __init__(self, fn: object) -> None:
        self._name = short_name_of(fn)
        try:
            self._codec = Codec(result_hint(fn))
            problem = self._codec.obstacle and f"JSON cannot hold {self._codec.obstacle}"
        except NameError:  # in one of its fields
            self._codec, problem = Codec(Any), None
        except TypeError as error:
            problem = str(error)
        if problem:
            raise TypeError(
                f"a journal cannot store what {self._name}() is hinted to return: {problem}. "
                "Return plain data, and say so in its hint"
            )

    def round_trip(self, values: list[object]) -> tuple[list[bytes], list[object]]:
        """The data to store, and the values that a later run will get from it."""
        try:
            data = list(map(self._encode, values))
        except Exception as error:  # a serializer or a validator may raise anything
            raise self._unfit(f"{error}. Return plain data, or None") from None
        if (size := max(map(len, data))) > LARGEST_RESULT:
            raise self._unfit(f"it takes {size:,} bytes, and the limit is {LARGEST_RESULT:,}")
        try:
            change = first_change(values, again := list(map(self._codec.decode, data)), False)
        except Exception as error:
            raise self._unfit(
                f"it does not fit its hint: {error}. {self._advice(values)}"
            ) from None
        if change is None:
            return data, again
        kind, other = type(change.sent), type(change.arrived)
        what = f"the {kind.__name__}" + (f" in the field {change.field!r}" if change.field else "")
        if kind is other:
            raise self._unfit(
                f"{what} would come back changed. Make its hint cover all that it holds"
            )
        advice = "Give that field an exact type" if change.field else self._advice(values)
        raise self._unfit(f"{what} would come back as {other.__name__}. {advice}")

    def decode(self, data: bytes) -> object:
        try:
            return self._codec.decode(data)
        except Exception as error:
            raise TypeError(
                f"a stored result of {self._name}() does not fit its hint: {error}. "
                "Restore the hint, or start afresh under a new Journal(path, name=...)"
            ) from None

    def _encode(self, value: object) -> bytes:
        try:
            return self._codec.encode(value)
        except UnicodeEncodeError:  # half of an emoji, or a file's name that is not UTF-8
            return self._codec.encode_with_escapes(value)

    def _unfit(self, why: str) -> TypeError:
        return TypeError(f"a journal cannot store what {self._name}() returned: {why}")

    def _advice(self, values: list[object]) -> str:
        hint = _hint_for(values)
        if self._codec.is_hinted:
            return f"Make the hint, and its fields' hints, allow for this `{hint}`"
        return f"Give the function the return hint `-> {hint}`, with names that its module has"


def _hint_for(values: Iterable[Any]) -> str:
    """A hint that each of these values meets, as it would be written."""
    by_class: dict[type, list[Any]] = {}
    for value in values:
        by_class.setdefault(type(value), []).append(value)
    return " | ".join(_hint_of(kind, alike) for kind, alike in by_class.items()) or "Any"


def _hint_of(kind: type, values: list[Any]) -> str:
    if kind not in (list, tuple, set, frozenset, dict):
        return "None" if kind is type(None) else kind.__name__
    if kind is tuple and 0 < len(values[0]) < 10 and len(set(map(len, values))) == 1:
        return f"tuple[{', '.join(map(_hint_for, zip(*values, strict=True)))}]"
    inner = _hint_for(part for value in values for part in value)
    if kind is dict:
        inner += ", " + _hint_for(part for value in values for part in value.values())
    elif kind is tuple:
        inner += ", ..."
    return f"{kind.__name__}[{inner}]"


_UNHINTED: Final = Codec(Any)


def failure_record(item: object, error: BaseException, attempts: int) -> str:
    """As JSON. The item is JSON too, if it can be and is short, and otherwise its repr."""
    report = traceback.TracebackException.from_exception(error)
    described = {
        "type": type(error).__qualname__,
        "message": str(report)[:TEXT_KEPT],
        "traceback": "".join(report.format())[-TEXT_KEPT:],
    }
    when = datetime.now(UTC).isoformat(timespec="seconds")
    return json.dumps(
        {"item": _shown(item), "error": described, "attempts": attempts, "failed_at": when}
    )


def _shown(item: object) -> object:
    with suppress(Exception):
        if len(data := _UNHINTED.encode_plainly(item)) <= TEXT_KEPT:
            return json.loads(data)
    return short_repr(item)
