"""A folder in a bucket or on a web server, and the files that a URL or a pattern of URLs means."""

import contextlib
import dataclasses
import fnmatch
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import cast
from urllib.parse import unquote

from shardkit.errors import ShardkitError, UsageError
from shardkit.sources.base import Unreadable
from shardkit.sources.names import is_clutter
from shardkit.sources.paths import RemotePath, stopping_on_failure, store_around
from shardkit.sources.volumes import Member, Members, Tree
from shardkit.sources.volumes.folder import FolderVolume
from shardkit.storage import StorageOptions
from shardkit.storage.remote import RemoteStore
from shardkit.storage.urls import WEB, Url, split_urls

_WEB_REMEDY = "a web server's folders cannot be listed, so name a file, or several with braces."


@dataclass(frozen=True)
class BucketVolume(FolderVolume):
    """A member's `place` is its rank by name."""

    store: RemoteStore = dataclasses.field(compare=False)

    def path_of(self, member: Member) -> str:
        return RemotePath(self.store, member.name, member.size)

    @contextlib.contextmanager
    def open(self) -> Iterator[Callable[[Member], bytes]]:
        yield self._download

    @contextlib.contextmanager
    def open_for(self, members: Iterable[Member]) -> Iterator[Callable[[Member], bytes]]:
        wanted = list(members)
        held = dict(zip(wanted, self.store.each(self._download, wanted), strict=True))
        yield lambda member: held.pop(member) if member in held else self._download(member)

    def prefetch(self, members: Iterable[Member]) -> None:
        """There is no cache that a worker would find them in."""

    def member(self, name: str) -> Member:
        if name.startswith("/") or ".." in name.split("/"):
            raise Unreadable("the path leads out of the source's folder")
        try:
            with stopping_on_failure(self.store.describe(name), FileNotFoundError):
                return Member(name, self.store.size(name), self, 0)
        except FileNotFoundError:
            raise Unreadable("the file is missing") from None

    def _download(self, member: Member) -> bytes:
        with stopping_on_failure(self.path_of(member)):
            if self.store.url.scheme in WEB:
                return bytes(self.store.read(member.name, 0, member.size))
            data = self.store.get(member.name)
        if len(data) != member.size:
            raise ShardkitError(
                f"{self.path_of(member)} changed while the pack ran. Once the source is at rest, "
                "pack it again with --overwrite."
            )
        return data


def volume_of(store: RemoteStore) -> BucketVolume:
    return BucketVolume(store.location, store)


def volume_around(path: RemotePath) -> BucketVolume:
    return volume_of(cast(RemoteStore, store_around(path)))


def list_url(location: str, options: StorageOptions, exclude: str | None) -> Tree | list[Member]:
    """A folder's tree, or else the file or files that the URL names. `exclude` is DEST."""
    urls = split_urls(location)
    first = urls[0]
    if first.scheme not in ("s3", "gs", *WEB):
        raise UsageError(f"Cannot pack {first}: give a path, s3://, gs:// or https://.")
    if any(dataclasses.replace(url, path=first.path) != first for url in urls):
        raise UsageError("URLs that are joined by :: must share their host, login and query.")
    paths = _expand_braces(urls)
    if exclude and any(f"{url}/".startswith(f"{exclude}/") for url in urls):
        raise UsageError(f"The source {first} lies in the destination. Choose a new folder.")
    is_web = first.scheme in WEB
    if paths == [first.path] and not is_web and "*" not in first.path:
        with contextlib.suppress(NotADirectoryError):
            if (tree := _list_folder(RemoteStore(first, options), exclude)).members:
                return tree
    if is_web and any("*" in path or not path for path in paths):
        raise UsageError(f"Cannot pack {first}: {_WEB_REMEDY}")
    if not first.path:
        raise ShardkitError(f"The bucket {first} is empty or does not exist. Check the URL.")

    root = _common_folder(re.sub(r"[*\[].*", "", path) for path in paths)
    volume = volume_of(RemoteStore(dataclasses.replace(first, path=root), options))
    names = [path[len(root) + 1 :] for path in paths]
    names = [unquote(name, errors="surrogateescape") for name in names] if is_web else names
    globs = not is_web and any("*" in name or "[" in name for name in names)
    listed = list(_list_folder(volume.store, exclude, names).members) if globs else []

    def matches(name: str) -> list[Member]:
        with contextlib.suppress(Unreadable):
            if not globs:
                return [volume.member(name)]
        if found := [m for m in listed if m.name == name or _fits(m.name, name)]:
            return found
        remedy = f"Check the URL: {_WEB_REMEDY}" if is_web else "Check the URL."
        raise ShardkitError(f"There is no file or folder {volume.store.describe(name)}. {remedy}")

    files = [file for found in volume.store.each(matches, names) for file in found]
    inner = _common_folder(file.name for file in files)  # as on a disk, the names start there
    volume, cut = volume_of(volume.store.child(inner)), len(inner) + bool(inner)
    return [Member(file.name[cut:], file.size, volume, place) for place, file in enumerate(files)]


def _common_folder(paths: Iterable[str]) -> str:
    levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    return "/".join(each[0] for each in itertools.takewhile(lambda e: len(set(e)) == 1, levels))


def _list_folder(store: RemoteStore, exclude: str | None, patterns: Sequence[str] = ()) -> Tree:
    """A level at a time, and no deeper than the patterns reach."""
    volume, tree = volume_of(store), Tree()
    depth = max((name.count("/") + 1000 * ("**" in name) for name in patterns), default=1000)
    files = Members()
    level = [""]
    while level:
        tree.folders.update(level)
        below = []
        for folder, entries in _entries(store, level):
            for entry, size in entries.items():
                name = f"{folder}/{entry}".removeprefix("/")
                if is_clutter(entry) or store.describe(name) == exclude:
                    continue
                if size is not None:
                    files.add(name, size, volume, 0)
                elif name.count("/") < depth:
                    below.append(name)
        level = below
    for place, file in enumerate(files.in_name_order()):
        tree.members.add(file.name, file.size, volume, place)
    if exclude:  # folders that exist only to hold the destination are not classes
        tree.folders -= {f for f in tree.folders if exclude.startswith(f"{store.describe(f)}/")}
    return tree


def _entries(store: RemoteStore, folders: list[str]) -> Iterator[tuple[str, Mapping]]:
    """A few folders' at a time, so that not all of them are held."""
    for start in range(0, len(folders), store.parallel_reads):
        some = folders[start : start + store.parallel_reads]
        with stopping_on_failure(store.location, NotADirectoryError):
            listings = store.each(lambda folder: store.child(folder).entries(), some)
        yield from zip(some, listings, strict=True)


def _expand_braces(urls: Sequence[Url]) -> list[str]:
    from braceexpand import braceexpand

    try:
        return [path for url in urls for path in braceexpand(url.path, escape=False)]
    except ValueError:
        raise ShardkitError(f"The braces in {urls[0]} do not match. Correct them.") from None


def _fits(name: str, pattern: str) -> bool:
    """As in a glob, only `**` passes from one folder into another."""
    if "**" in pattern:
        return fnmatch.fnmatchcase(name, pattern.replace("**/", "*"))
    return name.count("/") == pattern.count("/") and fnmatch.fnmatchcase(name, pattern)
