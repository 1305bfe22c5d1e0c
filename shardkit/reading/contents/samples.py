"""`Sample`, and the plain reads that give samples as they are stored."""

import contextlib
import dataclasses
import json
from collections.abc import Container, Iterable, Iterator
from typing import Any

import numpy as np

from shardkit.errors import DataError, UsageError
from shardkit.format import tar
from shardkit.format.annotations import BOXES, MASK, decode_boxes, decode_mask
from shardkit.format.arrays import UNNAMED, find_member, outlines, own_copy, view_array
from shardkit.format.columns import FIELD, json_object
from shardkit.format.index import Index
from shardkit.format.paired import members_of
from shardkit.format.record import Codec
from shardkit.format.stored import StoredSample
from shardkit.imaging.bands import decode_npy, is_npy
from shardkit.imaging.convert import BadImage, decode_reduced, decode_rgb
from shardkit.imaging.headers import jpeg_header
from shardkit.imaging.paired import decode_twin
from shardkit.plan.extents import SEEK_BYTES
from shardkit.reading.contents.composition import Component, Composition

_RECORDS_PER_READ = 4096
_BYTES_PER_READ = 8 << 20


class Sample(StoredSample):
    """One sample of a `Dataset`, as in `dataset[7].image()`."""

    def image(self) -> np.ndarray:
        """The picture as H,W,3 uint8, or native pixels as H,W,C in their own type."""
        if not self.has_image:
            raise UsageError(
                f"The dataset of {self.shard} has no images. See `array` and `fields`."
            )
        try:
            if is_npy(self.encoded):
                return decode_npy(self.encoded).copy()
            return np.require(decode_rgb(self.encoded), requirements=["C", "W"])
        except BadImage as error:
            raise DataError(f"Cannot decode {self._where}: {error}.") from error

    def mask(self) -> np.ndarray:
        """H,W uint8 or uint16: the number of each of the image's pixels."""
        with self._reading("mask", MASK in self.fields, "--masks"):
            return np.require(decode_mask(self.fields[MASK]), requirements=["C", "W"])

    def boxes(self) -> tuple[np.ndarray, np.ndarray]:
        """K,4 float32 as x1, y1, x2, y2 in the image's pixels, and their K int64 labels."""
        with self._reading("list of boxes", BOXES in self.fields, "--boxes"):
            return decode_boxes(self.fields[BOXES])

    def paired(self, name: str) -> np.ndarray:
        """The paired picture as H,W,C, in its own type and at its own scale."""
        is_there = any(member in self.fields for member in members_of(name))
        with self._reading(f"paired picture {name!r}", is_there, f"--paired {name}=WHERE"):
            return np.require(decode_twin(self.fields, name), requirements=["C", "W"])

    @property
    def _where(self) -> str:
        return f"sample {self.index} ({self.key!r}) in shard {self.shard}"

    @contextlib.contextmanager
    def _reading(self, what: str, is_there: bool, flag: str) -> Iterator[None]:
        if not is_there:
            raise UsageError(f"There is no {what} in {self._where}. Pack it with {flag}.")
        try:
            yield
        except ValueError as error:
            raise DataError(f"Cannot decode {self._where}: {error}.") from error

    def array(self, name: str = UNNAMED) -> np.ndarray:
        """The array of this name, in its own type and shape. bfloat16 comes as float32."""
        if not (data := self.fields.get(find_member(name, self.fields) or "")):
            listed = ", ".join(outlines(self.fields)) or "none"
            raise UsageError(f"There is no array {name!r} in {self._where}. It has: {listed}.")
        try:
            return own_copy(view_array(data))
        except ValueError as error:
            raise DataError(f"Cannot read {self._where}: its array {name!r} {error}.") from None


def check_largest_picture(index: Index) -> None:
    """No entry may claim more pixels than this one, so if it is true, it bounds all the others."""
    images = index.manifest.index
    number = images.largest_sample
    records = index.records(number, number + 1)
    (sample,) = read_samples(index, number, records)
    width, height, codec = records[["width", "height", "codec"]].item()
    # The kernel takes JPEGs whose metadata Pillow refuses.
    header = jpeg_header(sample.encoded) if codec == Codec.JPEG else None
    try:
        if codec == Codec.NPY:
            found = decode_npy(sample.encoded).shape[1::-1]
        elif header:
            found = header.width, header.height
        else:
            found = decode_reduced(sample.encoded, 1)[1]
    except BadImage as error:
        raise index.sample_error(number, str(error)) from error
    if found != (width, height) or width * height != images.max_pixels:
        raise index.sample_error(number, "the image's size differs from the index's")


def sample_at(source: Composition, number: int) -> Sample:
    component, stored = source.locate(number)
    (sample,) = read_samples(component.index, stored, component.index.records(stored, stored + 1))
    label = component.labels(np.array(sample.label)).item()
    return as_own(sample, source, component, number, label)


def as_own(
    sample: Sample, source: Composition, component: Component, number: int, label: int
) -> Sample:
    """A stored sample as `source` has it. `label` is its stored one, in the classes of `source`."""
    own = label if source.given_labels is None else source.given_label(number)
    fields = sample.fields | component.given_fields(sample.index)
    if component.given and FIELD in fields:
        fields[FIELD] = _without_replaced(fields[FIELD], component.given)
    return dataclasses.replace(sample, index=number, label=own, fields=fields)


def _without_replaced(data: bytes, given: Container[str]) -> bytes:
    """`json` has small arrays too, and a pack would keep the old value beside the given one."""
    values = json_object(data)
    kept = {name: value for name, value in values.items() if not find_member(name, given)}
    return data if len(kept) == len(values) else json.dumps(kept).encode()


def chosen_samples(component: Component) -> Iterator[Sample]:
    for first, records, rows in component.blocks(_RECORDS_PER_READ):
        offsets = records["offset"][rows].astype(np.int64)
        gaps = np.diff(offsets) - records["size"][rows[:-1]]
        apart = (np.diff(offsets // _BYTES_PER_READ) > 0) | (gaps > SEEK_BYTES)
        for near in np.split(rows, np.flatnonzero(apart) + 1):
            start, stop = int(near[0]), int(near[-1]) + 1
            yield from read_samples(
                component.index, first + start, records[start:stop], near - start
            )


def read_samples(
    index: Index, first: int, records: np.ndarray, rows: Iterable[Any] = (0,)
) -> Iterator[Sample]:
    """Some `rows` of neighbours in one shard, from one read."""
    shard = index.shard_of(first)
    start, end = int(records[0]["offset"]), int(records[-1]["offset"] + records[-1]["size"])
    data = memoryview(index.read_shard(shard, start, end - start))
    names = list(index.names(first, records))
    for row in map(int, rows):
        record = records[row]
        span = data[int(record["offset"]) - start :][: int(record["size"])]
        yield parse_sample(index, first + row, names[row], int(record["label"]), record, span)


def parse_sample(
    index: Index, number: int, key: str, label: int, entry: np.void, span: memoryview
) -> Sample:
    """From its bytes, which it checks. `entry` is its record or its task."""
    fields = index.parse_checked(number, span, int(entry["checksum"]), tar.read_fields)
    image = bytes(span[int(entry["image_offset"]) :][: int(entry["image_size"])])
    where = index.store.describe(index.shard_of(number).name)
    return Sample(
        number, key, label, fields, image, where, (index, number), index.manifest.has_images
    )
