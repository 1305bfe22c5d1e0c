"""The size of each split: one for evaluation keeps more pixels than one for training.

A dataset notes its own size among its options. Where the other kind of split has another, it notes
that too: for a reader, and for a split that an append or a repair brings later.
"""

import dataclasses
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from shardkit.errors import ShardkitError, UsageError, warn
from shardkit.format.checking import raise_if_unavailable
from shardkit.format.manifest import EVALUATION, TRAINING
from shardkit.format.stored import StoredDataset
from shardkit.option import flag
from shardkit.packing.destination import Destination, Target
from shardkit.packing.options import EVAL_SIZE, PackOptions, check_values
from shardkit.packing.origin import is_from_version_0_1
from shardkit.packing.siblings import Siblings
from shardkit.sources.names import base_name, purpose_of
from shardkit.storage.urls import is_url, without_secrets

# A file, a pattern or a folder such as `images`: the folder above may name its split.
_PART_OF_A_SPLIT = re.compile(r"(?i).*[*?{\[].*|.+\.[a-z]\w*|images?|imgs?|data|shards")


class Sizing:
    """`given` are the options that the user gave. With a `target`, `options` are its model's."""

    def __init__(
        self,
        source: object,
        dest: Destination,
        options: PackOptions,
        given: Mapping[str, Any],
        target: Target | None,
    ) -> None:
        self._options, self._given, self._target = options, given, target
        names = base_name(dest.location), *_names_of(source), *_names_of(options.labels)
        self._purpose = next(filter(None, map(purpose_of, names)), None)
        self._outdated: list[str] = []  # evaluation splits that are packed as for training
        size, eval_size = options.size, options.size
        if not (target or "size" in given):
            if isinstance(source, StoredDataset) or options.pixels == "native":
                size = eval_size = 0
            elif options.overwrite or not (old := _packed_by_version_0_1(dest)):
                eval_size = EVAL_SIZE
            elif "eval_size" not in given:
                shrunk = (split for split in old if self.purpose(split) == EVALUATION)
                self._outdated = [dest.folder.child(split).location for split in shrunk]
        self._sizes: dict[str, int] = {
            TRAINING: size,
            EVALUATION: given.get("eval_size", eval_size),
        }
        # A copy of an evaluation split is as much larger than the training split as it was.
        self._inherited = source.training_size if isinstance(source, StoredDataset) else 0
        if target:
            self._follow(target)

    @property
    def training_size(self) -> int:
        return self._sizes[TRAINING]

    def purpose(self, split: str) -> str:
        split = self._named(split)
        if self._target and not split and TRAINING in self._target.model.origin:
            return EVALUATION  # whatever this source is called
        return self._told(split) or TRAINING

    def options_for(self, split: str) -> PackOptions:
        if self._target and (own := self._target.manifests.get(self._named(split))):
            return dataclasses.replace(self._options, **_size_and_format(own.options))
        return dataclasses.replace(self._options, size=self._sizes[self.purpose(split)])

    def evaluation_size(self, split: str) -> int | None:
        """Its size, if that is not the training split's."""
        size = self.options_for(split).size
        differs = self.purpose(split) == EVALUATION and size != self.training_size
        return size if differs else None

    def notes(self, split: str, siblings: Siblings) -> dict[str, Any]:
        """For a new dataset's origin. A training split that is there counts as it was packed."""
        other = TRAINING if self.purpose(split) == EVALUATION else EVALUATION
        size = self._sizes[other]
        for where, each in siblings.items() if other == TRAINING else ():
            if purpose_of(base_name(where)) == TRAINING:
                size = each.packed_size
        size = size or (self._inherited if other == TRAINING else 0)
        stands_alone = other == EVALUATION and not split
        differs = size != self.options_for(split).size
        return {other: {"size": size}} if differs and not stands_alone else {}

    def warn_of_surprises(self, splits: Collection[str]) -> None:
        if "eval_size" in self._given and not (self._target or any(map(self._told, splits))):
            warn(
                "--eval-size has no effect, as neither SOURCE nor DEST is named for a validation "
                "or test split. Name DEST so, as in out/val, or use --size."
            )
        for where in self._outdated:
            warn(
                f"{where} is from an earlier version, which shrinks pictures as for training. "
                "That changes some of a model's predictions: --overwrite keeps their pixels."
            )

    def _named(self, split: str) -> str:
        return split or (self._target.named_split if self._target else "")

    def _told(self, split: str) -> str | None:
        return purpose_of(split) if split else self._purpose

    def _follow(self, target: Target) -> None:
        """A new split is packed as the first pack would have. A size that is given must agree."""
        noted, sizes = dict[str, int](), dict[str, int]()
        for split, each in target.manifests.items():
            if not isinstance(own := each.origin.get("options"), dict):
                continue
            purpose = self.purpose(split)
            for name in self._sizes:
                if isinstance(note := each.origin.get(name), dict):
                    noted[name] = _size_and_format(note)["size"]
            sizes.setdefault(purpose, size := _size_and_format(own)["size"])
            name = "eval_size" if purpose == EVALUATION and "eval_size" in self._given else "size"
            if self._given.get(name, size) != size and target.named_split in ("", split):
                raise UsageError(
                    f"{target.dest.folder.child(split).location} was packed with other options: "
                    f"{flag(name)} was {size} and is now {self._given[name]}. Leave them out, and "
                    "the dataset's own are taken."
                )
        self._sizes |= noted | sizes
        if "eval_size" in self._given:
            self._sizes[EVALUATION] = self._given["eval_size"]


def _size_and_format(noted: Any) -> dict[str, Any]:
    values = noted if isinstance(noted, dict) else {}
    empty = {"size": None, "format": None}
    return empty | check_values({name: values.get(name) for name in empty})


def _packed_by_version_0_1(dest: Destination) -> list[str]:
    """Its splits, finished or not. It had one size for all, which the same command must keep."""
    try:
        origins = {split: each.origin for split, each in dest.datasets().items()}
        origins = (dest.workspace.job() or {}) | origins
        return [split for split, origin in origins.items() if is_from_version_0_1(origin)]
    except (ShardkitError, OSError) as error:  # the pack itself explains it
        raise_if_unavailable(error)
        return []


def _names_of(source: object) -> Iterator[str]:
    """Those that may tell its split, the likeliest first."""
    if not isinstance(source, str | os.PathLike):  # as Hugging Face and torchvision name them
        for name in ("split", "image_set"):
            if (split := getattr(source, name, None)) is not None and not callable(split):
                yield str(split)
        if isinstance(root := getattr(source, "root", None), str | os.PathLike):
            yield from _names_of(root)
        return
    path = os.fspath(source)
    path = without_secrets(path) if is_url(path) else os.path.abspath(os.path.expanduser(path))
    for name in reversed(path.rstrip("/").split("/")):
        yield name
        if not _PART_OF_A_SPLIT.fullmatch(name):
            return
