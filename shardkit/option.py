"""An option of `pack`, declared once as a field of a dataclass, which then checks itself.

Its keyword, its flag, its key in a config file and its row in the docs all follow from that field.
"""

import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import FrozenInstanceError
from typing import Any, ClassVar, Generic, TypeVar

from shardkit.errors import UsageError

Location = str | os.PathLike[str]
Given = TypeVar("Given")  # what a caller may pass
Value = TypeVar("Value")  # and what that becomes


class Option(ABC, Generic[Given, Value]):
    """`shown` describes the default, if its value does not. None always stands for the default."""

    accepts: ClassVar[Any] = str  # `Given` at run time, without None
    expected: str  # for an error

    def __init__(self, default: Value, metavar: str, help: str, shown: str = "") -> None:
        self.default, self.metavar, self.help = default, metavar, help
        self.shown = shown or show(default, none="none")

    @abstractmethod
    def parse(self, value: object) -> Any:
        """None if it is wrong."""

    def check(self, value: object) -> Any:
        if (parsed := self.parse(value)) is None:
            raise UsageError(f"{flag(self.name)} must be {self.expected}, not {value!r}.")
        return parsed

    def __set_name__(self, owner: Any, name: str) -> None:
        self.name, self.group = name, owner.GROUP

    def __get__(self, options: object, owner: object) -> Value:
        value: Value = self.default if options is None else vars(options)[self.name]
        return value

    def __set__(self, options: object, value: Given) -> None:
        if self.name in vars(options):  # in a frozen dataclass, mypy would read back `Given`
            raise FrozenInstanceError(self.name)
        vars(options)[self.name] = self.default if value is None else self.check(value)


class IntOption(Option[Value, Value]):
    accepts = int

    def __init__(self, default: Value, low: int, high: int, help: str, shown: str = "") -> None:
        super().__init__(default, "N", help, shown)
        self._low, self._high = low, high
        self.expected = f"a whole number from {low} " + (f"to {high:,}" if high < 10**6 else "up")

    def parse(self, value: object) -> int | None:
        digits = _word(value).removesuffix(".0")
        fits = re.fullmatch(r"[0-9]{1,20}", digits) and self._low <= int(digits) <= self._high
        return int(digits) if fits else None


class BytesOption(Option[int | str, int]):
    accepts = int | str
    expected = "a size of 1KB or more, with its unit, such as 256MB"

    def parse(self, value: object) -> int | None:
        size = parse_bytes(str(value))
        return size if size and size >= 1000 else None  # "256" is a slip


class RangeOption(Option[str | Sequence[float] | None, tuple[float, float] | None]):
    accepts = str | Sequence[float]
    expected = "two numbers, the lower first, such as 0,4095"

    def parse(self, value: Any) -> tuple[float, float] | None:
        try:
            ends = value.strip("[]() ").split(",") if isinstance(value, str) else value
            low, high = map(float, ends)
        except (TypeError, ValueError, OverflowError):
            return None
        return (low, high) if 0 < high - low < math.inf else None


class SwitchOption(Option[Value, Value]):
    accepts, expected = bool, "true or false"

    def __init__(self, default: Value, help: str, shown: str = "") -> None:
        super().__init__(default, "", help, shown)
        self.has_negative = default is not False  # as in --no-shuffle

    def parse(self, value: object) -> bool | None:
        return {"true": True, "false": False}.get(_word(value))


class ChoiceOption(Option[Value, Value]):
    def __init__(self, default: Value, choices: Sequence[str], help: str, shown: str = "") -> None:
        self._choices, self.expected = choices, f"one of {', '.join(choices)}"
        super().__init__(default, "NAME", f"{help} Choices: {', '.join(choices)}.", shown)

    def parse(self, value: object) -> str | None:
        word = {"jpg": "jpeg"}.get(_word(value), _word(value))
        return word if word in self._choices else None


class TextOption(Option[str | None, str | None]):
    expected = "a text"

    def __init__(self, metavar: str, help: str, shown: str = "") -> None:
        super().__init__(None, metavar, help, shown)

    def parse(self, value: object) -> str | None:
        return _text(value)


class EncodingOption(TextOption):
    expected = "the name of an encoding, such as utf-8, cp1252 or gbk"

    def parse(self, value: object) -> str | None:
        try:
            "a".encode(name := _text(value) or "")
        except (LookupError, UnicodeError):
            return None
        return name


class PathOption(Option[Given, Value]):
    accepts, expected = Location, "a path"

    def parse(self, value: object) -> Any:
        return (text := _text(value)) and os.path.expanduser(text)


class NamesOption(PathOption[Location | Sequence[str] | None, str | tuple[str, ...] | None]):
    accepts, expected = Location | Sequence[str], "a path or a list of names"

    def parse(self, value: object) -> Any:
        if isinstance(value, list | tuple):
            return tuple(value) if value and all(isinstance(n, str) for n in value) else None
        return super().parse(value)


class PlacesOption(Option[Mapping[str, Location] | Sequence[str] | None, dict[str, str] | None]):
    """A flag that may be repeated, as NAME=WHERE."""

    accepts = Mapping[str, Location] | Sequence[str]

    def __init__(self, names: re.Pattern[str], expected: str, help: str) -> None:
        super().__init__(None, "NAME=WHERE", help)
        self._names, self.expected = names, expected

    def parse(self, value: Any) -> dict[str, str] | None:
        given = value.items() if isinstance(value, Mapping) else value
        try:
            entries: list[Any] = [given] if isinstance(given, str) else list(given)
            places = dict(each.split("=", 1) if isinstance(each, str) else each for each in entries)
            texts = {name: _text(places[name]) for name in places if self._names.fullmatch(name)}
        except (TypeError, ValueError):
            return None
        found = {name: os.path.expanduser(text) for name, text in sorted(texts.items()) if text}
        return found if len(found) == len(entries) else None


FileOption = PathOption[Location | None, str | None]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def show(value: object, none: str = "not given") -> str:
    if isinstance(value, list | tuple):
        return ",".join(str(each).removesuffix(".0") for each in value)
    words = {None: none, True: "on", False: "off"}
    return words[value] if value is None or isinstance(value, bool) else str(value)


def parse_bytes(text: str) -> int | None:
    """Read "256MB" (powers of 1,000), "1.5 GiB" (powers of 1,024) or a plain number."""
    # pydantic's ByteSize reads "1,5GB" as one byte, and takes 0.1 s to import.
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        return None
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return round(float(number) * (1024 if binary else 1000) ** power)


def _word(value: object) -> str:
    return str(value).strip().lower()


def _text(value: object) -> str | None:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    return text if isinstance(text, str) and text.strip() and "\0" not in text else None
