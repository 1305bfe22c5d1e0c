"""Sources to pack, and ways to look at what came out."""

import functools
import hashlib
import json
import subprocess
import sys
import tarfile
import time

from support.pictures import encode, picture

from shardkit.imaging.convert import RESTART_MCUS
from shardkit.packing import opening
from shardkit.sources.base import Detected, Item, Part, Source

PACK = [sys.executable, "-m", "shardkit", "pack"]


@functools.cache
def jpeg(seed, width=48, height=40):
    return encode(picture(width, height, seed))


def stored_jpeg(seed):
    """What a pack makes of `jpeg(seed)`, if it does not resize it."""
    return encode(picture(48, 40, seed), restart_marker_blocks=RESTART_MCUS)


def class_folder(folder, count=30, classes=("cat", "dog", "eel"), size=(48, 40), backwards=False):
    """File i is `jpeg(i % 50)`, in the class `i % len(classes)`."""
    for i in reversed(range(count)) if backwards else range(count):
        path = folder / classes[i % len(classes)] / f"{i:05d}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(jpeg(i % 50, *size))
    return folder


def contents(folder):
    """A hash of every file under `folder`, hidden ones too, and None for each folder."""
    return {
        str(path.relative_to(folder)): (
            hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
        )
        for path in folder.rglob("*")
    }


def members(folder):
    """Each sample's members by extension, as tarfile reads them."""
    samples = {}
    for shard in sorted(folder.glob("*.tar")):
        with tarfile.open(shard) as archive:
            for member in archive:
                key, _, extension = member.name.partition(".")
                samples.setdefault(key, {})[extension] = archive.extractfile(member).read()
    return list(samples.values())


def skipped(folder):
    return [json.loads(line) for line in (folder / "skipped.jsonl").read_text().splitlines()]


def run_pack(*arguments, **options):
    command = [*PACK, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


class ListPart(Part):
    def __init__(self, identity, entries, streamed=False):
        self.identity, self.entries = identity, entries
        self.size = sum(len(entry.image) for entry in entries if isinstance(entry, Item))
        self.count = None if streamed else len(entries)

    def read(self, start=0):
        return iter(self.entries[start:])


def use_source(monkeypatch, parts, **more):
    """Make `pack` find these parts, whatever path it is given."""
    detected = Detected("list", "a list", {"": Source(parts, "fingerprint", **more)})
    monkeypatch.setattr(opening, "open_source", lambda *_: detected)
