"""The example and the rules in docs/format.md are enough to read every stored version."""

import hashlib
import json
import re
import zlib
from pathlib import Path

import numpy as np
import pytest

from shardkit import Dataset

ROOT = Path(__file__).parents[2]
GOLDEN = ROOT / "tests/golden"
M = 0x9E3779B1


@pytest.fixture(scope="module")
def example():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/format.md").read_text(), re.DOTALL)
    exec(code, names := {})
    return names


@pytest.fixture(params=["v1", "v2", "v3", "indexed", "geometry", "native", "paired"])
def folder(request):
    return GOLDEN / request.param


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def current(folder, stem):
    appends = len(manifest_of(folder).get("earlier", []))
    return (folder / (f"{stem}-{appends}.bin" if appends else f"{stem}.bin")).read_bytes()


def test_the_example_reads_what_shardkit_reads(example, folder):
    dataset, index = Dataset(folder), current(folder, "index")
    names = index[56 * len(dataset) + 16 * manifest_of(folder)["index"]["marks"] :]
    for number in range(len(dataset)):
        record, members = example["read_sample"](folder, number)
        sample = dataset[number]
        fields = {Path(name).name.partition(".")[2].lower(): members[name] for name in members}
        assert fields == sample.fields
        assert record["label"] == sample.label
        assert names[record["name_offset"] :][: record["name_size"]].decode() == sample.key
        words = np.frombuffer(record.tobytes(), "<u4").tolist()
        total = sum(word * M**k for k, word in enumerate(words[:13], 1))
        assert record["seal"] == (number + 1 + total) % 2**32


def test_the_version_the_hashes_and_the_marks(folder):
    manifest, index = manifest_of(folder), current(folder, "index")
    checksum, summary = manifest.pop("checksum"), manifest["index"]
    canonical = json.dumps(manifest, sort_keys=True, separators=(",", ":"))
    assert checksum == hashlib.sha256(canonical.encode()).hexdigest()
    assert manifest["version"] == (3 if "pixels" in manifest else 2 if "earlier" in manifest else 1)
    assert summary["sha256"] == hashlib.sha256(index).hexdigest()
    count, size = (sum(each[key] for each in manifest["shards"]) for key in ("samples", "size"))
    marks = index[56 * count :][: 16 * summary["marks"]]
    assert zlib.crc32(marks) == summary["marks_checksum"]
    assert np.frombuffer(marks, "<i8")[-2:].tolist() == [count, size]


def test_original_sizes():
    folder = GOLDEN / "v2"
    digest = hashlib.sha256(manifest_of(folder)["index"]["sha256"].encode()).digest()
    key = int.from_bytes(digest[:4], "little")
    entries = np.frombuffer(current(folder, "original-sizes"), "<u4").reshape(-1, 3).tolist()
    assert entries == [[24, 32, (key + n + 24 * M + 32 * M**2) % 2**32] for n in range(12)]


def test_columns():
    folder = GOLDEN / "v3"
    data = current(folder, "columns")
    table = json.loads(zlib.decompress(data[-8 - int.from_bytes(data[-8:], "little") : -8]))
    assert table["index"] == manifest_of(folder)["index"]["sha256"]
    key, size = next(iter(table["shards"][0].items()))
    entries = json.loads(zlib.decompress(data[:size]))
    assert entries[::2] == [0, 1, 2]
    assert entries[1::2] == Dataset(folder).column(key).tolist()
