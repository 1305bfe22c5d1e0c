"""The files that `--masks`, `--paired` or `--boxes` means: on a disk, or inside the source."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from shardkit.errors import UsageError
from shardkit.sources import names
from shardkit.sources.volumes import Member, Tree
from shardkit.sources.volumes.folder import FolderVolume, file_member, list_folder, matching
from shardkit.sources.volumes.nested import list_archive


@dataclass(frozen=True)
class Place:
    title: str  # as the user gave it
    files: list[Member]
    around: list[Member]  # files near them, of which one may name the classes


def is_on_disk(path: str) -> bool:
    return os.path.exists(path) or bool(matching(path))


def find_place(
    path: str, flag: str, source: Tree, exclude: str | None, encoding: str | None
) -> Place:
    """A folder, an archive, a file or a pattern. If it is not on the disk, it is in the source."""
    if os.path.isdir(path):
        files = list(list_folder(path, exclude).members)
        return Place(path, files, _files_above(path))
    if os.path.isfile(path) and names.is_archive(path):
        files = list(list_archive(file_member(path), encoding).members)
        return Place(path, files, [file for file in files if file.name.count("/") < 2])
    if os.path.isfile(path):
        return Place(path, [file_member(path)], _files_above(os.path.dirname(path)))
    if found := list(filter(os.path.isfile, matching(path))):
        root = os.path.commonpath([os.path.dirname(os.path.abspath(each)) for each in found])
        volume = FolderVolume(root)
        files = [volume.member(os.path.relpath(each, root)) for each in found]
        return Place(path, files, _files_above(root))
    inside = re.sub(r".*\.(zip|tar|tgz|gz|bz2|xz)/", "", path).removeprefix("./").strip("/")
    pattern = fnmatch.translate(inside.replace("**/", "*"))
    fits = re.compile(rf"(.*/)?{pattern}|(.*/)?{re.escape(inside)}/", re.DOTALL).match
    if not (files := [member for member in source.members if fits(member.name)]):
        raise UsageError(
            f"There is no {path} for {flag}, on the disk or in the source. Give a folder, an "
            "archive or a quoted pattern."
            + " For a table's column, pack the table itself."
            * flag.startswith(("--masks", "--paired"))
        )
    above = [m for m in source.members if files[0].name.startswith(m.name.rpartition("/")[0])]
    return Place(path, files, [m for m in above if not names.is_image(m.name)])


def path_of_any(member: Member) -> str:
    """Also of a file in an archive, as if that were a folder."""
    return os.path.normpath(os.path.join(member.volume.path, member.name))


def without(source: Tree, files: Iterable[Member]) -> Tree:
    """The source less these files, wherever they were listed, and less the folders they fill."""
    real: dict[str, str] = {}

    def identity(member: Member) -> tuple[str, str]:
        folder, base = os.path.split(path_of_any(member))
        if folder not in real:
            real[folder] = os.path.realpath(folder)
        return real[folder], base

    taken = set(map(identity, files))
    is_taken = bytes(identity(member) in taken for member in source.members)
    kept = source.members.where(not each for each in is_taken)
    emptied = {folder[:-1] for folder in source.members.where(is_taken).folders()}
    emptied = {
        folder.rsplit("/", up)[0] for folder in emptied for up in range(folder.count("/") + 1)
    }
    return replace(source, members=kept, folders=source.folders - emptied)


def _files_above(folder: str) -> list[Member]:
    """In the folder and the two above it, nearest first, that may be lists of names."""
    found = []
    for _ in range(3):
        folder = os.path.abspath(folder)
        for pattern in ("*.names", "*.yaml", "*.yml", "classes.txt"):
            paths = sorted(glob.glob(os.path.join(glob.escape(folder), pattern)))
            found += [file_member(path) for path in paths if os.path.isfile(path)]
        folder = os.path.dirname(folder)
    return list(dict.fromkeys(found))
