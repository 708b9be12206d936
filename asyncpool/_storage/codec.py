"""One value's way to JSON and back, by its type hint."""

import json
import re
from array import array
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from itertools import accumulate
from pathlib import PurePath
from typing import Any, Final, Never, NoReturn, get_args
from zoneinfo import ZoneInfoNotFoundError

import msgspec
import msgspec.inspect

from asyncpool._storage import values

MAX_DEPTH: Final = 200  # of a value's nesting, so that any process can read it from any stack
# pydantic's errors are ValueErrors.
UNFIT: Final = (
    *(TypeError, ValueError, OverflowError, RecursionError),
    *(msgspec.MsgspecError, ZoneInfoNotFoundError),
)

_JSON_TYPES: Final = (str, int, float, bool, list, dict, type(None))
_WRAPPED: Final = b'{"$asyncpool":'
_AWARE_TIME: Final = re.compile(rb"T\d\d:\d\d:\d\d[.\d]*[-+Z]")


class _Wrapped(msgspec.Struct, omit_defaults=True):
    """A value that JSON alone would change. One that only looks like this is wrapped too."""

    text: str = msgspec.field(name="$asyncpool")
    zones: values.Zones = {}
    has_nan: bool = False  # so the text has NaN or Infinity


class Codec:
    """Raises `TypeError` for a hint that JSON cannot stand for, such as `bytes | str`."""

    def __init__(self, hint: Any) -> None:
        hint = Any if hint in (NoReturn, Never) else hint
        self.is_hinted = hint is not Any
        self._form = _Pydantic(hint) if _needs_pydantic(hint) else _Msgspec(hint)
        self.obstacle = self._form.obstacle()  # what cannot be sent, such as a connection

    def encode(self, value: Any) -> bytes:
        data = self.encode_plainly(value)
        zones = values.find_zones(value) if self.is_hinted and _AWARE_TIME.search(data) else {}
        has_nan = value is not None and b"null" in data and values.has_nan(value)
        if not (zones or has_nan or data.startswith(_WRAPPED)):
            return data
        text = json.dumps(self._form.to_plain(value)) if has_nan else data.decode()
        return msgspec.json.encode(_Wrapped(text, zones, has_nan))

    def encode_with_escapes(self, value: Any) -> bytes:
        """For text that UTF-8 cannot hold. Like NaN, only the standard library's JSON reads it."""
        text = check_depth(json.dumps(self._form.to_plain(value)).encode()).decode()
        return msgspec.json.encode(_Wrapped(text, values.find_zones(value), has_nan=True))

    def encode_plainly(self, value: Any) -> bytes:
        """With offsets for zones, and null for NaN."""
        return check_depth(self._form.encode(value))

    def decode(self, data: bytes | msgspec.Raw) -> Any:
        if (wrapped := _unwrap(data)) is None:
            return self._form.decode(data)
        load = self._form.decode_with_nan if wrapped.has_nan else self._form.decode
        value = load(wrapped.text.encode())
        return values.with_zones(value, wrapped.zones) if wrapped.zones else value

    def dropped_field(self, data: msgspec.Raw, decoded: object) -> str | None:
        """The name of a field in `data` that the hint has no place for."""
        if not self.is_hinted or b"{" not in bytes(data):
            return None
        if (kept := self._form.encode(decoded)) == bytes(data):
            return None
        dropped = _paths(as_plain(data)) - _paths(msgspec.json.decode(kept))
        return ".".join(min(dropped)) if dropped else None

    def first_change(self, sent: Any, arrived: Any) -> values.Change | None:
        return values.first_change([sent], [arrived], self._form.has_untyped_part)


def codec_for(hint: Any) -> Codec:
    """For a hint that comes with each call."""
    try:
        hash(hint)
    except TypeError:
        return Codec(hint)
    return _cached_codec(hint)


_cached_codec: Final = lru_cache(256)(Codec)


def as_plain(data: bytes | msgspec.Raw) -> Any:
    """An encoded value as dicts, lists, text and numbers, for a reader that has no hint."""
    return json.loads(wrapped.text) if (wrapped := _unwrap(data)) else msgspec.json.decode(data)


def hides_a_secret(value: object, data: bytes) -> bool:
    """Whether pydantic wrote asterisks for part of it."""
    return b"**********" in data and values.has_secret(value)


def check_depth(data: bytes) -> bytes:
    """Raise `ValueError` for JSON that is nested more deeply than `MAX_DEPTH`."""
    may_be_deep = len(data) > 2 * MAX_DEPTH and data[0] in b"[{"
    if may_be_deep and data.count(b"[") + data.count(b"{") > MAX_DEPTH:
        unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
        outside_strings = b"".join(unescaped.split(b'"')[::2])
        steps = array("b", outside_strings.translate(_STEPS, _NOT_BRACKETS))
        if max(accumulate(steps), default=0) > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    return data


_STEPS: Final = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS: Final = bytes(set(range(256)) - set(b"[{]}"))


def _unwrap(data: bytes | msgspec.Raw) -> _Wrapped | None:
    is_wrapped = bytes(data).startswith(_WRAPPED)
    return msgspec.json.decode(data, type=_Wrapped) if is_wrapped else None


