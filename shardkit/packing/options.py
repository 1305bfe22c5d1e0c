"""The options of a pack: checked once, noted in the manifest, and compared with the last pack's."""

import dataclasses
import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardkit.errors import DataError, UsageError
from shardkit.format.record import MAX_SIDE
from shardkit.imaging.encode import RESTART_MCUS
from shardkit.imaging.resize import INTERPOLATIONS
from shardkit.sources.base import Source, digest

FORMATS = ("jpeg", "png", "webp")
PATH_OPTIONS = ("classes", "labels", "masks", "boxes", "box_classes")


@dataclass(frozen=True)
class PackOptions:
    """Each is a flag of `shardkit pack`. docs/packing.md describes them."""

    size: int = 256
    quality: int = 90
    format: str | None = None  # None leaves it to the source: JPEG, or PNG for raw pixels
    interpolation: str = "bicubic"
    shard_size: int = 256_000_000
    seed: int = 0
    shuffle: bool = True

    kind: str | None = None
    classes: str | None = None
    labels: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    encoding: str | None = None
    masks: str | None = None
    boxes: str | None = None
    box_classes: str | tuple[str, ...] | None = None
    drawn_on: str | None = None

    max_errors: int | None = None
    workers: int | None = None
    ray_address: str | None = None
    parallel_reads: bool | None = None
    append: bool = False
    overwrite: bool = False
    repair: bool = False
    dry_run: bool = False

    @property
    def workers_read(self) -> bool:
        """Whether all workers may read at once, which turns a hard disk's streaming to seeking."""
        return self.ray_address is not None if self.parallel_reads is None else self.parallel_reads


NAMES = tuple(field.name for field in dataclasses.fields(PackOptions))

_RANGES = {
    "size": (0, MAX_SIDE),
    "quality": (1, 100),
    "seed": (0, 2**64 - 1),
    "max_errors": (0, 2**63),
    "workers": (0, 1_000_000),
}
_CHOICES = {"format": FORMATS, "interpolation": INTERPOLATIONS, "drawn_on": ("raw", "upright")}
_SWITCHES = ("shuffle", "parallel_reads", "append", "overwrite", "repair", "dry_run")
# The options that decide the bytes. `--classes` and `--labels` count by their contents.
_NOTED = ("size", "quality", "interpolation", "shard_size", "seed", "shuffle")
_NOTED_OF_SOURCE = ("image_column", "label_column")
_KINDS_NEVER_DETECTED = ("classes", "flat", "lmdb-rgb", "lmdb-bgr")
_NOTED_IF_GIVEN = ("drawn_on",)
_RESTART = "restart_mcus"  # it decides the bytes too, but is no option: each dataset keeps its own


def make_options(values: Mapping[str, Any]) -> PackOptions:
    options = PackOptions(**check_values(values))
    modes = [flag(name) for name in ("append", "overwrite", "repair") if getattr(options, name)]
    if len(modes) > 1:
        raise UsageError(f"{modes[0]} and {modes[1]} exclude each other. Choose one.")
    if options.ray_address and options.workers == 0:
        raise UsageError("--workers 0 runs without Ray, so it cannot go with --ray-address.")
    return options


