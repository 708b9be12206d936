"""What clients and workers need of an `App`. The app makes them, so they cannot import it."""

from collections.abc import Callable
from typing import Protocol

from asyncpool import Lane, Retry
from asyncpool.distributed import wire
from asyncpool.distributed.task import Task


class Catalog(Protocol):
    name: str
    lanes: dict[str, Lane]
    tasks: dict[str, Task]  # by name, and by alias
    unknown_after: float

    def task_for(self, fn: Callable[..., object]) -> Task: ...

    def lane_named(self, name: str | None) -> str: ...

    def limits(self, message: wire.Message, lane: str) -> tuple[float | None, Retry | None]: ...
