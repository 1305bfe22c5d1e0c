"""Making sources, and reading them as the packer does."""

import contextlib
import functools
import io
import pickle
import tarfile
import tracemalloc
import warnings
import zipfile
from types import SimpleNamespace

import numpy as np
from support.pictures import encode, picture

from shardkit.errors import ShardkitWarning
from shardkit.imaging.convert import RESTART_MCUS, decode_rgb
from shardkit.sources import open_source
from shardkit.sources.base import Item, Skip, SourceOptions

STACK = np.stack([picture(32, 32, seed) for seed in range(6)])
LABELS = [2, 0, 1, 1, 0, 2]


def pixels(found):
    return np.stack([decode_rgb(item.image) for item in found.items])


def labels(found):
    return [item.label for item in found.items]


@functools.cache
def jpeg(seed=0):
    """With the markers that a pack would give it, so that it is stored byte for byte."""
    return encode(picture(16, 12, seed), restart_marker_blocks=RESTART_MCUS)


def images(*names):
    return {name: jpeg(seed) for seed, name in enumerate(names)}


def write_files(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return root


def tar_bytes(files, mode="w", format=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode, format=format) as archive:
        for name, data in files.items() if isinstance(files, dict) else files:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def zip_bytes(files, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return buffer.getvalue()


def read_splits(location, **options):
    """Every split's items in logical order. Checks the promises of a Part on the way."""
    chosen = SourceOptions(**{name: str(value) for name, value in options.items()})
    detected = open_source(str(location), chosen)
    splits = {}
    for split, source in detected.splits.items():
        assert len({part.identity for part in source.parts}) == len(source.parts)
        entries = []
        for part in source.parts:
            part.prefetch()
            found = list(pickle.loads(pickle.dumps(part)).read())
            for start in {min(1, len(found)), max(0, len(found) - 1)}:
                assert list(part.read(start)) == found[start:]
            entries += found
        items = sorted((e for e in entries if isinstance(e, Item)), key=lambda item: item.number)
        assert len({item.number for item in items}) == len(items)
        skips = [entry for entry in entries if isinstance(entry, Skip)]
        splits[split] = SimpleNamespace(
            kind=detected.kind,
            source=source,
            classes=source.classes,
            items=items,
            labels=[(item.name, item.label) for item in items],
            errors={skip.name: skip.reason for skip in skips if skip.error},
            left_out=sorted(skip.name for skip in skips if not skip.error),
        )
    return splits


def read(location, **options):
    splits = read_splits(location, **options)
    assert list(splits) == [""]
    return splits[""]


@contextlib.contextmanager
def memory_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


@contextlib.contextmanager
def no_warnings():
    with warnings.catch_warnings(action="error", category=ShardkitWarning):
        yield


def class_names(found):
    """Each sample's class by the sample's name."""
    return {item.name: found.classes[item.label] for item in found.items}