def check_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values in their proper types. None stands for the default, and is left out."""
    checked = {}
    for name, value in values.items():
        if name not in NAMES:
            raise UsageError(f"There is no option {name!r}. {_suggest(name)}")
        if value is not None:
            checked[name] = _check(name, value)
    return checked


def origin_of(split: str, source: Source, kind: str, options: PackOptions) -> dict[str, Any]:
    """What a dataset is made from. Without times or paths, so that two packs are the same bytes."""
    chosen = {name: getattr(options, name) for name in _NOTED + _NOTED_OF_SOURCE}
    chosen |= {name: value for name in _NOTED_IF_GIVEN if (value := getattr(options, name))}
    return {
        "options": {"format": options.format or source.default_format, **chosen, "kind": kind},
        _RESTART: RESTART_MCUS,
        "split": split,
        "source": source.fingerprint,
        "class_list": digest(source.classes or ()),
    } | ({"box_class_list": digest(source.box_classes)} if source.box_classes else {})


def restart_mcus_of(origin: Mapping[str, Any]) -> int | None:
    """None, for a marker after each row, where the origin does not say."""
    mcus = origin.get(_RESTART)
    if mcus is not None and not (type(mcus) is int and 0 < mcus < 2**16):
        raise DataError(f"The dataset's {_RESTART!r} is impossible. Pack again with --overwrite.")
    return mcus


def with_options_of(origin: Mapping[str, Any], options: PackOptions) -> PackOptions:
    """`options`, with those that the dataset notes in their place."""
    return dataclasses.replace(options, **_noted_options(origin))


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """How the origin `new` differs from `old`: a clause for each option, and for "source"."""
    before = old["options"] if isinstance(old.get("options"), dict) else {}
    dropped = [name for name in _NOTED_IF_GIVEN if name not in new["options"]]
    found = {
        name: _was(name, before.get(name), value)
        for name, value in (new["options"] | dict.fromkeys(dropped)).items()
        if before.get(name) != value
    }
    if old.get("source") != new["source"]:
        found["source"] = "the source has changed (its names, sizes or labels differ)"
    elif old.get("stamp") != new.get("stamp"):
        found["source"] = "the source has changed (files in it were modified)"
    if old.get("class_list") != new["class_list"]:
        found["classes"] = "the class list (--classes) has changed"
    if old.get("box_class_list") != new.get("box_class_list"):
        found["box_classes"] = "the boxes' class list (--box-classes) has changed"
    return found


def with_own_options(
    given: Mapping[str, Any], origin: Mapping[str, Any], where: str
) -> PackOptions:
    """For an append or a repair: the dataset's options, where the `given` ones do not differ."""
    if not isinstance(origin.get("options"), dict):
        raise UsageError(
            f"{where} was indexed and not packed, so it cannot be appended to or repaired. Pack "
            "new samples apart, and join the two with `+`."
        )
    own, given = _noted_options(origin), check_values(given)
    # Another source may have other columns, and "none" says that it has no such column.
    differences = [
        _was(name, value, given[name])
        for name, value in own.items()
        if given.get(name, value) not in (value, "none")
    ]
    if differences:
        raise UsageError(
            f"{where} was packed with other options: {'; '.join(differences)}. Leave them out, and "
            "the dataset's own are taken."
        )
    if (kind := origin["options"].get("kind")) in _KINDS_NEVER_DETECTED:
        own["kind"] = kind
    return make_options(own | given)


def _noted_options(origin: Mapping[str, Any]) -> dict[str, Any]:
    names = ("format", *_NOTED, *_NOTED_OF_SOURCE, *_NOTED_IF_GIVEN)
    return check_values({name: origin["options"].get(name) for name in names})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_bytes(text: str) -> int | None:
    """Read "256MB" (powers of 1,000), "1.5 GiB" (powers of 1,024) or a plain number."""
    # pydantic's ByteSize reads "1,5GB" as one byte, and takes 0.1 s to import.
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        return None
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return round(float(number) * (1024 if binary else 1000) ** power)


def _check(name: str, value: Any) -> Any:
    def wrong(expected: str) -> UsageError:
        return UsageError(f"{flag(name)} must be {expected}, not {value!r}.")

    if name == "box_classes" and isinstance(value, list | tuple):
        if not value or not all(isinstance(each, str) for each in value):
            raise wrong("a path or a list of names")
        return tuple(value)
    text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    word = text.strip().lower()
    if name in _RANGES:
        (low, high), word = _RANGES[name], word.removesuffix(".0")
        if not re.fullmatch(r"[0-9]{1,20}", word) or not low <= int(word) <= high:
            span = f"from {low} to {high:,}" if high <= MAX_SIDE else f"from {low} up"
            raise wrong(f"a whole number {span}")
        return int(word)
    if name in _CHOICES:
        word = "jpeg" if word == "jpg" else word
        if word not in _CHOICES[name]:
            raise wrong("one of " + ", ".join(_CHOICES[name]))
        return word
    if name in _SWITCHES:
        if word not in ("true", "false"):
            raise wrong("true or false")
        return word == "true"
    if name == "shard_size":
        size = parse_bytes(word)
        if size is None or size < 1000:  # "256" is a slip, and would give a shard for each sample
            raise wrong("a size of 1KB or more, with its unit, such as 256MB")
        return size
    if not isinstance(value, str | os.PathLike) or not word or "\0" in word:
        raise wrong("a path" if name in PATH_OPTIONS else "a text")
    if name == "encoding":
        try:
            "a".encode(text)
        except (LookupError, UnicodeError):
            raise wrong("the name of an encoding, such as utf-8, cp1252 or gbk") from None
    return os.path.expanduser(text) if name in PATH_OPTIONS else text


def _suggest(name: str) -> str:
    if close := difflib.get_close_matches(str(name), NAMES, 1):
        return f"Did you mean {close[0]!r}?"
    return f"The options are {', '.join(NAMES)}."


def _was(name: str, old: object, new: object) -> str:
    return f"{flag(name)} was {_show(old)} and is now {_show(new)}"


def _show(value: object) -> str:
    words = {None: "not given", True: "on", False: "off"}
    return words[value] if value is None or isinstance(value, bool) else str(value)
