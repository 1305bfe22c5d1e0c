"""The options of a pack: declared, noted in the manifest, and compared with the last pack's."""

# ruff: noqa: RUF009 (an Option is a descriptor, and no shared default)

import dataclasses
import difflib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardkit.errors import DataError, UsageError
from shardkit.format.record import MAX_SIDE
from shardkit.imaging.convert import RESTART_MCUS
from shardkit.imaging.resize import INTERPOLATIONS
from shardkit.option import (
    BytesOption,
    ChoiceOption,
    IntOption,
    Option,
    RangeOption,
    SwitchOption,
    TextOption,
    flag,
    show,
)
from shardkit.sources.base import AnnotationOptions, InputOptions, Source, digest

EVAL_SIZE = 1024


@dataclass(kw_only=True)
class ImageOptions:
    GROUP = "Images"

    size: IntOption[int] = IntOption(
        256, 0, MAX_SIDE, "Shrink the short side to this length. 0 keeps the original size."
    )
    eval_size: IntOption[int | None] = IntOption(
        None,
        0,
        MAX_SIDE,
        "The size for validation and test splits.",
        f"{EVAL_SIZE}, or --size if given",
    )
    format: ChoiceOption[str | None] = ChoiceOption(
        None,
        ("jpeg", "png", "webp"),
        "How images are stored.",
        "jpeg, or png for lossless sources",
    )
    quality: IntOption[int] = IntOption(90, 1, 100, "JPEG and WebP quality, from 1 to 100.")
    interpolation: ChoiceOption[str] = ChoiceOption(
        "bicubic", INTERPOLATIONS, "The resize filter. All but nearest are antialiased."
    )
    pixels: ChoiceOption[str] = ChoiceOption(
        "rgb",
        ("rgb", "native"),
        "native keeps every band and the bit depth, and resizes only with --size.",
    )
    band_axis: ChoiceOption[str | None] = ChoiceOption(
        None, ("first", "last"), "Where an array has its bands, if its shape is ambiguous."
    )
    range: RangeOption = RangeOption(
        None,
        "LOW,HIGH",
        "The values that become black and white, in images of more than 8 bits.",
        "0,65535 for integers; 0,1 for floats",
    )


@dataclass(kw_only=True)
class ShardOptions:
    GROUP = "Shards"

    shard_size: BytesOption = BytesOption(
        256_000_000,
        "SIZE",
        "The approximate maximum size of a shard, such as 1GB or 512MiB.",
        "256MB",
    )
    shuffle: SwitchOption[bool] = SwitchOption(
        True, "Shuffle across all shards, or keep the source's order."
    )
    seed: IntOption[int] = IntOption(0, 0, 2**64 - 1, "The seed of the shuffle.")


@dataclass(kw_only=True)
class RunOptions:
    GROUP = "Running"

    append: SwitchOption[bool] = SwitchOption(False, "Add the samples that DEST does not have yet.")
    overwrite: SwitchOption[bool] = SwitchOption(
        False, "Replace the dataset or unfinished pack in DEST."
    )
    repair: SwitchOption[bool] = SwitchOption(
        False, "Rebuild the corrupt or missing files of DEST."
    )
    dry_run: SwitchOption[bool] = SwitchOption(
        False, "Show what would be packed, and write nothing."
    )
    max_errors: IntOption[int | None] = IntOption(
        None,
        0,
        2**63,
        "How many bad files a split may have.",
        "1% to 5%, by the split's size",
    )
    workers: IntOption[int | None] = IntOption(
        None,
        0,
        10**6,
        "The number of Ray workers. 0 packs in one process, without Ray.",
        "all cores, or 0 for a small source",
    )
    ray_address: TextOption = TextOption("ADDRESS", "Run on this Ray cluster.")
    parallel_reads: SwitchOption[bool | None] = SwitchOption(
        None,
        "Let every worker read the source. This suits network storage, but not a hard disk.",
        "on for a cluster",
    )

    def __post_init__(self) -> None:
        modes = [flag(name) for name in ("append", "overwrite", "repair") if getattr(self, name)]
        if len(modes) > 1:
            raise UsageError(f"{modes[0]} and {modes[1]} exclude each other. Choose one.")
        if self.ray_address and self.workers == 0:
            raise UsageError("--workers 0 runs without Ray, so it cannot go with --ray-address.")

    @property
    def workers_read(self) -> bool:
        """Whether all workers may read at once, which turns a hard disk's streaming to seeking."""
        return self.ray_address is not None if self.parallel_reads is None else self.parallel_reads


