"""Fuzz targets for the index, the manifest, the reader's state and tar members.

Each takes some bytes as its choices of what to change in a sound input, makes the checksums match
again, and uses the result. Any exception that leaves a target is a finding. Hypothesis drives them
in the suite, and atheris in scripts/fuzz/parsers.py.
"""

import contextlib
import copy
import io
import json
import pickle
import shutil
import tarfile
import warnings

import numpy as np
from support.forging import Forgery
from support.in_process import shardkit_command
from support.pictures import encode, picture, write_dataset, write_folder

from shardkit import CenterCrop, DataError, Dataset, RandomResizedCrop, Reader, UsageError, pack
from shardkit.format import tar
from shardkit.format.record import RECORD

CHOICE_BYTES = 64

_EDGES = [2**bits + step for bits in (0, 9, 14, 16, 28, 31, 32, 40, 62, 64) for step in (-1, 0, 1)]
_NAMES = ["", "..", "index.bin", "shard-000000.tar", "a" * 5000, "\ud800", "\udc80", "\x1b\n%?#"]
_ODD = [None, True, -1, 0.5, float("nan"), 10**400, [], {}, [[]], {"": None}, *_NAMES]
_HEADER_TEXTS = [b"0", b"L", b"x", b"5", b"\0" * 12, b"7" * 12, b"-1000\0", b"\x80" + b"\xff" * 11]
_CROPS = [CenterCrop(8), CenterCrop(8, resize=12), RandomResizedCrop(8, flip=True)]


