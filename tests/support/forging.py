"""Changing a dataset as a forger would: with checksums that match."""

import hashlib
import json
import zlib

import numpy as np

from shardkit.format.manifest import MANIFEST_NAME, _checksum, read_manifest
from shardkit.format.record import RECORD, seals
from shardkit.format.sections import INDEX_NAME, MARK, section_ends
from shardkit.storage import LocalStore


class Forgery:
    """A dataset in parts that are free to change."""

    def __init__(self, folder):
        self.manifest = json.loads((folder / MANIFEST_NAME).read_text())
        del self.manifest["checksum"]
        self.summary, self.shards = self.manifest["index"], self.manifest["shards"]
        self.tars = [bytearray((folder / shard["name"]).read_bytes()) for shard in self.shards]
        self._files = [shard["name"] for shard in self.shards]
        self._homes = np.repeat(self.shard_numbers, [shard["samples"] for shard in self.shards])
        index = bytearray((folder / INDEX_NAME).read_bytes())
        marks_at, names_at, _ = section_ends(read_manifest(LocalStore(folder)))
        self.records = np.frombuffer(index[:marks_at], RECORD)
        self.marks = np.frombuffer(index[marks_at:names_at], MARK)
        self.names = index[names_at:]

    @property
    def shard_numbers(self):
        return range(len(self.tars))

    def span(self, sample):
        offset, size = self.records[["offset", "size"]][sample].item()
        return memoryview(self.tars[self._homes[sample]])[offset : offset + size]

    def claim_picture(self, samples, width, height):
        self.records["width"][samples], self.records["height"][samples] = width, height
        for side in ("width", "height"):
            self.summary[f"min_{side}"] = int(self.records[side].min())
            self.summary[f"max_{side}"] = int(self.records[side].max())
        pixels = self.records["width"].astype(np.int64) * self.records["height"]
        self.summary.update(max_pixels=int(pixels.max()), largest_sample=int(pixels.argmax()))

    def claim_more(self, shard, samples=0, size=0):
        """Let a shard grow at its end, and the marks after it move along."""
        later = self.marks["sample"] >= sum(each["samples"] for each in self.shards[: shard + 1])
        self.shards[shard]["samples"] += samples
        self.shards[shard]["size"] += size
        self.marks["sample"][later] += samples
        self.marks["position"][later] += size

    def seal(self):
        """Make the records and the manifest agree with the bytes that they describe."""
        for sample, record in enumerate(self.records):
            name = self.names[int(record["name_offset"]) :][: int(record["name_size"])]
            record["checksum"], record["name_checksum"] = map(zlib.crc32, (self.span(sample), name))
        self.records["seal"] = seals(self.records, 0)
        self.summary.update(
            sha256=hashlib.sha256(self._index()).hexdigest(),
            names_size=len(self.names),
            marks=len(self.marks),
            marks_checksum=zlib.crc32(self.marks.tobytes()),
        )
        return self

    def write(self, folder, hole=0):
        """`hole` bytes that take no disk space follow the records."""
        for name, content in zip(self._files, self.tars, strict=True):
            (folder / name).write_bytes(content)
        with open(folder / INDEX_NAME, "wb") as file:
            file.write(self.records.tobytes())
            file.seek(hole, 1)
            file.write(self._index()[self.records.nbytes :])
        signed = {**self.manifest, "checksum": _checksum(self.manifest)}
        (folder / MANIFEST_NAME).write_text(json.dumps(signed))
        return folder

    def _index(self):
        return self.records.tobytes() + self.marks.tobytes() + self.names