@dataclass(kw_only=True)
class PackOptions(RunOptions, AnnotationOptions, InputOptions, ShardOptions, ImageOptions):
    """All of them. A dataclass lists the fields of its last base first."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("format", "range"):
            if self.pixels == "native" and getattr(self, name):
                raise UsageError(
                    f"{flag(name)} is for 8-bit pictures, and --pixels native keeps each value as "
                    "it is. Choose one."
                )


OPTIONS: dict[str, Option[Any, Any]] = {
    each.name: inspect.getattr_static(PackOptions, each.name)
    for each in dataclasses.fields(PackOptions)
}

# The options that decide the bytes. `--classes` and `--labels` count by their contents.
_NOTED = ("size", "quality", "interpolation", "shard_size", "seed", "shuffle")
_NOTED_OF_SOURCE = ("image_column", "label_column")
_KINDS_NEVER_DETECTED = ("classes", "flat", "lmdb-rgb", "lmdb-bgr")
_NOTED_IF_GIVEN = ("band_axis", "drawn_on", "pixels", "range", "split_column")
LABELS_GIVEN = "labels_given"  # so an append must have them too
JPEG_GIVEN = "jpeg_given"  # so lossless sources are compressed like the rest
_RESTART = "restart_mcus"  # it decides the bytes too, but is no option: each dataset keeps its own
DEEP_PICTURES = "deep_pictures"  # how many were scaled by their type's range, and filled it
REENCODED_PICTURES = "reencoded_pictures"  # how many were encoded anew without being resized
_RANGES_OF_TYPES = (0, 1), (0, 65_535)


def check_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values in their proper types. None stands for the default, and is left out."""
    checked = {}
    for name, value in values.items():
        if name not in OPTIONS:
            raise UsageError(f"There is no option {name!r}. {_suggest(name)}")
        if value is not None:
            checked[name] = OPTIONS[name].check(value)
    return checked


def origin_of(split: str, source: Source, kind: str, options: PackOptions) -> dict[str, Any]:
    """What a dataset is made from. Without times or paths, so that two packs are the same bytes."""
    chosen = {name: getattr(options, name) for name in _NOTED + _NOTED_OF_SOURCE}
    chosen |= _given(options)
    format = None if options.pixels == "native" else options.format or source.default_format
    return {
        "options": {"format": format, **chosen, "kind": kind},
        _RESTART: RESTART_MCUS,
        "split": split,
        "source": source.fingerprint,
        "class_list": digest(source.classes or ()),
        **({"box_class_list": digest(source.box_classes)} if source.box_classes else {}),
        **({LABELS_GIVEN: True} if options.labels else {}),
    }


def restart_mcus_of(origin: Mapping[str, Any]) -> int | None:
    """None, for a marker after each row, where the origin does not say."""
    mcus = origin.get(_RESTART)
    if mcus is not None and not (type(mcus) is int and 0 < mcus < 2**16):
        raise DataError(f"The dataset's {_RESTART!r} is impossible. Pack again with --overwrite.")
    return mcus


def spares_lossless(origin: Mapping[str, Any]) -> bool:
    """Whether JPEG and its quality are only the defaults. The release's datasets do not tell."""
    is_usual = origin["options"].get("quality") == OPTIONS["quality"].default
    return is_usual and _RESTART in origin and JPEG_GIVEN not in origin


def count_in(origin: Mapping[str, Any], name: str) -> int:
    return count if type(count := origin.get(name)) is int else 0


def with_markers_of(model: Mapping[str, Any], origin: Mapping[str, Any]) -> dict[str, Any]:
    """`origin`, with the interval between restart markers that the origin `model` has."""
    merged = {**origin, _RESTART: restart_mcus_of(model)}
    return {name: value for name, value in merged.items() if value is not None}


def with_late_options(origin: Mapping[str, Any], options: PackOptions) -> dict[str, Any]:
    """`origin`, with the options that only an append's samples turned out to need."""
    return {**origin, "options": origin["options"] | _given(options)}


def _given(options: PackOptions) -> dict[str, Any]:
    """As JSON gives them back."""
    values = {name: getattr(options, name) for name in _NOTED_IF_GIVEN}
    values = {name: v for name, v in values.items() if v and v != OPTIONS[name].default}
    return {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}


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
    # Another source may have other columns, and "none" says that it has no such column. Sizes
    # differ by split, so `Sizing` compares those.
    differences = [
        _was(name, value, given[name])
        for name, value in own.items()
        if given.get(name, value) not in (value, "none") and name != "size"
    ]
    if count_in(origin, DEEP_PICTURES) and (own | given).get("range") not in (
        None,
        *_RANGES_OF_TYPES,
    ):
        differences.append(_was("range", None, given.get("range")))
    if differences:
        raise UsageError(
            f"{where} was packed with other options: {'; '.join(differences)}. Leave them out, and "
            "the dataset's own are taken."
        )
    if (kind := origin["options"].get("kind")) in _KINDS_NEVER_DETECTED:
        own["kind"] = kind
    given.pop("size", None)
    return PackOptions(**own | given)


def _noted_options(origin: Mapping[str, Any]) -> dict[str, Any]:
    names = ("format", *_NOTED, *_NOTED_OF_SOURCE, *_NOTED_IF_GIVEN)
    return {"pixels": "rgb"} | check_values({name: origin["options"].get(name) for name in names})


def _suggest(name: str) -> str:
    if close := difflib.get_close_matches(str(name), OPTIONS, 1):
        return f"Did you mean {close[0]!r}?"
    return f"The options are {', '.join(OPTIONS)}."


def _was(name: str, old: object, new: object) -> str:
    return f"{flag(name)} was {show(old)} and is now {show(new)}"
