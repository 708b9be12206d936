"""How a coroutine with no Task waits for whoever holds its `send`."""

import itertools
import types
from collections.abc import Awaitable, Callable, Generator
from typing import Final, TypeAlias, cast

Inbox: TypeAlias = Callable[[object], object]


@types.coroutine
def receive() -> Generator[None, object, object]:
    return (yield)


def _finished_generator() -> Generator[None, object, None]:
    generator = receive()
    generator.close()
    return cast("Generator[None, object, None]", generator)


class _Woken(itertools.repeat):  # type: ignore[type-arg]
    """Awaiting it suspends once, and any message but None ends the wait.

    It has no state, so all busy workers share one. `receive` would cost each of them 170 bytes.
    """

    __await__ = itertools.repeat.__iter__
    send = _finished_generator().send  # which raises StopIteration, whatever it is sent


WOKEN: Final = cast(Awaitable[None], _Woken(None))
