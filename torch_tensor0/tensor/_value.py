"""Sector types and spaces are immutable values, each known by a JSON text, which is also how it is saved."""

import json
from typing import TYPE_CHECKING, Any, NoReturn, Self

from torch_tensor0.ops._caches import cached
from torch_tensor0.tensor._compiling import Portable, is_dynamo_reading, operation

FORMAT_VERSION = 1


def check_version(subject: str, state: Any) -> None:
    version = state.get("version") if isinstance(state, dict) else None
    if version != FORMAT_VERSION:
        raise ValueError(
            f"This {subject} has format version {version!r}, but this release reads version "
            f"{FORMAT_VERSION}. Upgrade torch-tensor0."
        )


class Value(Portable):
    _text: str

    @classmethod
    def _from_json(cls, content: Any) -> Self:
        raise NotImplementedError

    @classmethod
    def _of(cls, text: str) -> Self:
        return lazily_parsed(cls, text)

    @property
    def static_key(self) -> str:
        """The JSON text that identifies this value. Equal values have equal texts."""
        return self._text

    def _parts(self) -> tuple[Any, ...]:
        return (self._text,)

    def __sizeof__(self) -> int:
        """The bytes of this value, the texts of its parts, and a share of the tables of shared legs."""
        return 500 + 3 * len(self._text)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name.startswith("__") or name == "_text":
                raise AttributeError(name)
            if is_dynamo_reading():
                return _field(self, name)
            vars(self).update(vars(parsed(type(self), self._text)))
            return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"A {self._kind} is immutable, so {name} cannot be set. Make a new one.")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __getstate__(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "text": self._text}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(self._kind, state)
        vars(self).update(vars(parsed(type(self), state["text"])))


def lazily_parsed(cls: Any, text: str) -> Any:
    """The value of class ``cls`` with this text, which is parsed when another field is first asked for."""
    value = object.__new__(cls)
    object.__setattr__(value, "_text", text)
    return value


@operation
def _field(value: Value, name: str) -> Any:
    return getattr(value, name)


@cached
def parsed(cls: Any, text: str) -> Any:
    try:
        return cls._from_json(json.loads(text))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{str(text)[:200]!r} does not describe a {cls._kind}: {error}") from None
