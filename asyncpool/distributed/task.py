"""A registered function, with its settings."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from asyncpool import Retry
from asyncpool._base.settings import Unset
from asyncpool.distributed import wire
from asyncpool.distributed.codec import UNFIT
from asyncpool.distributed.errors import Verdict
from asyncpool.distributed.parameters import Parameters
from asyncpool.distributed.schedules import Schedule


@dataclass(frozen=True)
class Task:
    name: str
    fn: Callable[..., Awaitable[Any]]
    lane: str | None
    timeout: float | Unset | None
    retry: Retry | Unset | None
    schedule: Schedule | None

    @cached_property
    def parameters(self) -> Parameters:
        """Built late, since a hint may name a class that is defined further down its module."""
        return Parameters(self.name, self.fn)

    def encode_result(self, name: str, value: object, progress: wire.Progress, limit: int) -> bytes:
        """`name` is the one that its submitter knows, which may be an alias."""
        codec = self.parameters.result
        try:
            codec.decode(raw := codec.encode(value))
        except UNFIT as error:
            raise Verdict("BadResult", f"cannot store what it returned: {error}") from None
        result = wire.Result(
            1, name, msgspec.Raw(raw), attempts=progress.attempts, report=progress.report
        )
        if len(data := msgspec.json.encode(result)) > limit:
            raise Verdict("ResultTooLarge", f"{len(data):,} bytes; the limit is {limit:,}")
        return data

    def decode_result(self, raw: msgspec.Raw) -> Any:
        try:
            return self.parameters.result.decode(raw)
        except UNFIT as error:
            raise TypeError(f"the result of {self.name!r} does not fit its hint: {error}") from None
