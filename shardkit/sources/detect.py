"""From a path or a pattern to its files, and from those to the kind of source."""

import dataclasses
import gc
import importlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Sequence

from shardkit.errors import ShardkitError, UsageError
from shardkit.format.changing import INCOMPLETE_NAME
from shardkit.format.manifest import still_moving
from shardkit.sources import imageless, names
from shardkit.sources.annotations.members import take_overlays
from shardkit.sources.base import Detected, SourceOptions, Unreadable
from shardkit.sources.class_lists import read_classes
from shardkit.sources.kinds import KINDS, NO_PICKLES, Found, files_of_kind, kind_by_name
from shardkit.sources.paths import open_file, store_around
from shardkit.sources.rules import array_files
from shardkit.sources.volumes import Member, Members, Tree
from shardkit.sources.volumes.folder import (
    FolderVolume,
    file_member,
    list_folder,
    matching,
    path_of,
)
from shardkit.sources.volumes.tar import is_tar
from shardkit.storage import StorageOptions
from shardkit.storage.urls import is_url, without_secrets

_LAYOUT_KINDS = ("classes", "flat")  # these apply to a folder or an archive
_KINDS_WITH_COLUMNS = ("list", "parquet", "arrow", "archive")  # the last with `--labels`
_LARGEST_POINTER = 1024

_Contents = Tree | Member | list[Member]  # a folder, a file, or the files of a pattern


def open_source(
    location: str, options: SourceOptions, storage_options: StorageOptions = None
) -> Detected:
    """List the source at a path, a URL or a pattern."""
    url, location = location, without_secrets(location)
    if options.kind is not None and options.kind not in KINDS:
        raise UsageError(f"--kind {options.kind} is not one of: {', '.join(KINDS)}.")
    collecting = gc.isenabled()
    gc.disable()  # it would go over a million fresh tuples again and again, and free none
    try:
        classes = read_classes(options.classes, options.encoding)
        box_classes = read_classes(options.box_classes, options.encoding, of_boxes=True)
        listed = _list(url, options.exclude, storage_options)
        kind, files = _kind_and_files(listed, location, options)
        tree = listed if isinstance(listed, Tree) else Tree(Members(files))
        found = Found(location, files, tree, classes, box_classes, isinstance(listed, Tree))
        detected = (_open if kind == "folder" else _open_files)(kind, found, options)
        splits = {name: imageless.mark(each, options) for name, each in detected.splits.items()}
        return dataclasses.replace(detected, splits=splits)
    except Unreadable as problem:
        raise ShardkitError(f"A file of {location} cannot be used: {problem}.") from None
    except OSError as error:
        raise ShardkitError(
            f"Cannot read {error.filename or location}: {error.strerror or error}."
        ) from None
    finally:
        if collecting:
            gc.enable()


def _list(location: str, exclude: str | None, storage: StorageOptions) -> _Contents:
    if is_url(location):
        from shardkit.sources.volumes.bucket import list_url  # asyncio and ssl are slow to import

        listed = list_url(location, storage, exclude)
        return listed[0] if isinstance(listed, list) and len(listed) == 1 else listed
    if os.path.isdir(location):
        return list_folder(location, exclude)
    return file_member(location) if os.path.exists(location) else _expand(location)


def _kind_and_files(
    listed: _Contents, location: str, options: SourceOptions
) -> tuple[str, Sequence[Member]]:
    kind = (
        None if options.kind in _LAYOUT_KINDS else options.kind and options.kind.partition("-")[0]
    )
    if isinstance(listed, Tree):
        kind = kind or _kind_of_folder(listed, options)
        if kind == "folder":
            return kind, listed.members
        if not (files := files_of_kind(listed.members, kind)):
            raise ShardkitError(f"{location} holds no files of the kind {kind}. Check --kind.")
        return kind, files
    if kind == "folder":
        raise UsageError(f"A source of the kind folder is a folder, and {location} is not.")
    if isinstance(listed, Member):
        return kind or _kind_by_content(listed, location), [listed]
    kind = kind or kind_by_name(listed[0].name)
    are_arrays = not options.kind and _are_samples([file.name for file in listed], options)
    if are_arrays or (kind is None and names.is_image(listed[0].name)):
        return "folder", list(dict.fromkeys(listed))
    if not options.kind:  # `shard-*` also matches the indexes and statistics beside the shards
        kind = next(filter(None, (kind_by_name(file.name) for file in reversed(listed))), None)
        kind = "archive" if any(names.is_image_archive(file.name) for file in listed) else kind
        listed = [file for file in listed if kind_by_name(file.name) == kind]
    return kind or _kind_by_content(listed[0], location), listed


def _open(kind: str, found: Found, options: SourceOptions) -> Detected:
    module = importlib.import_module(f"shardkit.sources.kinds.{KINDS[kind].module}")
    return module.open_files(found, options)


