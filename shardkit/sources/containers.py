"""What the kinds that hold many samples in a file have in common."""

import importlib
import io
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
from PIL import Image

from shardkit.errors import ShardkitError
from shardkit.format.manifest import MANIFEST_NAME
from shardkit.sources import names
from shardkit.sources.base import Item, Part, Skip, Source, digest, fingerprint_of, stamp_of
from shardkit.sources.dataset_cards import declared_splits
from shardkit.sources.files import FileSample, read_samples
from shardkit.sources.kinds import Found
from shardkit.sources.rules import splits
from shardkit.sources.volumes import Member, Tree, prefetch_range
from shardkit.sources.volumes.folder import path_of
from shardkit.sources.volumes.tar import TarVolume

ROW_BITS = 40  # a sample's number is its file's number, then this many bits for its place there

_IMAGES = {
    "jpg": rb"\xff\xd8\xff",
    "png": rb"\x89PNG",
    "webp": rb"RIFF.{4}WEBP",
    "avif": rb".{4}ftypavi",
    "gif": rb"GIF8[79]a",
    "bmp": rb"BM.{4}\0{4}",
    "tif": rb"II\*\0|MM\0\*",
}


def open_splits(found: Found, open_split: Callable[[list[Member]], Source]) -> dict[str, Source]:
    """One source, or one for each split if the files' names or a README tell of several.

    It adds the files to each one's fingerprint and stamp, so `open_split` may leave those empty.
    """
    groups = _by_split(found)
    sources = {}
    for split in names.split_order(groups):
        source = sources[split] = open_split(groups[split])
        paths = [path_of(file) for file in groups[split]]
        listed = map(attrgetter("name"), groups[split])
        source.fingerprint = digest([source.fingerprint, *listed, fingerprint_of(paths)])
        source.stamp = stamp_of(paths)
    return sources


def _by_split(found: Found) -> dict[str, list[Member]]:
    files, listed = found.files, [file.name for file in found.files]
    # Packed datasets in one folder are there to be joined.
    packed = any(names.base_name(name) == MANIFEST_NAME for name in found.tree.members.names())
    if found.is_folder:
        splits.check_complete(listed, found.location)
    spelled = (
        found.splits
        or declared_splits(files, found.tree)
        or splits.of_files(listed, found.location, apart=found.is_folder and not packed)
    )
    folders = splits.folder_names(set(spelled), lambda name: names.SPLITS.get(name.lower()))
    groups: dict[str, list[Member]] = {}
    for file, split in zip(files, spelled, strict=True):
        groups.setdefault(folders[split] if len(folders) > 1 else "", []).append(file)
    return groups


def wrap_pixels(pixels: np.ndarray) -> bytes:
    """H,W,C uint8 with 1 to 4 channels, as an image file that costs nothing to write or read."""
    height, width, channels = pixels.shape
    if channels in (1, 3):
        return b"P%d %d %d 255\n" % (5 if channels == 1 else 6, width, height) + pixels.tobytes()
    file = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(pixels)).save(file, "TIFF")
    return file.getvalue()


def image_extension(data: bytes) -> str | None:
    """By the first bytes, for the formats that datasets embed."""
    return next((name for name, magic in _IMAGES.items() if re.match(magic, data, re.DOTALL)), None)


def field_name(column: str, extension: str) -> str:
    """For a binary column, such as `mask.png`."""
    return f"{re.sub('[^a-z0-9]+', '_', column.lower())[:60]}.{extension}"


def require(module: str, extra: str, path: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ShardkitError(
            f"Reading {path} needs {module.partition('.')[0]}. Install it with: "
            f"pip install 'shardkit[{extra}]'"
        ) from None


def message_class(**messages: dict[str, str | list[str]]) -> Any:
    """The last of these protobuf messages. Fields are numbered from 1, and `["float"]` repeats."""
    from google.protobuf import descriptor_pb2, message_factory  # type: ignore[import-untyped]

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="source.proto", syntax="proto3")
    for title, fields in messages.items():
        message = file.message_type.add(name=title)
        for number, (name, kind) in enumerate(fields.items(), 1):
            added = message.field.add(name=name, number=number, label=field.LABEL_OPTIONAL)
            if isinstance(kind, list):
                kind, added.label = kind[0], field.LABEL_REPEATED
            if kind in messages:
                added.type_name = kind
            else:
                added.type = field.Type.Value(f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file])[title]  # in a pool of its own, so nothing clashes


@dataclass
class TarPart(Part):
    """A whole tar, which is listed only when it is read."""

    tar: TarVolume
    count: int | None

    @abstractmethod
    def select(self, tree: Tree) -> tuple[list[FileSample], list[Skip]]:
        """The samples that the tar's files make up, and what is left over."""

    def prefetch(self) -> None:
        prefetch_range(self.tar.path, self.tar.offset, self.tar.size)

    def read(self, start: int = 0) -> Iterator[Item | Skip]:
        samples, skips = self.select(self.tar.list())
        samples.sort(key=lambda sample: sample.image.place)
        yield from read_samples(samples[start:])
        yield from skips[max(0, start - len(samples)) :]
