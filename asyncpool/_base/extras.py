"""Turns a missing optional dependency into an error that names its extra."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str, feature: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{feature} needs the {extra!r} extra of asyncpool: "
            f'in a clone of the project, run pip install ".[{extra}]"',
            name=error.name,
        ) from error
