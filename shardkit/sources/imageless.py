"""Samples without an image. One member, the *main* one, stands in its place.

That member comes first in the shard, and an append or a repair knows the sample by it.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from shardkit.errors import UsageError
from shardkit.format.arrays import is_array_member, name_of, outline, view_array
from shardkit.format.columns import json_object
from shardkit.sources import names
from shardkit.sources.base import Item, Skip, Source, SourceOptions, WrappedPart
from shardkit.sources.containers import image_extension
from shardkit.sources.files import SkipsPart

_NO_PICTURE = re.compile(r"latent|emb|feat|token|code|logit|hidden|mask|mean|std|^z$")
_PICTURE = re.compile(r"im(a?g|$)|pix|photo|pic|frame|rgb")
_LEAST_SIDE = 8


def is_asked(options: SourceOptions) -> bool:
    return (options.image_column or "").lower() == "none"


def main_member(sizes: Mapping[str, int], options: SourceOptions) -> str:
    """The dataset's, if there is one. Else the largest array, or the largest of all."""
    ranked = sorted(sizes, key=lambda name: (not is_array_member(name), -sizes[name], name))
    return options.main_member or next(iter(ranked), "")


def without_image(item: Item, main: str) -> Item | Skip:
    """`item.image` is empty, or holds the main member already."""
    fields = dict(item.fields)
    if not (data := fields.pop(main, item.image)):
        return item.skipped(f"it has no {main}")
    return replace(item, image=data, fields=fields, main_member=main)


def check_no_picture(item: Item, where: str) -> None:
    """Unless the user said that there is no image, one may only have gone unrecognised."""
    for member, data in {item.main_member: item.image, **item.fields}.items():
        if what := _as_picture(member, data):
            raise UsageError(
                f"{where} has no image by a usual name, and {what} may be one. Name it with "
                "--image-column, or pass --image-column none to pack without images. --pixels "
                "native takes .npy files for images."
            )


def mark(source: Source, options: SourceOptions) -> Source:
    """The source, with the items that its `main_member` calls for."""
    if not source.main_member:
        return source
    if options.pixels == "native":
        return _with_arrays_as_pictures(source, options)
    if options.overlays or options.boxes:
        raise UsageError("Masks, twins and boxes lie on an image, and these samples have none.")
    sure = is_asked(options) or bool(options.main_member) or source.is_packed
    parts = [
        part if isinstance(part, SkipsPart) else ImagelessPart(part, source.main_member, sure)
        for part in source.parts
    ]
    return replace(source, parts=parts, examples=())


def _with_arrays_as_pictures(source: Source, options: SourceOptions) -> Source:
    main = source.main_member
    if is_asked(options) or source.is_packed:
        raise UsageError("--pixels native is for images, and these samples are to have none.")
    if not (main == "npy" or _PICTURE.search(name_of(main))):
        raise UsageError(
            f"--pixels native needs an image, and {main} has no image's name. Name the image with "
            "--image-column, or leave --pixels out to pack arrays without images."
        )
    parts = [
        part if isinstance(part, SkipsPart) else ArrayPicturesPart(part, main, sure=True)
        for part in source.parts
    ]
    return replace(source, parts=parts, examples=(), main_member="")


@dataclass
class ImagelessPart(WrappedPart):
    main: str
    sure: bool  # that its samples are meant to have no image

    def read(self, start: int = 0) -> Iterator[Item | Skip]:
        for entry in self.part.read(start):
            entry = without_image(entry, self.main) if isinstance(entry, Item) else entry
            if isinstance(entry, Item) and not self.sure:
                check_no_picture(entry, f"The sample {entry.name}")
            yield entry


class ArrayPicturesPart(ImagelessPart):
    """With `--pixels native`, the main member is an image after all."""

    def read(self, start: int = 0) -> Iterator[Item | Skip]:
        for entry in super().read(start):
            yield replace(entry, main_member="") if isinstance(entry, Item) else entry


def _as_picture(member: str, data: bytes) -> str:
    """Its description, if it looks like one."""
    if member == "json":  # which may have a picture's path
        named = (
            k for k, v in json_object(data).items() if isinstance(v, str) and names.is_image(v)
        )
        return next((f"its {name!r}" for name in named), "")
    if not is_array_member(member):
        return f"its {member}" if names.is_image(f".{member}") or image_extension(data) else ""
    try:
        array, name = view_array(data), name_of(member)
    except ValueError:  # which makes it a bad file
        return ""
    shape, is_bytes = array.shape[-3:], array.dtype == "u1"
    channels = (1, 3, 4) if is_bytes else (1, 3)  # most latents have four
    if len(shape) == 3:
        ends = (shape[0], shape[1:]), (shape[2], shape[:2])
        shaped = any(count in channels and min(sides) >= _LEAST_SIDE for count, sides in ends)
    else:
        shaped = is_bytes and len(shape) == 2 and min(shape) >= _LEAST_SIDE
    likely = (shaped or _PICTURE.search(name)) and not _NO_PICTURE.search(name)
    return f"its {name!r}, {outline(array)}," if likely else ""
