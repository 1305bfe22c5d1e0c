"""What Ultralytics' data.yaml says besides the classes: the splits, and what the lines hold."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from shardkit.errors import ShardkitError
from shardkit.sources import names
from shardkit.sources.annotations.places import path_of_any
from shardkit.sources.base import MAX_FIELD_BYTES
from shardkit.sources.text import Text, is_remark, trim
from shardkit.sources.volumes import Member, Tree
from shardkit.sources.volumes.folder import file_member

EXTENSIONS = ("yaml", "yml")


@dataclass(frozen=True)
class YoloConfig:
    path: str = field(compare=False)
    root: str
    splits: dict[str, list[str]]  # each one's folders, or text files that list images
    keypoints: bool
    polygons: bool  # by its word, and not only for want of keypoints


def has_names(text: Text) -> bool:
    return bool(re.search(r"^names\s*:", text.lines().read(), re.MULTILINE))


def find_config(files: Iterable[Member], encoding: str | None) -> YoloConfig | None:
    """The one among these files. Several must agree."""
    texts = (
        Text(file.read(), path_of_any(file), encoding)
        for file in files
        if names.extension(file.name) in EXTENSIONS and file.size < MAX_FIELD_BYTES
    )
    found = [_parse(text) for text in texts if has_names(text)]
    if other := next((each for each in found if each != found[0]), None):
        raise ShardkitError(
            f"{found[0].path} and {other.path} describe different datasets. Give one of them as "
            "--boxes."
        )
    return found[0] if found else None


def _parse(text: Text) -> YoloConfig:
    import yaml

    try:
        values = yaml.load(text.lines().read(), yaml.BaseLoader)  # which gives text for all values
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).split())
        raise ShardkitError(f"{text.title} is not valid YAML: {problem}. Correct it.") from None
    values = values if isinstance(values, dict) else {}
    splits = {}
    for key in values.keys() & names.SPLITS.keys():
        entries = values[key] if isinstance(values[key], list) else [values[key]]
        if entries := [e for e in entries if isinstance(e, str) and e not in ("", "null", "~")]:
            splits[names.SPLITS[key]] = entries
    keypoints, polygons = "kpt_shape" in values, values.get("task") in ("segment", "obb")
    return YoloConfig(text.title, str(values.get("path", "")), splits, keypoints, polygons)


class SplitFinder:
    """Finds a config's paths in the source, though they were often written on another machine."""

    def __init__(self, config: YoloConfig, source: Tree, encoding: str | None) -> None:
        self._config, self._encoding = config, encoding
        self._images: dict[str, list[str]] = defaultdict(list)  # by their paths and their folders'
        self._lists: dict[str, Member] = {}
        for member in source.members:
            if names.extension(member.name) == "txt":
                self._lists[path_of_any(member)] = member
            elif names.is_image(member.name):
                for path in _and_above(path_of_any(member)):
                    self._images[path].append(member.name)
        self._lost: list[tuple[str, str]] = []
        here = os.path.dirname(config.path)
        tops = {member.volume.path for member in source.members}
        self._bases = [os.path.join(here, _slashed(config.root)), here, *sorted(tops)]

    def splits(self) -> dict[str, set[str]]:
        """The names of each split's images, of those splits that the source has."""
        found: dict[str, set[str]] = {}
        for split in names.split_order(self._config.splits):
            images: set[str] = set()
            for entry in self._config.splits[split]:
                images.update(named := list(self._named(entry)))
                if not (named or any(map(os.path.exists, _readings(entry, self._bases)))):
                    self._lost.append((split, entry))
            if images and images not in found.values():  # some validate on the training set
                found[split] = images
        return found

    def stop_if_lost(self) -> None:
        """For a source with images that no split has: they may be those of a wrong path."""
        wanted = [(split, entry) for split, entry in self._lost if split != "test"]
        if wanted and len({*map(tuple, self._config.splits.values())}) > 1:
            raise ShardkitError(
                f"{self._config.path} has `{wanted[0][0]}: {wanted[0][1]}`, which is not there, so "
                "the splits cannot be told apart. Correct the path, or remove the line."
            )

    def _named(self, entry: str) -> Iterator[str]:
        if names.extension(entry) != "txt":
            yield from self._at(entry, self._bases)
            return
        for path in _readings(entry, self._bases):
            if file := self._lists.get(path) or (os.path.isfile(path) and file_member(path)):
                bases = [os.path.dirname(path), *self._bases]
                for line in map(trim, Text(file.read(), path, self._encoding).checked().lines()):
                    yield from self._at(line, bases) if line and not is_remark(line) else ()
                return

    def _at(self, entry: str, bases: Sequence[str]) -> list[str]:
        return next(filter(None, map(self._images.get, _readings(entry, bases))), [])


def _readings(entry: str, bases: Sequence[str]) -> Iterator[str]:
    """As it is written, and then without more and more of its first folders.

    Its last name alone would be too little: `../valid/images` does not mean `images`.
    """
    pieces = _slashed(entry).rstrip("/").split("/")
    for start, _ in enumerate(pieces):
        if start and start == len(pieces) - 1 and names.split_in(pieces[start - 1]):
            return
        for base in bases:
            yield os.path.normpath(os.path.join(base, "/".join(pieces[start:])))


def _slashed(path: str) -> str:
    return path.replace("\\", "/")


def _and_above(path: str) -> Iterator[str]:
    yield path
    while path != (path := os.path.dirname(path)):
        yield path