class _Msgspec:
    def __init__(self, hint: Any) -> None:
        self.encode = _encode
        self.decode = msgspec.json.Decoder(hint, dec_hook=_decode_other).decode
        self._hint = hint
        parts = list(_parts_of(msgspec.inspect.type_info(hint), set()))
        self._others = [x.cls for x in parts if isinstance(x, msgspec.inspect.CustomType)]
        self.has_untyped_part = object in self._others or msgspec.inspect.AnyType() in parts

    def to_plain(self, value: Any) -> Any:
        return msgspec.to_builtins(value, str_keys=True, enc_hook=_other_as_plain)

    def decode_with_nan(self, data: bytes) -> Any:
        return msgspec.convert(json.loads(data), self._hint, str_keys=True, dec_hook=_decode_other)

    def obstacle(self) -> str | None:
        return next(filter(None, map(_obstacle_in, self._others)), None)


class _Pydantic:
    """Fields go by their own names, since an alias may differ between reading and writing."""

    has_untyped_part = True
    _OPTIONS: Final[dict[str, Any]] = {"by_alias": False, "round_trip": True, "warnings": False}

    def __init__(self, hint: Any) -> None:
        import pydantic  # the hint shows that it is installed

        self._hint = hint
        try:
            self._adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(hint)
        except pydantic.PydanticUserError as error:
            raise TypeError(str(error).partition(". ")[0]) from None

    def encode(self, value: Any) -> bytes:
        return self._adapter.dump_json(value, **self._OPTIONS)

    def decode(self, data: Any) -> Any:
        return self._adapter.validate_json(bytes(data), by_alias=False, by_name=True)

    decode_with_nan = decode

    def to_plain(self, value: Any) -> Any:
        dump = self._adapter.dump_python
        return _with_nan(dump(value, mode="json", **self._OPTIONS), dump(value, **self._OPTIONS))

    def obstacle(self) -> str | None:
        if _has_a_table(self._hint):
            return "an SQLModel table"  # which skips validation, so its datetimes would be text
        try:
            schema = json.dumps(self._adapter.json_schema(mode="serialization"), default=str)
        except Exception as error:  # a custom type may have no schema, and yet be sent
            found = re.search(r"IsInstanceSchema \(<class '(.*?)'>", str(error))
            return found and found[1]
        return "a secret" if '"format": "password"' in schema else None


_model_of: Final[Callable[[Any], _Pydantic]] = cache(_Pydantic)


def _needs_pydantic(hint: Any) -> bool:
    return (
        hasattr(hint, "__get_pydantic_core_schema__")
        or hasattr(hint, "__pydantic_validator__")
        or type(hint).__module__.startswith("pydantic.")  # a Field() in Annotated
        or any(map(_needs_pydantic, get_args(hint)))
    )


def _has_a_table(hint: Any) -> bool:
    return hasattr(hint, "__table__") or any(map(_has_a_table, get_args(hint)))


def _with_nan(plain: Any, exact: Any) -> Any:
    """pydantic writes None for NaN where a field has no type."""
    if isinstance(plain, list) and isinstance(exact, list | tuple):
        return list(map(_with_nan, plain, exact))
    if isinstance(plain, dict) and isinstance(exact, dict):
        return dict(zip(plain, map(_with_nan, plain.values(), exact.values()), strict=True))
    return exact if plain is None and values.has_nan(exact) else plain


# msgspec calls these for the classes that it does not know.


def _other_as_plain(value: Any) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    if not _needs_pydantic(kind := type(value)):
        raise TypeError(f"JSON has no form for {kind.__name__}")
    return _model_of(kind).to_plain(value)


def _encode_other(value: Any) -> Any:
    if _needs_pydantic(kind := type(value)):
        return msgspec.Raw(_model_of(kind).encode(value))
    return _other_as_plain(value)


def _decode_other(kind: Any, plain: Any) -> Any:
    if _needs_pydantic(kind):
        return _model_of(kind).decode(json.dumps(plain).encode())
    return kind(plain) if isinstance(kind, type) and issubclass(kind, PurePath) else plain


_encode: Final = msgspec.json.Encoder(enc_hook=_encode_other).encode


def _obstacle_in(kind: Any) -> str | None:
    if _needs_pydantic(kind):
        return _model_of(kind).obstacle()
    try:  # an abstract class, such as Iterable, may be met by plain JSON
        can_be_sent = issubclass(kind, PurePath) or any(issubclass(x, kind) for x in _JSON_TYPES)
    except TypeError:
        can_be_sent = False
    return None if can_be_sent else getattr(kind, "__name__", repr(kind))


def _parts_of(shape: object, seen: set[int]) -> Iterator[object]:
    if isinstance(shape, msgspec.inspect.Type | msgspec.inspect.Field) and id(shape) not in seen:
        seen.add(id(shape))
        yield shape
        shape = msgspec.structs.astuple(shape)
    for part in shape if type(shape) is tuple else ():
        yield from _parts_of(part, seen)


def _paths(plain: object, above: tuple[str, ...] = ()) -> set[tuple[str, ...]]:
    """Every key of a JSON value, with the keys that lead to it. Lists may be in any order."""
    found: set[tuple[str, ...]] = set()
    if isinstance(plain, list):
        for item in plain:
            found |= _paths(item, above)
    elif isinstance(plain, dict):
        for key, value in plain.items():
            found |= {(*above, key), *_paths(value, (*above, key))}
    return found
