"""Archives within a folder or a tar, joined into one tree as splits, classes or pieces."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter

from shardkit.errors import ShardkitError
from shardkit.format.tar import BLOCK
from shardkit.sources import names
from shardkit.sources.paths import open_file
from shardkit.sources.rules.folders import are_parts
from shardkit.sources.volumes import Member, Members, Tree
from shardkit.sources.volumes.folder import FolderVolume
from shardkit.sources.volumes.listing import HashIndex
from shardkit.sources.volumes.tar import GLANCE, MAX_NESTING, TarVolume, is_tar
from shardkit.sources.volumes.zip import ZipVolume

_NUMBERED = re.compile(r"\d\d$|^(part|shard|chunk|batch|images?|data)[-_.]?\d", re.IGNORECASE)


def archive_at(member: Member, encoding: str | None = None) -> TarVolume | ZipVolume:
    """The archive that a file in a folder, or a member of a plain tar, is."""
    outer = member.volume
    if isinstance(outer, FolderVolume):
        path = outer.path_of(member)
        with open_file(path) as file:
            head = file.read(BLOCK)
        is_zip = not is_tar(head) and (head[:2] == b"PK" or names.extension(path) == "zip")
        return ZipVolume(path, encoding) if is_zip else TarVolume.at(path, 0, member.size, path)
    if (
        isinstance(outer, TarVolume)
        and not outer.sequential
        and names.extension(member.name) != "zip"
    ):
        title = f"{member.name} in {outer.title}"
        return TarVolume.at(outer.path, outer.offset + member.place, member.size, title)
    raise ShardkitError(
        f"{member.name} in {outer.path} cannot be read in place: it is damaged, "
        "nested too deep, or in an archive that cannot be entered. Unpack the outer archive."
    )


def list_archive(
    member: Member, encoding: str | None, outer: Tree | None = None, depth: int = 1
) -> Tree:
    """An archive's files. If it holds no images but archives, theirs."""
    if depth > MAX_NESTING:
        raise ShardkitError(
            f"{member.name} lies in {MAX_NESTING} archives, and that is the limit of nesting. "
            "Unpack the outer archive."
        )
    if outer and member.name in outer.inner:
        tree = outer.inner[member.name]
    else:
        archive = archive_at(member, encoding)
        tree = archive.list()
        tree.files = [archive.path] if depth == 1 else []
    if HashIndex(tree.members.names()).has_repeats:
        last = {name: index for index, name in enumerate(tree.members.names())}
        tree.members = tree.members.take(last.values())
    if not any(map(names.is_image, tree.members.names())):
        inside = tree.members.named(names.is_image_archive)
        return join_archives(tree, inside, encoding, depth + 1) if inside else tree
    return tree


def join_archives(
    outer: Tree, archives: Sequence[Member], encoding: str | None, depth: int = 1
) -> Tree:
    """`outer` with each archive opened as a split, as a class, or as a piece of one folder."""
    opened = set(archives)
    rest = Members(member for member in outer.members if member not in opened)
    tree = Tree(rest, outer.folders, outer.skips, outer.files)
    archives = sorted(archives, key=attrgetter("name"))
    stems = [names.base_name(names.archive_stem(member.name)) for member in archives]
    splits = [names.any_split_in(stem) for stem in stems]
    several = len(set(splits) - {None}) > 1
    as_classes = not several and _are_classes(archives, stems, outer, encoding)
    as_splits = several or (
        not as_classes and None in splits and any(map(names.split_named, stems))
    )
    for member, stem in zip(archives, stems, strict=True):
        folder = member.name[: member.name.rfind("/") + 1]
        if as_classes and depth <= MAX_NESTING and member.name not in outer.inner:
            archive = archive_at(member)
            if isinstance(archive, TarVolume):
                name = f"{folder}{stem}/{names.UNOPENED}"
                tree.members.append(member._replace(name=name, volume=archive))
                continue
        inner = list_archive(member, encoding, outer, depth)
        if as_splits or as_classes:
            folder += f"{_split_folder(stem, stems) if as_splits else stem}/"
        mount(tree, inner, folder, stem, as_splits)
    return tree


def _split_folder(stem: str, stems: Sequence[str]) -> str:
    """`train_1` and `train_2` are pieces of one split, but `test_a` and `test_b` are two."""
    split = names.any_split_in(stem)
    alike = {
        re.sub(r"(?<!\d)(?!20\d\d\b)\d+", "", each)
        for each in stems
        if names.any_split_in(each) == split
    }
    return split if split == "train" or (split and len(alike) == 1) else stem


def _are_classes(
    archives: Sequence[Member], stems: Sequence[str], outer: Tree, encoding: str | None
) -> bool:
    """Named like classes, not numbered like pieces, and with no class folders inside the first."""
    if all(names.WORDNET_ID.fullmatch(stem) for stem in stems):
        return True
    if are_parts(stems) or (all(map(_NUMBERED.search, stems)) and max(map(len, stems)) > 2):
        return False
    first = outer.inner.get(archives[0].name)
    if first is None:
        archive = archive_at(archives[0], encoding)
        first = archive.list(GLANCE) if isinstance(archive, TarVolume) else archive.list()
    images = filter(names.is_image, first.members.names())
    flat = any("/" not in name.removeprefix(stems[0] + "/") for name in images)
    return flat and len(archives) > 1


def mount(tree: Tree, inner: Tree, folder: str, stem: str, is_split: bool) -> None:
    """Add to `tree`, under `folder`, the files of the archive called `stem`."""
    wrapper = _wrapper(inner, stem, is_split)

    def moved(name: str) -> str:
        return folder + name.removeprefix(wrapper)

    tree.members.extend(member._replace(name=moved(member.name)) for member in inner.members)
    tree.folders |= {moved(name + "/").rstrip("/") for name in inner.folders}
    tree.skips += (replace(skip, name=moved(skip.name)) for skip in inner.skips)
    tree.files += inner.files


def _wrapper(tree: Tree, stem: str, is_split: bool) -> str:
    """The folder around an archive's files that only repeats its name or its split."""
    images = {*tree.members.named(names.is_sample).folders()}
    wrapper, split = "", names.any_split_in(stem)
    for folder in os.path.commonpath([*images] or [""]).split("/"):
        same_split = is_split and split and names.any_split_in(folder) == split
        if names.is_sample(folder) or not (folder == stem or same_split):
            break
        wrapper += folder + "/"
    return wrapper
