"""A manifest's `origin`: what a pack notes of its options and source, and how two packs differ."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from shardkit.errors import DataError, UsageError
from shardkit.imaging.convert import RESTART_MCUS
from shardkit.option import flag, show
from shardkit.packing.options import OPTIONS, PackOptions, check_values
from shardkit.sources.base import Source, digest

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


def is_from_version_0_1(origin: Mapping[str, Any]) -> bool:
    """Later packs note the interval between restart markers. Indexed tars note no options."""
    return "options" in origin and origin.get(_RESTART) is None


def note_on_version(origin: Mapping[str, Any]) -> str:
    """For a refusal whose cause may be the upgrade, and nothing that the user changed."""
    return is_from_version_0_1(origin) * (
        " If you changed nothing: shardkit 0.1 packed it, and read some sources differently. "
        "You can go on using it as it is."
    )


def spares_lossless(origin: Mapping[str, Any]) -> bool:
    """Whether JPEG and its quality are only the defaults. Version 0.1 did not note that."""
    is_usual = origin["options"].get("quality") == OPTIONS["quality"].default
    return is_usual and not is_from_version_0_1(origin) and JPEG_GIVEN not in origin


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


def _was(name: str, old: object, new: object) -> str:
    return f"{flag(name)} was {show(old)} and is now {show(new)}"
