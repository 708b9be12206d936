"""Reads users' inputs, which may be sync or async."""

from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterator
from typing import Any, Final, TypeAlias

Input: TypeAlias = Iterator[Any] | AsyncIterable[Any]

_END: Final = object()


def as_input(items: Any) -> Input:
    if isinstance(items, AsyncIterable):
        return items
    try:
        return iter(items)  # type: ignore[no-any-return]
    except TypeError:
        raise TypeError(f"items must be iterable, not {type(items).__name__}") from None


async def close_if_generator(items: object) -> None:
    """Close a generator. Do so in the task that read it, whose cancel scope it may hold."""
    if isinstance(items, AsyncGenerator):
        await items.aclose()
    elif isinstance(items, Generator):
        items.close()


async def each_of(items: Input) -> AsyncGenerator[Any, None]:
    """Iterate over either kind of input. Closing this closes the input."""
    iterator: Any = aiter(items) if isinstance(items, AsyncIterable) else items
    try:
        if isinstance(items, AsyncIterable):
            # `async for` would need the iterator to have `__aiter__` too.
            while (item := await anext(iterator, _END)) is not _END:
                yield item
        else:
            for item in iterator:
                yield item
    finally:
        await close_if_generator(iterator)
