"""A stream's input, and how to make the job for an item."""

from collections.abc import AsyncIterable, Callable, Iterable
from typing import Any, Final

from asyncpool._base.iterables import as_input
from asyncpool._base.keywords import check_not_declared
from asyncpool._core.maker import JobMaker
from asyncpool._core.record import JobRecord

PER_ITEM: Final = ("priority", "key", "cost", "unique", "name")
SPELLINGS: Final = (
    "bind the function's with functools.partial({1}, {0}=...), and a {0}= beside that is the pool's"
)


class Source:
    def __init__(
        self,
        maker: JobMaker,
        fn: Callable[..., object],
        items: Iterable[Any] | AsyncIterable[Any],
        options: Any,
        own_keywords: list[str],
    ) -> None:
        """`own_keywords` are those that the stream itself was given, such as `buffer`."""
        if options.get("unique") is not None and not callable(options["unique"]):
            raise TypeError("unique must be a function of the item here, such as unique=str")
        if options or own_keywords:
            check_not_declared(fn, 1, [*options, *own_keywords], SPELLINGS)
        self._maker = maker
        self._fn = fn
        self._per_item = [
            (name, options.pop(name)) for name in PER_ITEM if callable(options.get(name))
        ]
        self._options: dict[str, Any] = options
        self.lane = maker.make_with(fn, (), options.copy()).spec.lane  # bad options raise here
        self.items = as_input(items)

    def job_for(self, item: object) -> JobRecord:
        options = self._options
        if options or self._per_item:
            options = options.copy()
            for name, of_item in self._per_item:
                options[name] = of_item(item)
        return self._maker.make_with(self._fn, (item,), options)
