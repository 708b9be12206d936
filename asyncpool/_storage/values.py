"""Looks inside the values that jobs take and return, for what JSON and `==` would miss.

It goes a level at a time, in columns such as one field of all the records in a list. That leaves
most of the work on a large value to builtins.
"""

import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, time
from decimal import Decimal
from functools import lru_cache
from itertools import chain, compress, repeat
from math import isfinite
from operator import is_, methodcaller, ne
from typing import Any, Final, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

_PLAIN: Final = frozenset({str, int, float, bool, bytes, type(None)})
_SEQUENCES: Final = (list, tuple, deque)
_SETS: Final = (set, frozenset)

Zones = dict[str, list[str | None]]  # by ISO text: the zone of each datetime that has it, in order


class Change(NamedTuple):
    sent: Any
    arrived: Any
    field: str | None = None  # the innermost one that holds it


@lru_cache(1024)
def _field_names(kind: Any) -> list[str] | None:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if hasattr(kind, "__attrs_attrs__"):
        return [field.name for field in kind.__attrs_attrs__]
    if hasattr(kind, "model_fields_set"):
        return [*kind.model_fields, "__pydantic_extra__", "__pydantic_private__"]
    return list(kind.__struct_fields__) if issubclass(kind, msgspec.Struct) else None


def _fields(value: Any) -> dict[str, Any] | None:
    """Of a dataclass, an attrs class, a struct or a pydantic model."""
    if (names := _field_names(value.__class__)) is None:
        return None
    return {name: getattr(value, name, None) for name in names}


def _inside(kind: Any, column: list[Any]) -> list[list[Any]] | None:
    """The columns one level down from values of one class, or None if those are leaves."""
    if issubclass(kind, _SEQUENCES + _SETS):
        return [list(chain.from_iterable(column))]
    if issubclass(kind, dict):
        values = map(methodcaller("values"), column)
        return [list(chain.from_iterable(each)) for each in (column, values)]
    if (names := _field_names(kind)) is None:
        return None
    return [list(map(getattr, column, repeat(name), repeat(None))) for name in names]


def _leaves(column: list[Any], wanted: type | tuple[type, ...]) -> Iterator[Any]:
    kinds = list(map(type, column))
    for kind in dict.fromkeys(kinds):
        if issubclass(kind, wanted):
            yield from compress(column, map(is_, kinds, repeat(kind)))
        elif kind not in _PLAIN:
            for inner in _inside(kind, list(compress(column, map(is_, kinds, repeat(kind))))) or ():
                yield from _leaves(inner, wanted)


def has_nan(value: object) -> bool:
    """Infinity counts, as JSON has neither."""
    return not all(map(isfinite, _leaves([value], float)))


def has_secret(value: object) -> bool:
    pydantic = sys.modules.get("pydantic")
    kinds = (pydantic.SecretStr, pydantic.SecretBytes, pydantic.Secret) if pydantic else ()
    return next(_leaves([value], kinds), None) is not None


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """A value that has just been decoded, with its leaves changed."""
    if (kind := type(value)) in _PLAIN:
        return value
    if isinstance(value, (*_SEQUENCES, *_SETS)):
        return getattr(kind, "_make", kind)([_mapped(part, change) for part in value])
    if isinstance(value, dict):
        keys, parts = _mapped([list(value), list(value.values())], change)
        (changed := value.copy()).clear()
        changed.update(dict(zip(keys, parts, strict=True)))
        return changed
    if (fields := _fields(value)) is None:
        return change(value)
    assign = msgspec.structs.force_setattr if hasattr(kind, "__struct_fields__") else _assign
    for name, part in fields.items():
        if (changed := _mapped(part, change)) is not part:
            assign(value, name, changed)
    return value


def _assign(record: Any, name: str, value: object, /) -> None:
    object.__setattr__(record, name, value)  # it may be frozen


def find_zones(value: object) -> Zones:
    zones: Zones = {}
    moments = list(_leaves([value], datetime))
    if any(isinstance(each.tzinfo, ZoneInfo) for each in moments):
        for each in moments:
            name = each.tzinfo.key if isinstance(each.tzinfo, ZoneInfo) else None
            zones.setdefault(datetime.isoformat(each), []).append(name)
    return {text: names for text, names in zones.items() if any(names)}


def with_zones(value: Any, zones: Zones) -> Any:
    names, local = {text: iter(each) for text, each in zones.items()}, {}
    for moment in _leaves([value], datetime):
        if name := next(names.get(moment.isoformat(), iter(())), None):
            local[id(moment)] = _in_zone(moment, ZoneInfo(name))
    return _mapped(value, lambda leaf: local.get(id(leaf), leaf))


