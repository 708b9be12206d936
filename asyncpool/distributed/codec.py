"""One value's way to JSON and back, by its type hint."""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, Final, get_args

import msgspec
import msgspec.inspect

# pydantic's errors are ValueErrors.
UNFIT: Final = (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError)


class Codec:
    """Raises `TypeError` for a hint that JSON cannot stand for, such as `bytes | str`."""

    encode: Callable[[Any], bytes]
    decode: Callable[[Any], Any]

    def __init__(self, hint: Any) -> None:
        self.is_hinted = hint is not Any
        self.can_be_sent = True  # as opposed to a connection, say
        self._has_untyped_part = True
        if _needs_pydantic(hint):
            model = _Pydantic(hint)
            self.encode, self.decode = model.encode, model.decode
            return
        self.encode = _encode
        self.decode = msgspec.json.Decoder(hint, dec_hook=_decode_nested_model).decode
        shape = msgspec.inspect.type_info(hint)
        self.can_be_sent = not isinstance(shape, msgspec.inspect.CustomType) or hint is object
        self._has_untyped_part = _has_untyped_part(shape, set())

    def dropped_field(self, data: msgspec.Raw, decoded: object) -> str | None:
        """The name of a field in `data` that the hint has no place for."""
        if not self.is_hinted or b"{" not in bytes(data):
            return None
        if (kept := self.encode(decoded)) == bytes(data):
            return None
        dropped = _paths(msgspec.json.decode(data)) - _paths(msgspec.json.decode(kept))
        return ".".join(min(dropped)) if dropped else None

    def are_equal(self, sent: Any, arrived: Any) -> bool:
        if sent == arrived:
            return True
        kind, other = type(sent), type(arrived)
        if kind is not other and not (self._has_untyped_part and (kind, other) == (tuple, list)):
            return False
        if kind in (list, tuple):
            return len(sent) == len(arrived) and all(map(self.are_equal, sent, arrived))
        if kind is dict:
            return sent.keys() == arrived.keys() and all(
                self.are_equal(value, arrived[key]) for key, value in sent.items()
            )
        fields = field_names(kind)  # such a class need not define ==
        return fields is not None and all(
            self.are_equal(getattr(sent, name), getattr(arrived, name)) for name in fields
        )


class _Pydantic:
    """Fields go by their own names, since an alias may differ between reading and writing."""

    def __init__(self, hint: Any) -> None:
        from pydantic import TypeAdapter  # the hint shows that it is installed

        self._adapter: TypeAdapter[Any] = TypeAdapter(hint)

    def encode(self, value: Any) -> bytes:
        return self._adapter.dump_json(value, by_alias=False, round_trip=True, warnings=False)

    def decode(self, data: Any) -> Any:
        return self._adapter.validate_json(bytes(data), by_alias=False, by_name=True)


_model_of: Final[Callable[[Any], _Pydantic]] = cache(_Pydantic)


def _needs_pydantic(hint: Any) -> bool:
    return (
        hasattr(hint, "__get_pydantic_core_schema__")
        or hasattr(hint, "__pydantic_validator__")
        or type(hint).__module__.startswith("pydantic.")  # a Field() in Annotated
        or any(map(_needs_pydantic, get_args(hint)))
    )


def _encode_nested_model(value: Any) -> msgspec.Raw:
    if not _needs_pydantic(kind := type(value)):
        raise TypeError(f"JSON has no form for {kind.__name__}")
    return msgspec.Raw(_model_of(kind).encode(value))


def _decode_nested_model(kind: Any, plain: Any) -> Any:
    return _model_of(kind).decode(msgspec.json.encode(plain)) if _needs_pydantic(kind) else plain


_encode: Final = msgspec.json.Encoder(enc_hook=_encode_nested_model).encode


def _has_untyped_part(shape: object, seen: set[int]) -> bool:
    if isinstance(shape, msgspec.inspect.AnyType) or getattr(shape, "cls", None) is object:
        return True
    if isinstance(shape, msgspec.inspect.Type | msgspec.inspect.Field) and id(shape) not in seen:
        seen.add(id(shape))
        shape = msgspec.structs.astuple(shape)
    return type(shape) is tuple and any(_has_untyped_part(part, seen) for part in shape)


def field_names(kind: Any) -> list[str] | None:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if hasattr(kind, "__attrs_attrs__"):
        return [field.name for field in kind.__attrs_attrs__]
    return list(kind.__struct_fields__) if issubclass(kind, msgspec.Struct) else None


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


_PLAIN: Final = frozenset({str, int, float, bool, bytes, type(None)})


def find_unset(arguments: object) -> dict[str, list[str]]:
    """By the path to each model."""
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
        parts = vars(value).items()
    elif isinstance(value, list | tuple):
        parts = enumerate(value)
    elif isinstance(value, dict):
        parts = value.items()
    else:
        parts = [(name, getattr(value, name, None)) for name in field_names(type(value)) or ()]
    for name, part in parts:
        if type(part) not in _PLAIN:
            yield from _models(part, f"{path}/{name}")
