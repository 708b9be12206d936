"""Which fields of pydantic models were left unset, as `model_dump(exclude_unset=True)` asks.

Their values are sent all the same, since a worker's defaults may differ.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, Final

from asyncpool.distributed.codec import field_names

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
