"""The options of a pack, each declared once."""

# ruff: noqa: RUF009 (an Option is a descriptor, and no shared default)

import dataclasses
import difflib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardkit.errors import UsageError
from shardkit.format.record import MAX_SIDE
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
)
from shardkit.sources.base import AnnotationOptions, InputOptions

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


def check_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values in their proper types. None stands for the default, and is left out."""
    checked = {}
    for name, value in values.items():
        if name not in OPTIONS:
            raise UsageError(f"There is no option {name!r}. {_suggest(name)}")
        if value is not None:
            checked[name] = OPTIONS[name].check(value)
    return checked


def _suggest(name: str) -> str:
    if close := difflib.get_close_matches(str(name), OPTIONS, 1):
        return f"Did you mean {close[0]!r}?"
    return f"The options are {', '.join(OPTIONS)}."