def _open_files(kind: str, found: Found, options: SourceOptions) -> Detected:
    location = found.location
    for file in found.files:
        if os.path.basename(file.name) == INCOMPLETE_NAME:
            raise still_moving(store_around(path_of(file)))
        _refuse_pointer(file)
    if is_url(location) and not KINDS[kind].remote:
        raise UsageError(f"{location} is of the kind {kind}, which must be on a disk. Download it.")
    if options.labels and not KINDS[kind].takes_labels:
        raise UsageError(f"--labels does not apply to {location}, a source of the kind {kind}.")
    if kind == "list" and len(found.files) > 1:
        raise UsageError(f"A source of the kind list is a single file, and {location} is not.")
    if options.split_column not in (None, "none") and kind not in _KINDS_WITH_COLUMNS:
        raise UsageError(f"--split-column cannot split {location}, a source of the kind {kind}.")
    files = {path_of(file): (file.size, file.detail) for file in found.files}
    detected = _open(kind, found, options)
    by_name = detected.kind in ("archive", "list", *_LAYOUT_KINDS)  # these pair files themselves
    if options.boxes and not by_name:
        raise UsageError(f"--boxes does not apply to {location}, of the kind {detected.kind}.")
    if not by_name and kind not in ("parquet", "arrow"):
        for key, asked in options.overlays.items():
            detected = take_overlays(detected, key, asked, location)
    return dataclasses.replace(detected, files={**detected.files, **files})


def _refuse_pointer(file: Member) -> None:
    if file.size < _LARGEST_POINTER and file.read().startswith(b"version https://git-lfs"):
        raise ShardkitError(
            f"{path_of(file)} is a Git LFS pointer, not the data. Run `git lfs pull`."
        )


def _kind_of_folder(tree: Tree, options: SourceOptions) -> str:
    pictures = (member for member in tree.members if names.is_image(member.name))
    images = list(itertools.islice(pictures, names.FEW_PICTURES + 1))
    if len(images) > names.FEW_PICTURES or len({m.name.rpartition("/")[0] for m in images}) > 1:
        return "folder"
    sizes: Counter[str] = Counter()
    for member in tree.members:
        if kind := kind_by_name(member.name):
            sizes[kind] += member.size + 1
    if sizes["cifar"]:
        return "cifar"  # often beside the archive that it came in
    kind, size = max(sorted(sizes.items()), key=lambda item: item[1], default=("folder", 0))
    if kind == "arrays":
        files = list(filter(array_files.is_npy, tree.members.names()))
        if _are_samples(files, options) or array_files.lie_beside((m.name for m in images), files):
            return "folder"
    return kind if size > 10 * sum(image.size for image in images) else "folder"


def _are_samples(files: Sequence[str], options: SourceOptions) -> bool:
    """Whether they are `.npy` files of one sample each."""
    names_a_stack = options.image_column and not imageless.is_asked(options)
    are_arrays = all(map(array_files.is_npy, files))
    return not names_a_stack and are_arrays and array_files.are_samples(files)


def _kind_by_content(file: Member, location: str) -> str:
    with open_file(path_of(file)) as stream:
        head = stream.read(512)
    if not head:
        raise ShardkitError(f"{location} is empty. Download or copy it again.")
    extension = names.extension(file.name)
    if extension == "npz":
        return "arrays"
    if head.startswith(b"\x1f\x8b") and kind_by_name(file.name) == "tfrecord":
        return "tfrecord"  # other gzip files are taken for tars
    if head.startswith(b"PK") and extension in ("xlsx", "ods", "csv"):
        return "list"  # whose reader says how to save it
    if head.startswith((b"PK\3\4", b"PK\5\6")) or is_tar(head):
        return "archive"
    for name, known in KINDS.items():
        if known.magic and re.match(known.magic, head, re.DOTALL):
            return name
    if kind := kind_by_name(file.name) or ("cifar" if extension == "bin" else None):
        return kind
    if re.match(rb"\x80[\2-\5]", head):
        raise ShardkitError(f"{location} {NO_PICKLES}")
    if head.startswith((b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf", b"Rar!")):
        raise ShardkitError(
            f"{location} is a zstd, 7z or RAR archive. Unpack it, or use tar or zip."
        )
    if names.is_image(file.name):
        raise ShardkitError(f"{location} is a single image. Pack the folder that holds it.")
    return "list"


def _expand(pattern: str) -> list[Member]:
    """The files of a glob or of braces, in its order, named from the folder that holds them all."""
    from braceexpand import braceexpand

    if pattern.startswith("pipe:"):
        raise ShardkitError(f"{pattern} is a command, and none is run. Give a path or a URL.")
    if not re.search(r"[*?\[{]|::", pattern):
        raise ShardkitError(f"The source {pattern} does not exist. Check the path.")
    paths: list[str] = []
    try:
        for piece in pattern.split("::"):
            for name in braceexpand(_substitute(piece)):
                paths += _matches(os.path.expanduser(name))
    except ValueError:
        raise ShardkitError(f"The braces in {pattern} do not match. Correct them.") from None
    root = os.path.commonpath([os.path.dirname(path) for path in paths])
    return [
        file_member(path)._replace(name=os.path.relpath(path, root), volume=FolderVolume(root))
        for path in paths
    ]


def _substitute(piece: str) -> str:
    """`${NAME}` is the environment's WDS_NAME."""

    def value(match: re.Match[str]) -> str:
        if (name := "WDS_" + match[1]) not in os.environ:
            raise ShardkitError(f"{piece} needs the environment variable {name}. Set it.")
        return os.environ[name]

    return re.sub(r"\$\{(\w+)\}", value, piece)


def _matches(name: str) -> list[str]:
    found = [name] if os.path.exists(name) else matching(name)
    files = [
        os.path.abspath(path)
        for path in found
        if os.path.isfile(path) and not names.is_clutter(os.path.basename(path))
    ]
    if not files:
        raise ShardkitError(f"There is no file {name}. Check the pattern.")
    return files
