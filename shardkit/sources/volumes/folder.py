"""A folder on disk, listed in inode order so that a hard disk's head sweeps and does not jump."""

import contextlib
import errno
import glob
import heapq
import os
import stat
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shardkit.errors import ShardkitError
from shardkit.sources.base import Skip, Unreadable
from shardkit.sources.names import is_clutter, is_image
from shardkit.sources.paths import times_of, was_modified
from shardkit.sources.volumes import Member, Members, Tree, Volume
from shardkit.sources.volumes.listing import NameList

_IMAGENET_BOXES = "Annotations/CLS-LOC"  # half a million XML files in Kaggle's copy
_MOST_ROUTES = 100  # to one link: links to folders of links multiply them without end
NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL)


@dataclass(frozen=True)
class FolderVolume(Volume):
    path: str

    @contextlib.contextmanager
    def open(self) -> Iterator[Callable[[Member], bytes]]:
        if not os.path.isdir(self.path):
            raise ShardkitError(
                f"The folder {self.path} is not there. Every machine that packs must see the "
                "source at this path."
            )
        yield self._read

    def _read(self, member: Member) -> bytes:
        path = os.path.join(self.path, member.name)
        try:
            with open(path, "rb", buffering=0) as file:
                data, status = file.readall(), os.fstat(file.fileno())
        except OSError as error:
            raise _for_now(path, error) from None
        if was_modified((member.size, member.detail), (status.st_size, times_of(status))):
            raise ShardkitError(
                f"{path} changed while the pack ran. Once the source is at rest, pack it again "
                "with --overwrite."
            )
        return data

    def path_of(self, member: Member) -> str:
        return os.path.join(self.path, member.name)

    def member(self, name: str) -> Member:
        try:
            status = os.stat(name if name.startswith("/") else f"{self.path}/{name}")
        except OSError as error:
            if error.errno not in NO_SUCH_FILE:
                raise _for_now(os.path.join(self.path, name), error) from None
            raise Unreadable(_reason(error)) from None
        except ValueError:
            raise Unreadable("this system cannot spell the name") from None
        if not stat.S_ISREG(status.st_mode):
            raise Unreadable("it is not a regular file")
        return Member(name, status.st_size, self, status.st_ino, times_of(status))


def list_folder(path: str, exclude: str | None = None) -> Tree:
    """Every file under `path`, links followed. `exclude` is the real path of a folder to omit."""
    volume, tree = FolderVolume(os.path.abspath(path)), Tree()
    files, inodes = _walk(volume.path, exclude, tree, (_IMAGENET_BOXES,))
    order = np.asarray(inodes).argsort(kind="stable").data
    del inodes

    def found() -> Iterator[tuple[int, Member]]:
        for row, name in zip(order, files.at(order), strict=True):
            try:
                yield row, volume.member(name)
            except Unreadable as problem:
                _refuse_if_passing(os.path.join(volume.path, name))
                tree.skips.append(Skip(name, str(problem), error=is_image(name)))

    tree.members = Members.among(files, volume, found())
    if exclude:  # folders that exist only to hold the destination are not classes
        inside = Path(os.path.relpath(exclude, os.path.realpath(path)))
        tree.folders -= {folder.as_posix() for folder in inside.parents}
    return tree


def matching(pattern: str) -> list[str]:
    """As `glob`, in order. But `**` finds the folders that a listing does, and none twice: `glob`
    goes round a link that leads back, and passes over a folder that it cannot read."""
    steps = pattern.split("/")
    if "**" not in steps:
        return sorted(glob.glob(pattern))
    at, found = steps.index("**"), set()
    rest = "/".join(steps[at + 1 :] or ["*"])
    for root in glob.glob("/".join([*steps[:at], ""])) if at else [""]:
        _walk(os.path.abspath(root), None, tree := Tree())
        for folder in tree.folders:
            found.update(matching(os.path.join(glob.escape(root + folder), rest.lstrip("/"))))
    return sorted(found)


def _refuse_if_passing(path: str) -> None:
    """What was listed a moment ago and is gone, or is back, is no broken link or special file."""
    try:
        os.lstat(path)
        passing = os.path.isfile(path) or os.path.isdir(path)
    except (OSError, ValueError) as error:
        passing = isinstance(error, FileNotFoundError | NotADirectoryError)
    if passing:
        raise ShardkitError(
            f"{path} went away while the source was listed. Pack again once the source is at rest."
        )


def _walk(
    root: str, exclude: str | None, tree: Tree, unwanted: tuple[str, ...] = ()
) -> tuple[NameList, "array[int]"]:
    """The name and inode of all that is not a folder, taken from the folders' entries alone."""
    excluded = _identity(os.stat(exclude)) if exclude and os.path.isdir(exclude) else None
    above = tuple(_identity(os.stat(parent)) for parent in Path(root).resolve().parents)
    files, inodes = NameList(), array("Q")
    waiting = [(0, "", above)]  # folders, and links that may lead to one
    routes: Counter[int] = Counter()
    while waiting:
        inode, name, ancestors = heapq.heappop(waiting)
        path = os.path.join(root, name)
        if not os.path.isdir(path):
            files.append(name)
            inodes.append(inode)
            continue
        folder = _identity(os.stat(path))
        if name and folder in ancestors:
            tree.skips.append(Skip(name, "the link leads back to a folder above it", error=False))
        elif (folder != excluded or not name) and not name.endswith(unwanted):
            if os.path.islink(path):
                routes[link := _identity(os.lstat(path))] += 1
                if routes[link] > _MOST_ROUTES:
                    raise ShardkitError(
                        f"Over {_MOST_ROUTES} paths lead through links to the link {path}. Pack "
                        "the folder that holds the images, or a list of them."
                    )
            tree.folders.add(name)
            prefix, ancestors = name and name + "/", (*ancestors, folder)
            for entry in _entries(path):
                if entry.is_file(follow_symlinks=False):
                    files.append(prefix + entry.name)
                    inodes.append(entry.inode())
                else:
                    heapq.heappush(waiting, (entry.inode(), prefix + entry.name, ancestors))
    return files, inodes


def _entries(path: str) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(path) as entries:
            yield from (entry for entry in entries if not is_clutter(entry.name))
    except OSError as error:
        raise ShardkitError(
            f"Cannot list {path}: {error.strerror}. Make it readable, or move it out of the source."
        ) from None


def _identity(status: os.stat_result) -> int:
    return status.st_dev << 64 | status.st_ino


def _for_now(path: str, error: OSError) -> ShardkitError:
    """It says nothing about the file's contents, so the file must not be stored as a bad one."""
    return ShardkitError(
        f"Cannot read {path}: {error.strerror}. Put that right, and the same command carries on "
        "from the finished work."
    )


def _reason(error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return "the file is missing"
    return f"the file cannot be read: {error.strerror}"


def file_member(path: str) -> Member:
    """A single file, as a member of its folder."""
    folder, name = os.path.split(os.path.abspath(path))
    try:
        return FolderVolume(folder).member(name)
    except Unreadable as problem:
        raise ShardkitError(f"Cannot read {path}: {problem}. Check the path.") from None


def path_of(member: Member) -> str:
    assert isinstance(member.volume, FolderVolume)
    return member.volume.path_of(member)
