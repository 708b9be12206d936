"""A registered function, and the translation of its arguments and result to and from JSON."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_type_hints

import msgspec

from asyncpool import Retry
from asyncpool._base.settings import UNSET, Unset
from asyncpool.distributed import wire
from asyncpool.distributed.errors import RemoteError

Decoder = msgspec.json.Decoder[Any]
_UNENCODABLE = (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError)


@dataclass(frozen=True)
class Codecs:
    positional: list[Decoder]
    required: int
    rest: Decoder | None
    result: Decoder


@dataclass(frozen=True)
class Task:
    name: str
    fn: Callable[..., Awaitable[Any]]
    lane: str | None = None
    timeout: float | Unset | None = UNSET
    retry: Retry | Unset | None = UNSET

    @cached_property
    def codecs(self) -> Codecs:
        """Built late, since a hint may name a class that is defined further down its module."""
        try:
            hints = get_type_hints(self.fn, include_extras=True)
            decoders = {name: msgspec.json.Decoder(hint) for name, hint in hints.items()}
        except (NameError, TypeError) as error:
            raise TypeError(f"cannot use the type hints of task {self.name!r}: {error}") from error
        anything = msgspec.json.Decoder()
        positional, required, rest = [], 0, None
        for name, parameter in inspect.signature(self.fn).parameters.items():
            needed = parameter.default is parameter.empty
            if parameter.kind is parameter.VAR_POSITIONAL:
                rest = decoders.get(name, anything)
            elif parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
                positional.append(decoders.get(name, anything))
                required += needed
            elif parameter.kind is parameter.KEYWORD_ONLY and needed:
                raise TypeError(f"task {self.name!r} is called by position: {name} needs a default")
        return Codecs(positional, required, rest, decoders.get("return", anything))

    def encode_args(self, args: Sequence[object]) -> list[msgspec.Raw]:
        """Also decodes them, so that what a worker would refuse is refused here."""
        try:
            encoded = [msgspec.Raw(msgspec.json.encode(arg)) for arg in args]
        except _UNENCODABLE as error:
            raise TypeError(f"cannot encode the arguments of {self.name!r}: {error}") from None
        self.decode_args(encoded)
        return encoded

    def decode_args(self, encoded: Sequence[msgspec.Raw]) -> list[Any]:
        codecs, args = self.codecs, []
        if len(encoded) < codecs.required:
            raise TypeError(
                f"{self.name!r} needs {codecs.required} argument(s), not {len(encoded)}"
            )
        for index, raw in enumerate(encoded):
            decoder = codecs.positional[index] if index < len(codecs.positional) else codecs.rest
            if decoder is None:
                raise TypeError(f"{self.name!r} takes {index} argument(s), not {len(encoded)}")
            try:
                args.append(decoder.decode(raw))
            except msgspec.MsgspecError as error:
                raise TypeError(f"argument {index + 1} of {self.name!r}: {error}") from None
        return args

    def encode_result(self, value: object, limit: int) -> bytes:
        try:
            raw = msgspec.json.encode(value)
            self.codecs.result.decode(raw)
        except _UNENCODABLE as error:
            raise wire.Verdict("BadResult", f"cannot store what it returned: {error}") from None
        data = msgspec.json.encode(wire.Result(1, self.name, msgspec.Raw(raw)))
        if len(data) > limit:
            raise wire.Verdict("ResultTooLarge", f"{len(data):,} bytes; the limit is {limit:,}")
        return data


def encode_failure(task: str, error: BaseException, limit: int) -> bytes:
    return msgspec.json.encode(wire.Result(1, task[:256], error=wire.describe(error, limit)))


def decode_result(data: bytes, tasks: dict[str, Task]) -> Any:
    """A stored result's value. Raises its failure instead, if that is what it holds."""
    result = msgspec.json.decode(data, type=wire.Result)
    if (error := result.error) is not None:
        raise RemoteError(error.type, error.message, error.traceback)
    task = tasks.get(result.task)
    return task.codecs.result.decode(result.value) if task else msgspec.json.decode(result.value)
