"""What a client needs of an `App`. The app makes the clients, so they cannot import it."""

from collections.abc import Callable
from typing import Protocol

from asyncpool import Lane, Retry
from asyncpool.distributed import wire
from asyncpool.distributed.task import Task


class Catalog(Protocol):
    name: str
    lanes: dict[str, Lane]
    tasks: dict[str, Task]
    result_ttl: float

    def task_for(self, fn: Callable[..., object]) -> Task: ...

    def lane_named(self, name: str | None) -> str: ...

    def limits(self, message: wire.Message, lane: str) -> tuple[float | None, Retry | None]: ...
