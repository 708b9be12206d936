"""What an item is known by: a digest of text that spells out its classes and its values.

Different values never have the same text, as each part has a tag and a known end. JSON would not
do, since it writes a tuple as a list and a date as a string. A class that is not listed here may
have state that we cannot see, and so is refused. The text is part of the journal's format.
"""

import dataclasses
import inspect
import sqlite3
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property, lru_cache, partial
from hashlib import blake2b
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, Final, TypeAlias
from uuid import UUID
from zoneinfo import ZoneInfo

from asyncpool._storage.codec import MAX_DEPTH

Speller: TypeAlias = Callable[[Any, int], str]  # of a value, at a depth


class Unidentifiable(TypeError):
    """Says what a value holds, such as "a Session"."""


def identity_of(value: object) -> bytes:
    return digest_of(_spell(value, 0))


def digest_of(text: str) -> bytes:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()


def _spell(value: Any, depth: int) -> str:
    kind: Any = type(value)
    if kind is str:
        return f"s{len(value)}:{value}"
    if depth > MAX_DEPTH:
        raise Unidentifiable(f"something nested more than {MAX_DEPTH} deep")
    return (_SPELLERS.get(kind) or _speller_of(kind))(value, depth + 1)


def _leaf(tag: str, as_text: Callable[[Any], str]) -> Speller:
    return lambda value, _: f"{tag}{len(text := as_text(value))}:{text}"


def _in_order(tag: str, parts: Iterable[object], depth: int) -> str:
    return f"{tag}({''.join([_spell(part, depth) for part in parts])})"


def _set(tag: str, members: Iterable[object], depth: int) -> str:
    return f"{tag}({''.join(sorted([_spell(member, depth) for member in members]))})"


def _dict(tag: str, mapping: dict[object, object], depth: int) -> str:
    pairs = [_spell(key, depth) + _spell(value, depth) for key, value in mapping.items()]
    return f"{tag}({''.join(sorted(pairs))})"


def _moment(value: datetime | time) -> str:
    text, zone = f"{value.isoformat()} {value.fold}", value.tzinfo
    if isinstance(zone, ZoneInfo) and zone.key:
        return f"{text} {zone.key}"
    if zone is not None and zone.utcoffset(None) is None:
        raise Unidentifiable("a zone that is neither a ZoneInfo nor a fixed offset")
    return text


_SPELLERS: Final[dict[type, Speller]] = {
    type(None): lambda *_: "none;",
    bool: lambda value, _: "true;" if value else "false;",
    int: lambda value, _: f"int:{value:x};",  # decimal digits are limited in number
    float: lambda value, _: f"float:{value!r};",
    bytes: _leaf("bytes", partial(str, encoding="latin-1")),
    bytearray: _leaf("bytearray", partial(str, encoding="latin-1")),
    complex: _leaf("complex", repr),
    range: _leaf("range", repr),
    Decimal: _leaf("decimal", lambda value: repr(tuple(value.as_tuple()))),
    UUID: _leaf("uuid", str),
    date: _leaf("date", date.isoformat),
    datetime: _leaf("datetime", _moment),
    time: _leaf("time", _moment),
    timedelta: _leaf("timedelta", str),
    list: partial(_in_order, "list"),
    tuple: partial(_in_order, "tuple"),
    set: partial(_set, "set"),
    frozenset: partial(_set, "frozenset"),
    dict: partial(_dict, "dict"),
    defaultdict: partial(_dict, "defaultdict"),
    Counter: partial(_dict, "counter"),
    SimpleNamespace: lambda value, depth: _dict("namespace", value.__dict__, depth),
    sqlite3.Row: lambda row, depth: _in_order("row", (*row.keys(), *row), depth),
    OrderedDict: lambda value, depth: _in_order("ordereddict", value.items(), depth - 1),
}
_IMMUTABLE_TYPE: Final = 1 << 8  # the flag of a class written in C, whose state we cannot see
_NOT_STATE: Final = ("__orig_class__", "_attrs_cached_hash")


@lru_cache(1024)
def _speller_of(kind: type) -> Speller:
    module = kind.__module__.replace("__mp_main__", "__main__")
    tag = "class" + _spell(f"{module}.{kind.__qualname__}", 0)
    if issubclass(kind, PurePath) and module.partition(".")[0] == "pathlib":
        return _leaf(kind.__name__, str)
    if module in ("fractions", "ipaddress", "pydantic.networks"):  # whose text says it all
        return _leaf(tag, str)
    if issubclass(kind, type):
        raise Unidentifiable("a class")
    if issubclass(kind, Enum):
        return lambda member, depth: _in_order(tag, (member.name, member.value), depth)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return lambda row, depth: _in_order(tag, (row._fields, *row, _state_of(row)), depth)
    if _is_record(kind):
        return lambda record, depth: _dict(tag, _state_of(record), depth)
    raise Unidentifiable(f"an instance of {kind.__qualname__}")


def _is_record(kind: type) -> bool:
    """A dataclass, an attrs class, a struct or a pydantic model, and not also a list, say."""
    marks = "__attrs_attrs__", "__struct_fields__", "__pydantic_fields_set__"
    is_declared = dataclasses.is_dataclass(kind) or any(hasattr(kind, mark) for mark in marks)
    in_c = [base for base in kind.__mro__[:-1] if base.__flags__ & _IMMUTABLE_TYPE]
    return is_declared and all(base.__module__.startswith("msgspec") for base in in_c)


def _state_of(record: Any) -> dict[object, object]:
    """Every attribute of an instance, since one that is no field can change a result too."""
    state: Any = object.__getstate__(record)
    own, slots = state if isinstance(state, tuple) else (state, None)
    state = (own or {}) | (slots or {})
    return {name: state[name] for name in state.keys() - _caches_of(record.__class__)}


@lru_cache(1024)
def _caches_of(kind: type) -> set[str]:
    members = inspect.getmembers_static(kind)
    return {*_NOT_STATE, *(name for name, x in members if isinstance(x, cached_property))}
