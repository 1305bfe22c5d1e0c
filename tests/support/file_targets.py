"""Fuzz targets that take a file's own bytes, for scripts/fuzz/parsers.py.

A target has sound files as its seeds. An input's first byte picks one's name, and the rest is the
content. Any exception that leaves `run` is a finding.
"""

import contextlib
import io
import json
import warnings
import zlib

import numpy as np
from sources.formats import tfrecord
from sources.helpers import read_splits, write_files
from sources.test_fuzz import EXAMPLE, FILES, SEEDS

from shardkit.errors import ShardkitError
from shardkit.format import annotations, arrays
from shardkit.format.columns import ColumnFile, write_columns
from shardkit.format.manifest import IndexSummary, Manifest, Shard, lift_table
from shardkit.packing.config import read_config
from shardkit.sources.class_lists import read_classes
from shardkit.storage import LocalStore

_MANIFEST = Manifest(
    [Shard("a.tar", 3, 8192, 0), Shard("b.tar", 2, 4096, 7)],
    IndexSummary("0" * 64, 0, 2, 0, 8, 8, 8, 8, 64, 0),
    classes=[],
    fields=["jpg"],
    shuffled=True,
    skipped=0,
    origin={},
)


def _source(path):
    read_splits(path)


def _tar(path):
    data = bytearray(path.read_bytes())
    for at in range(0, len(data) - 511, 512):  # the checksums would hide all else
        if data[at + 257 : at + 262] == b"ustar":
            data[at + 148 : at + 156] = b" " * 8
            data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
    path.write_bytes(data)
    read_splits(path)


def _table(path):
    """As the source, and as the labels of a folder."""
    with contextlib.suppress(ShardkitError):
        read_splits(path.parent / "a", labels=path)
    read_splits(path)


def _tfrecord(path):
    if path.stem == "sealed":  # the content is one message, and gets right checksums
        path.write_bytes(tfrecord(EXAMPLE, path.read_bytes()))
    read_splits(path)


def _shard_table(path):
    """The quick parser must agree with `json`."""
    if lifted := lift_table(data := path.read_bytes()):
        rest, table, canonical = lifted
        with contextlib.suppress(ValueError, RecursionError):
            if json.loads(rest)["shards"] == [] and rest.count(b'"shards"') == 1:
                rows = json.loads(data)["shards"]
                assert [Shard(**row) for row in rows] == list(table)
                assert json.loads(b"".join(canonical)) == rows


def _columns(path):
    """The content is a column's text, or the table's, and is deflated here."""
    if path.name == "column":
        with io.BytesIO() as file:
            column = {"x": zlib.compress(path.read_bytes())}
            write_columns(file, _MANIFEST.index.sha256, [column, {}])
            path.write_bytes(file.getvalue())
    else:
        table = zlib.compress(path.read_bytes())
        path.write_bytes(zlib.compress(b"[0,1]", 0) + table + len(table).to_bytes(8, "little"))
    with contextlib.suppress(FileNotFoundError):  # that of another index
        file = ColumnFile(LocalStore(path.parent), _MANIFEST, path.name)
        file.check()
        assert [len(file.values(shard, "x")) for shard in (0, 1)] == [3, 2]


def _annotation(path):
    with contextlib.suppress(ValueError):
        if path.name == annotations.BOXES:
            boxes, labels = annotations.decode_boxes(path.read_bytes())
            assert boxes.shape == (len(labels), 4)
        else:
            mask = annotations.decode_mask(data := path.read_bytes())
            assert mask.shape == annotations.mask_shape(data)


def _array(path):
    """It is a view of the bytes, whatever its header claims."""
    with contextlib.suppress(ValueError):
        array = arrays.view_array(data := path.read_bytes())
        assert array.nbytes < len(data) and not array.dtype.hasobject
        if arrays.holds_numbers(array.dtype):
            assert arrays.view_array(arrays.encode_array(array)).shape == array.shape
            assert arrays.own_copy(array).shape == array.shape


def _ending(*suffixes):
    return {name: data for name, data in SEEDS.items() if name.endswith(suffixes)}


_CLASS_LISTS = {
    "plain.txt": b"owl\n'emu'\n# a remark\nn01440764 tench, Tinca tinca\n",
    "numbered.txt": b"1: owl\n2: emu\n",
    "columns.csv": b"id,name\n0,owl\n1,emu\n",
    "index.json": b'{"0": ["n01440764", "tench"], "1": ["n01443537", "goldfish"]}',
    "names.json": b'{"owl": 0, "emu": 1}',
    "literal.txt": b"{0: 'owl',\n 1: 'emu'}",
    "names.yaml": b"names:\n  0: owl\n  1: emu\n",
    "wide.txt": "owl\némeu\n".encode("utf-16"),
}
_CONFIGS = {
    "a.toml": b'size = 256\nformat = "jpeg"\nshard-size = "256MB"\nshuffle = true\n',
    "a.yaml": b"size: 256\nquality: 075\nno_shuffle: yes\nclasses: a.txt\nworkers: null\n",
    "a.json": b'{"size": 256, "max_errors": 3, "shuffle": false}',
}
_COLUMNS = {
    "column": b'[0,1.5,2,"a"]',
    "table": json.dumps({"index": "0" * 64, "shards": [{"x": 16}, {}]}).encode(),
}
_ANNOTATIONS = {
    annotations.BOXES: annotations.encode_boxes(np.array([[0, 1, 2.5, 3]]), [7]),
    annotations.MASK: annotations.encode_mask(np.eye(3, dtype=np.uint8), level=0),
}
_ARRAYS = {
    "latent.npy": arrays.encode_array(np.ones((2, 3), np.float16)),
    "bits.npy": arrays.encode_array(np.zeros((), arrays.BFLOAT16)),
}

TARGETS = {
    "source-tar": (_tar, _ending(".tar", ".tar.gz")),
    "zip": (_source, _ending(".zip")),
    "arrays": (_source, _ending(".npy", ".npz")),
    "table": (_table, _ending(".csv", ".txt", ".jsonl")),
    "classes": (lambda path: read_classes(str(path)), _CLASS_LISTS),
    "tfrecord": (_tfrecord, _ending(".tfrecord", ".tfrecord.gz") | {"sealed.tfrecord": EXAMPLE}),
    "recordio": (_source, _ending(".rec")),
    "config": (read_config, _CONFIGS),
    "shard-table": (_shard_table, {"manifest.json": _MANIFEST.encode()}),
    "columns": (_columns, _COLUMNS),
    "annotations": (_annotation, _ANNOTATIONS),
    "array-member": (_array, _ARRAYS),
}


class FileTarget:
    def __init__(self, name, folder):
        (self._parse, seeds), self._folder = TARGETS[name], write_files(folder, FILES)
        self._names = list(seeds)
        self.corpus = [bytes([number]) + data for number, data in enumerate(seeds.values())]

    def run(self, data):
        """Whether the input was accepted."""
        path = self._folder / self._names[sum(data[:1]) % len(self._names)]
        path.write_bytes(data[1:])
        try:
            with warnings.catch_warnings(action="ignore"):
                self._parse(path)
        except ShardkitError:
            return False
        finally:
            path.unlink()
        return True