def _in_zone(moment: datetime, zone: ZoneInfo) -> datetime:
    """It keeps the time on the clock, even one that the zone skips."""
    for fold in 0, 1:
        if (local := moment.replace(tzinfo=zone, fold=fold)).utcoffset() == moment.utcoffset():
            return local
    return moment.astimezone(zone)  # this machine has other rules for that zone


def first_change(sent: list[Any], arrived: list[Any], tuples_are_lists: bool) -> Change | None:
    """A part of one of these values that differs in its class or its value."""
    kinds, others = list(map(type, sent)), list(map(type, arrived))
    if kinds == others and _PLAIN.issuperset(kinds) and sent == arrived:
        return None
    pairs = list(zip(kinds, others, strict=True))
    for kind, other in dict.fromkeys(pairs):
        which = list(map((kind, other).__eq__, pairs))
        ours, theirs = list(compress(sent, which)), list(compress(arrived, which))
        is_widened = kind is int and other in (float, Decimal)
        if is_widened or (other is UUID and "asyncpg" in kind.__module__):  # a class of its own
            change = _first_unequal(ours, theirs, lambda each: each)
        elif kind is other or (tuples_are_lists and (kind, other) == (tuple, list)):
            change = _change_within(kind, ours, theirs, tuples_are_lists)
        else:
            change = Change(ours[0], theirs[0])
        if change is not None:
            return change
    return None


def _change_within(
    kind: Any, sent: list[Any], arrived: list[Any], tuples_are_lists: bool
) -> Change | None:
    if issubclass(kind, (*_SEQUENCES, *_SETS, dict)):
        if change := _first_unequal(sent, arrived, len):
            return change
        if issubclass(kind, _SETS):
            sent, arrived = ([sorted(x, key=_set_order) for x in each] for each in (sent, arrived))
        elif issubclass(kind, dict) and [*chain(*sent)] != [*chain(*arrived)]:
            arrived = list(map(_in_order_of, sent, arrived))
    if (columns := _inside(kind, sent)) is None:
        return _first_unequal(sent, arrived, _essence)
    names = _field_names(kind) or repeat(None)
    for name, ours, theirs in zip(names, columns, _inside(kind, arrived) or (), strict=False):
        if change := first_change(ours, theirs, tuples_are_lists):
            return change._replace(field=change.field or name)
    return None


def _in_order_of(sent: dict[Any, Any], arrived: dict[Any, Any]) -> dict[Any, Any]:
    """A TypedDict may come back in the order of its hint."""
    return {key: arrived[key] for key in sent} if sent.keys() == arrived.keys() else arrived


def _first_unequal(
    sent: list[Any], arrived: list[Any], by: Callable[[Any], object]
) -> Change | None:
    differs = map(ne, map(by, sent), map(by, arrived))
    return next(compress(map(Change, sent, arrived), differs), None)


def _set_order(member: object) -> tuple[int, str]:
    """Equal members have equal hashes, but each NaN has its own, and -1 has that of -2."""
    return 0 if has_nan(member) else hash(member), str(member)


def _essence(leaf: Any) -> object:
    if isinstance(leaf, datetime | time):
        zone = leaf.tzinfo
        if zone is None:
            return leaf, leaf.fold
        is_fixed = zone.utcoffset(None) is not None
        rules = zone.key if isinstance(zone, ZoneInfo) else None if is_fixed else zone
        return leaf, leaf.utcoffset(), rules
    return str(leaf) if isinstance(leaf, Decimal) or leaf != leaf else leaf


def find_unset(arguments: object) -> dict[str, list[str]]:
    """The fields that were left at their defaults, by the path to each pydantic model."""
    if "pydantic" not in sys.modules:
        return {}
    found = {
        path: sorted(type(model).model_fields.keys() - model.model_fields_set)
        for path, model in _models(arguments, "")
    }
    return {path: names for path, names in found.items() if names}


def restore_unset(arguments: object, unset: Mapping[str, list[str]]) -> None:
    for path, model in _models(arguments, ""):
        model.model_fields_set.difference_update(unset.get(path, ()))


def _models(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    parts: Any
    if hasattr(type(value), "model_fields_set"):
        yield path, value
    if isinstance(value, list | tuple):
        parts = enumerate(value)
    else:
        parts = (value if isinstance(value, dict) else _fields(value) or {}).items()
    for name, part in parts:
        if type(part) not in _PLAIN:
            yield from _models(part, f"{path}/{name}")
