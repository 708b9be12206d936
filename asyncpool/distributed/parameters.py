"""Matches a job's arguments to its task's parameters, and so to their type hints."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, Final

import msgspec

from asyncpool._base.functions import is_ours
from asyncpool._storage.codec import UNFIT, Codec
from asyncpool._storage.hints import resolve, signature_of
from asyncpool._storage.values import Change

Place = int | str  # of an argument: its index, or its keyword
Fit = dict[Place, Codec]
UNHINTED: Final = Codec(Any)


class Parameters:
    """Everything here raises `TypeError` for arguments that the task cannot take."""

    def __init__(self, task: str, fn: Callable[..., object]) -> None:
        self._task = task
        self._fn = fn
        self._signature = signature_of(fn)
        self._codecs: dict[str, Codec] = {}
        self._fits = lru_cache(64)(self._best_fits)

    @cached_property
    def result(self) -> Codec:
        codec = self._codec(self._signature.return_annotation, "its result")
        if codec.obstacle is not None:
            raise TypeError(
                f"task {self._task!r} cannot return {codec.obstacle}, which JSON cannot hold: "
                "return plain data, and say so in its hint"
            )
        return codec

    def has(self, name: str) -> bool:
        return name in self._signature.parameters

    def encode(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[list[msgspec.Raw], dict[str, msgspec.Raw]]:
        """Also decodes them, so that what a worker would not get as it was sent is refused."""
        return self._convert(self._encode, args, kwargs)

    def decode(
        self, args: Sequence[msgspec.Raw], kwargs: Mapping[str, msgspec.Raw]
    ) -> tuple[list[Any], dict[str, Any]]:
        return self._convert(self._decode, args, kwargs)

    def _convert(
        self,
        convert: Callable[[Place, Codec, Any], Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> tuple[list[Any], dict[str, Any]]:
        """By the first of the best fits that works."""
        for fit in (fits := self._fits(len(args), tuple(kwargs))):
            positional, named = [], {}
            try:
                for index, value in enumerate(args):
                    positional.append(convert(index, fit[index], value))
                for name, value in kwargs.items():
                    named[name] = convert(name, fit[name], value)
                break
            except TypeError:
                if fit is fits[-1]:
                    raise
        return positional, named

    def _encode(self, place: Place, codec: Codec, value: object) -> msgspec.Raw:
        try:
            data = msgspec.Raw(codec.encode(value))
        except UNFIT as error:
            raise TypeError(f"cannot encode {self._name(place)}: {error}") from None
        if change := codec.first_change(value, self._decode(place, codec, data)):
            why = _explain(change, codec.is_hinted)
            raise TypeError(f"{self._name(place)} would not arrive as it was sent: {why}")
        return data

    def _decode(self, place: Place, codec: Codec, data: msgspec.Raw) -> Any:
        try:
            value = codec.decode(data)
            dropped = codec.dropped_field(data, value)
        except UNFIT as error:
            raise TypeError(f"{self._name(place)}: {error}") from None
        if dropped is not None:
            raise TypeError(f"{self._name(place)}: its type hint has no field {dropped!r}")
        return value

    def _name(self, place: Place) -> str:
        return f"argument {place + 1 if isinstance(place, int) else repr(place)} of {self._task!r}"

    def _best_fits(self, count: int, keywords: tuple[str, ...]) -> list[Fit]:
        """A decorator may supply arguments, so go by where the given ones meet usable hints."""
        try:
            plain = self._fit(self._signature, count, keywords)
        except TypeError as error:
            problem, fits = TypeError(f"cannot call {self._task!r} so: {error}"), []
        else:
            if not any(codec.obstacle for codec in plain.values()):
                return [plain]
            fits = [plain]
        for signature in self._as_decorated():
            try:
                fits.append(self._fit(signature, count, keywords))
            except TypeError:
                continue
        if not fits:
            raise problem
        best = max(map(_score, fits))
        return [fit for fit in fits if _score(fit) == best]

    def _as_decorated(self) -> Iterator[inspect.Signature]:
        """How the task may be called, if a decorator other than `in_thread` and its kin has it."""
        outer = inspect.unwrap(self._fn, stop=lambda fn: not is_ours(fn))
        if not hasattr(outer, "__wrapped__"):
            return
        own = list(self._signature.parameters.values())
        optional = [p if _is_variadic(p) else p.replace(default=None) for p in own]
        for supplied in range(len(own) + 1):
            yield inspect.Signature(optional[supplied:])
            if supplied == len(own) or own[supplied].default is not inspect.Parameter.empty:
                break
        signature = signature_of(outer, follow_wrapped=False)
        if not any(map(_is_variadic, signature.parameters.values())):
            yield signature

    def _fit(self, signature: inspect.Signature, count: int, keywords: tuple[str, ...]) -> Fit:
        bound = signature.bind(*range(count), **{keyword: keyword for keyword in keywords})
        fit: Fit = {}
        for name, places in bound.arguments.items():
            parameter = signature.parameters[name]
            if name not in self._codecs:
                self._codecs[name] = self._codec(parameter.annotation, f"parameter {name!r}")
            fit |= dict.fromkeys(
                places if _is_variadic(parameter) else [places], self._codecs[name]
            )
        return fit

    def _codec(self, annotation: Any, of_what: str) -> Codec:
        if (hint := resolve(annotation, self._fn)) is Any:
            return UNHINTED
        try:
            return Codec(hint)
        except NameError:  # in one of its fields
            return UNHINTED
        except TypeError as error:
            raise TypeError(
                f"task {self._task!r} has a type hint for {of_what} that JSON cannot meet: {error}"
            ) from None


def _explain(change: Change, is_hinted: bool) -> str:
    """It quotes no value, which may be a secret."""
    kind, other = type(change.sent), type(change.arrived)
    what = f"the {kind.__name__}" + (f" in the field {change.field!r}" if change.field else "")
    if kind is not other:
        advice = "Make it match its hint exactly" if is_hinted else "Give it a type hint"
        return f"{what} would arrive as {other.__name__}. {advice}"
    if kind is datetime:
        return f"{what} would lose its zone. Give it a ZoneInfo, or an offset in whole minutes"
    return f"{what} would change, as what is hidden, excluded or altered by a validator does"


def _score(fit: Fit) -> tuple[int, int]:
    return sum(not c.obstacle for c in fit.values()), sum(c.is_hinted for c in fit.values())


def _is_variadic(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
