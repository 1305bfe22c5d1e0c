"""The `configs` of a Hugging Face README, which say what each file of a repository belongs to."""

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from shardkit.errors import ShardkitError
from shardkit.sources.names import any_split_in
from shardkit.sources.paths import RemotePath, read_if_there
from shardkit.sources.volumes import Member, Members, Tree
from shardkit.sources.volumes.folder import path_of

_NAME = "README.md"
_LONGEST = 8 << 20
_LEVELS_UP = 3  # from data/CONFIG/SPLIT
_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---\s*\n(.*?)\n---", re.DOTALL)


def declared_splits(files: Sequence[Member], tree: Tree) -> list[str] | None:
    """Each file's split, or None if no README speaks of these files."""
    paths = list(map(path_of, files))
    inside = [path_of(member) for member in tree.members.named(_NAME.__eq__)]
    for card in inside or _cards_above(paths[0]):
        start = len(card) - len(_NAME)
        if not all(path.startswith(card[:start]) for path in paths):
            continue
        listed = [path[start:] for path in paths]
        configs = {
            name: splits
            for name, patterns in _configs(card)
            if any(splits := [_split_of(file, patterns) for file in listed])
        }
        if len(configs) == 1 and _names_say_more(next(iter(configs.values())), listed):
            return None
        if configs:
            return _only_config(configs, listed, card, is_whole=bool(inside))
    return None


def refuse_declared_splits(images: Members, others: Members, location: str) -> None:
    """For a folder of images that would be packed as one."""
    for card in others.named(_NAME.__eq__):
        found: dict[tuple[str, ...], str] = {}
        for name, patterns in _configs(path_of(card)):
            if any(splits := tuple(_split_of(image, patterns) for image in images.names())):
                found[splits] = f"{name} has {', '.join(sorted(set(splits) - {''}))}"
        if len(found) > 1 or any(len(set(splits) - {""}) > 1 for splits in found):
            raise ShardkitError(
                f"{location}/{_NAME} divides the images: {'; '.join(found.values())}. Pack each "
                "one's folder by itself, or pass --split-column none to pack all together."
            )


def _names_say_more(declared: list[str], files: list[str]) -> bool:
    """As where the README has only `train`, and leaves out or takes in files named `test`."""
    named = list(map(any_split_in, files))
    left_out = {name for name, split in zip(named, declared, strict=True) if not split}
    taken = {name for name, split in zip(named, declared, strict=True) if split}
    more = left_out or len(set(declared)) == 1 < len(taken)
    return bool(more) and None not in named and left_out.isdisjoint(taken)


def _only_config(
    configs: dict[str, list[str]], files: list[str], card: str, is_whole: bool
) -> list[str]:
    """A part of a repository may be meant as the one configuration that has all its files."""
    different = {tuple(splits): name for name, splits in configs.items()}
    complete = [splits for splits in different if all(splits)]
    if len(complete) == 1 and (len(different) == 1 or not is_whole):
        return list(complete[0])
    splits, name = next(iter(different.items()))
    if len(different) > 1:
        example = next(file for file, split in zip(files, splits, strict=True) if split)
        problem = f"has several configurations: {', '.join(configs)}. {name!r} has {example}"
    else:
        problem = f"puts {files[splits.index('')]} in no split"
    raise ShardkitError(
        f"{card} {problem}. Pack the files of one configuration, by their folder or by a quoted "
        "pattern."
    )


def _cards_above(path: str) -> Iterator[str]:
    for _ in range(0 if isinstance(path, RemotePath) else _LEVELS_UP + 1):
        path = os.path.dirname(path)
        if os.access(card := os.path.join(path, _NAME), os.R_OK):
            yield card


def _configs(card: str) -> list[tuple[str, list[tuple[str, str]]]]:
    """Each one's name, and its patterns with their splits."""
    front = _FRONT_MATTER.match(read_if_there(card, _LONGEST) or b"")
    if not front or not re.search(rb"^configs:", front[1], re.MULTILINE):
        return []
    import yaml

    try:
        return [
            (str(config.get("config_name", "default")), list(_patterns(config)))
            for config in yaml.load(front[1], yaml.BaseLoader)["configs"]
            if isinstance(config, dict)  # an older form only names them
        ]
    except (yaml.YAMLError, LookupError, TypeError, RecursionError):
        raise ShardkitError(
            f"The configs at the top of {card} cannot be read, so the splits are not known. "
            "Correct them, or rename that file."
        ) from None


def _patterns(config: Any) -> Iterator[tuple[str, str]]:
    entries = config.get("data_files", [])
    if isinstance(entries, dict):
        entries = [{"split": split, "path": paths} for split, paths in entries.items()]
    for entry in entries if isinstance(entries, list) else [entries]:
        split, paths = (
            ("train", entry) if isinstance(entry, str) else (entry["split"], entry["path"])
        )
        for path in paths if isinstance(paths, list) else [paths]:
            yield str(split), os.path.normpath(os.path.join(config.get("data_dir", ""), path))


def _split_of(file: str, patterns: Sequence[tuple[str, str]]) -> str:
    def fits(pattern: str) -> bool:
        if "**" in pattern:
            return fnmatchcase(file, pattern.replace("**/", "*"))
        return file.count("/") == pattern.count("/") and fnmatchcase(file, pattern)

    return next((split for split, pattern in patterns if fits(pattern)), "")