class Choices:
    """Decisions read from bytes. When those run out, the first option is taken."""

    def __init__(self, data):
        self._data = io.BytesIO(data)

    def take(self, count):
        return self._data.read(count)

    def pick(self, options):
        return options[int.from_bytes(self.take(1 + (len(options) > 256))) % len(options)]

    def flag(self):
        return self.pick([False, True])

    def times(self):
        return range(self.pick([1, 1, 2, 3]))

    def number(self, near):
        nearby = [near + 1, near - 1, near + 512, near - 512, near * 2, near // 2]
        return self.pick(self.pick([nearby, range(40), _EDGES, range(65_536)]))

    def change_json(self, root):
        """Replace, remove or repeat one value, at any depth."""
        if not (places := list(_places(root))):
            return
        holder, key = self.pick(places)
        value, how = holder[key], self.pick(["number"] * 4 + ["odd", "remove", "repeat", "nest"])
        if how == "number" and type(value) is int:
            holder[key] = self.number(value)
        elif how == "remove":
            del holder[key]
        elif how == "repeat" and isinstance(holder, list):
            holder.insert(key, json.loads(json.dumps(value)))
        elif how == "nest":
            holder[key] = json.loads("[" * (depth := self.pick([2, 40, 600])) + "]" * depth)
        else:
            holder[key] = copy.deepcopy(self.pick(_ODD))

    def change_bytes(self, data):
        at = self.pick(range(len(data) or 1))
        data[at : at + self.pick([1, 0, 4, len(data)])] = self.take(self.pick([1, 0, 4]))


class Targets:
    """`server` is the URL of `folder`, if some inputs should be read from it through a cache."""

    def __init__(self, folder, server=None):
        self._folder, self._server = folder, server
        self._seeds = _write_seeds(folder / "seeds")

    def index(self, data):
        choices = Choices(data)
        forgery = Forgery(choices.pick(self._seeds))
        for _ in choices.times():
            choices.pick([_change_record] * 3 + [_change_mark, _inflate_picture, _inflate_shard])(
                forgery, choices
            )
        self._use(self._write(forgery.seal()), choices, "index.bin")

    def manifest(self, data):
        choices = Choices(data)
        forgery = Forgery(choices.pick(self._seeds))
        for _ in choices.times():
            choices.change_json(choices.pick([forgery.manifest, forgery.summary, forgery.shards]))
        self._use(self._write(forgery), choices, "manifest.json")

    def tar(self, data):
        choices = Choices(data)
        forgery = Forgery(choices.pick(self._seeds))
        span = forgery.span(choices.pick(range(len(forgery.records))))
        # Pictures are left alone: scripts/fuzz/kernel.sh is for those.
        images = [range(at, at + size) for name, at, size in tar.members(span) if _is_image(name)]
        blocks = [at for at in range(0, len(span), tar.BLOCK) if not any(at in r for r in images)]
        for _ in choices.times():
            at = choices.pick(blocks) + choices.pick([124, 156, choices.pick(range(500))])
            size = b"%o\0" % (choices.number(len(span)) % 8**11)
            text = choices.pick([size, choices.pick(_HEADER_TEXTS), choices.take(4)])
            span[at : at + len(text)] = text
        with contextlib.suppress(ValueError):
            assert all(0 <= at <= at + size <= len(span) for _, at, size in tar.members(span))
        self._use(self._write(forgery.seal()), choices)

    def state(self, data):
        choices = Choices(data)
        dataset = Dataset(choices.pick(self._seeds))
        order = {"shuffle": choices.flag(), "drop_last": choices.flag(), "threads": 1}
        with Reader(dataset, choices.pick([1, 2, 5]), crop=_CROPS[0], **order) as reader:
            history = [[2, 1, 60_000, 1], [1, 2, 1 << 29, 1]]
            state = {**reader.state_dict(), "seed": 0, "history": history}
            for _ in choices.times():
                choices.change_json(choices.pick([state, state.get("history")]))
            try:
                reader.load_state_dict(state)
            except (DataError, UsageError):
                return
            seen = _epoch(reader)
            assert len(set(seen)) == len(seen) and set(seen) <= set(range(len(dataset)))
            assert reader.epoch == state["epoch"] + 1

    def _write(self, forgery):
        for name in ("forged", "cache"):
            shutil.rmtree(self._folder / name, ignore_errors=True)
        (self._folder / "forged").mkdir()
        return forgery.write(self._folder / "forged")

    def _use(self, folder, choices, file=None):
        if file and choices.pick(range(8)) == 7:  # plain damage, which no checksum covers up
            choices.change_bytes(content := bytearray((folder / file).read_bytes()))
            (folder / file).write_bytes(content)
        location, options = str(folder), {}
        if self._server and choices.pick(range(6)) == 5:
            location, options = f"{self._server}/forged", {"cache_dir": self._folder / "cache"}
        for use in (_read_samples, _read_stored_sizes, _read_crops):
            try:
                with warnings.catch_warnings(action="ignore"):
                    use(Dataset(location, **options), choices)
            except DataError as error:
                assert location in str(error)
        for command, option in (
            ("info", "--exact"),
            ("verify", "--decode"),
        ):
            flags = [flag for flag in (option, "--json") if choices.flag()]
            assert shardkit_command(command, location, *flags).code in (0, 1)


def _change_record(forgery, choices):
    column = forgery.records[choices.pick(RECORD.names)]
    _change_number(column, choices)


def _change_mark(forgery, choices):
    if choices.flag() and len(forgery.marks) > 2:
        first = choices.pick(range(1, len(forgery.marks) - 1))
        forgery.marks = np.delete(forgery.marks, slice(first, choices.pick([first + 1, -1])))
    else:
        _change_number(forgery.marks[choices.pick(["sample", "position"])], choices)


def _change_number(column, choices):
    row = choices.pick(range(len(column)))
    column[row] = np.uint64(choices.number(int(column[row])) % 2**64).astype(column.dtype)


def _inflate_picture(forgery, choices):
    samples = choices.pick([slice(None), 0, slice(1, None)])
    forgery.claim_picture(samples, *(choices.pick([16_384, 65_535, 4096, 1, 0]) for _ in "xy"))


def _inflate_shard(forgery, choices):
    shard, more = choices.pick(forgery.shard_numbers), choices.pick([512, 2**31, 2**40, 2**60])
    last = sum(each["samples"] for each in forgery.shards[: shard + 1]) - 1
    if choices.flag() and last < len(forgery.records):
        forgery.records["size"][last] = min(int(forgery.records["size"][last]) + more, 2**32 - 1)
    forgery.claim_more(shard, choices.pick([0, 0, 1, more >> 10, more]), choices.pick([more, 0]))


def _read_samples(dataset, choices):
    dataset = pickle.loads(pickle.dumps(dataset))
    dataset[choices.pick([0, -1, len(dataset) // 2])].image()
    assert len(dataset.targets) == len([sample.image() for sample in list(dataset)])


def _read_stored_sizes(dataset, choices):
    _read_epoch(dataset, choices, 64, max_pixels=choices.pick([None, None, 2**28, 100]))


def _read_crops(dataset, choices):
    buffer_bytes = choices.pick([1 << 29, 60_000, 24_000])
    _read_epoch(dataset, choices, 5, crop=choices.pick(_CROPS), buffer_bytes=buffer_bytes)


def _read_epoch(dataset, choices, batch_size, **options):
    options.update(shuffle=choices.flag(), fields=choices.pick([(), ["cls"]]), threads=1)
    try:
        reader = Reader(dataset, batch_size, seed=0, **options)
    except UsageError as error:  # a sound dataset could get these too, but not for such a buffer
        assert "`fields`" in str(error) or "too small" in str(error)
        assert f"{1 << 29:,} is too small" not in str(error)
        return
    with reader:
        assert sorted(_epoch(reader)) == list(range(len(dataset)))


def _epoch(reader):
    return [index for batch in reader for index in batch.indices.tolist()]


def _places(value, depth=4):
    if depth and isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key], depth - 1)


def _is_image(name):
    return name.endswith(("jpg", "png", "webp"))


def _write_seeds(folder):
    """Assorted JPEGs, PNGs of one size, a real pack of WebPs, and foreign tars with long names."""
    write_dataset(folder / "assorted", [5, 1, 6], captions=True)
    write_dataset(folder / "even", [6, 6], size=(16, 12), extension="png")
    source = write_folder(folder / "source", 9, size=(24, 20))
    pack(source, folder / "packed", format="webp", shard_size=12_000, workers=0)
    (folder / "indexed").mkdir()
    for format in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        with tarfile.open(folder / f"indexed/{format}.tar", "w", format=format) as archive:
            for i in range(4):
                members = {"jpg": encode(picture(20 + i, 20, i)), "cls": b"%d" % i}
                for extension, content in members.items():
                    info = tarfile.TarInfo(f"{'é' * 70}/{i}.{extension}")
                    info.size = len(content)
                    archive.addfile(info, io.BytesIO(content))
    assert shardkit_command("index", folder / "indexed", "--workers=0").code == 0
    return [folder / name for name in ("assorted", "even", "packed", "indexed")]
