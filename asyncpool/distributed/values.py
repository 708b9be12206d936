"""Looks inside the values that jobs take and return, for what JSON and `==` would miss."""

import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import datetime, time
from decimal import Decimal
from functools import lru_cache
from typing import Any, Final
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

_PLAIN: Final = frozenset({str, int, bool, bytes, type(None)})
_SEQUENCES: Final = (list, tuple, deque)
_SETS: Final = (set, frozenset)

Zones = dict[str, list[str | None]]  # by ISO text: the zone of each datetime that has it, in order


@lru_cache(1024)
def _field_names(kind: Any) -> list[str] | None:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if hasattr(kind, "__attrs_attrs__"):
        return [field.name for field in kind.__attrs_attrs__]
    if hasattr(kind, "model_fields_set"):
        return list(kind.model_fields)
    return list(kind.__struct_fields__) if issubclass(kind, msgspec.Struct) else None


def _fields(value: Any) -> dict[str, Any] | None:
    """Of a dataclass, an attrs class, a struct or a pydantic model."""
    if (names := _field_names(value.__class__)) is None:
        return None
    fields = {name: getattr(value, name, None) for name in names}
    return fields | (getattr(value, "__pydantic_extra__", None) or {})


def leaves(value: Any) -> Iterator[Any]:
    """All but text, integers and None, in the order in which `_mapped` meets them."""
    parts: Collection[Any]
    if isinstance(value, (*_SEQUENCES, *_SETS)):
        parts = value
    elif isinstance(value, dict):
        parts = [*value, *value.values()]
    elif (fields := _fields(value)) is not None:
        parts = fields.values()
    else:
        yield value
        return
    for part in parts:
        if type(part) is float:
            yield part
        elif type(part) not in _PLAIN:
            yield from leaves(part)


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
    for leaf in leaves(value):
        if isinstance(leaf, datetime):
            name = leaf.tzinfo.key if isinstance(leaf.tzinfo, ZoneInfo) else None
            zones.setdefault(datetime.isoformat(leaf), []).append(name)
    return {text: names for text, names in zones.items() if any(names)}


def with_zones(value: Any, zones: Zones) -> Any:
    names = {text: iter(each) for text, each in zones.items()}

    def restore(leaf: Any) -> Any:
        if not isinstance(leaf, datetime) or (found := names.get(leaf.isoformat())) is None:
            return leaf
        if (name := next(found, None)) is None:
            return leaf
        for fold in 0, 1:
            local = leaf.replace(tzinfo=ZoneInfo(name), fold=fold)
            if local.utcoffset() == leaf.utcoffset():
                return local
        return leaf.astimezone(ZoneInfo(name))  # this machine has other rules for that zone

    return _mapped(value, restore)


def first_change(sent: Any, arrived: Any, tuples_are_lists: bool) -> tuple[Any, Any] | None:
    """A part that differs in its class or its value, and what it has become."""
    kind, other = type(sent), type(arrived)
    if kind is not other and not (tuples_are_lists and (kind, other) == (tuple, list)):
        # A float hint takes an int. asyncpg gives each UUID a class of its own.
        is_kin = (kind, other) == (int, float) or (other is UUID and "asyncpg" in kind.__module__)
        return None if is_kin and sent == arrived else (sent, arrived)
    if kind in _PLAIN:
        return None if sent == arrived else (sent, arrived)
    if (parts := _paired_parts(sent, arrived)) is None:
        return None if _essence(sent) == _essence(arrived) else (sent, arrived)
    if len(parts[0]) != len(parts[1]):
        return sent, arrived
    for ours, theirs in zip(*parts, strict=True):
        if type(ours) in _PLAIN and type(ours) is type(theirs) and ours == theirs:
            continue
        if (change := first_change(ours, theirs, tuples_are_lists)) is not None:
            return change
    return None


def _paired_parts(sent: Any, arrived: Any) -> tuple[Collection[Any], Collection[Any]] | None:
    if isinstance(sent, _SEQUENCES):
        return sent, arrived
    if isinstance(sent, _SETS):
        return sorted(sent, key=_set_order), sorted(arrived, key=_set_order)
    if isinstance(sent, dict):
        # A TypedDict may come back in the order of its hint.
        keys = list(sent) if list(sent) != list(arrived) and sent.keys() == arrived.keys() else None
        values = arrived.values() if keys is None else map(arrived.get, keys)
        return [*sent, *sent.values()], [*(keys or arrived), *values]
    if (fields := _fields(sent)) is None:
        return None
    private = (getattr(each, "__pydantic_private__", None) for each in (sent, arrived))
    return [*fields.values(), next(private)], [*(_fields(arrived) or {}).values(), next(private)]


def _set_order(member: object) -> tuple[int, str]:
    """Equal members have equal hashes, but each NaN has its own, and -1 has that of -2."""
    is_nan = any(leaf != leaf for leaf in leaves(member))
    return 0 if is_nan else hash(member), str(member)


def _essence(leaf: Any) -> object:
    if isinstance(leaf, datetime | time):
        zone = leaf.tzinfo
        is_fixed = zone is not None and zone.utcoffset(None) is not None
        rules = zone.key if isinstance(zone, ZoneInfo) else "fixed" if is_fixed else zone
        return leaf.isoformat(), rules, leaf.fold if zone is None else 0
    return str(leaf) if isinstance(leaf, float | Decimal) else leaf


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
        if type(part) not in _PLAIN and type(part) is not float:
            yield from _models(part, f"{path}/{name}")
