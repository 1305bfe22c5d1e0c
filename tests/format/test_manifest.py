import dataclasses
import hashlib
import json

import pytest

from shardkit import DataError
from shardkit.format.manifest import (
    NO_IMAGES,
    IndexSummary,
    Manifest,
    Pixels,
    Shard,
    decode_manifest,
    lift_table,
)

NAMES = ["plain.tar", 'a "%d" quote.tar', "é😀\n.tar", "\udc80.tar", "last.tar"]
MANIFEST = Manifest(
    [Shard(name, n + 1, 4096 << n, 2**32 - 1 - n) for n, name in enumerate(NAMES)],
    IndexSummary("0" * 64, 0, 2, 0, 8, 8, 8, 8, 64, 0),
    classes=["é"],
    fields=["jpg"],
    shuffled=True,
    skipped=0,
    origin={"shards": [], "ratio": 0.1},
)


def sealed(body):
    """As docs/format.md says."""
    del body["checksum"]
    canonical = json.dumps(body, sort_keys=True, separators=(",", ":")).encode()
    return json.dumps(
        {**body, "checksum": hashlib.sha256(canonical).hexdigest()}, indent=1
    ).encode()


@pytest.mark.parametrize("unknown", [{}, {"later": [1]}])
def test_the_checksum_is_that_of_the_canonical_json(unknown):
    body = json.loads(MANIFEST.encode())
    body["shards"][3] |= unknown
    decoded = decode_manifest(sealed(body), "here")
    assert decoded == MANIFEST and decoded.encode() == MANIFEST.encode()
    assert (decoded.samples, decoded.size, decoded.shards[-1].name) == (15, 31 * 4096, "last.tar")


@pytest.mark.parametrize("piece", [1, 150, 10**6])
def test_the_stored_layout_reads_as_any_other_does(monkeypatch, piece):
    monkeypatch.setattr("shardkit.format.manifest._BYTES_PER_PIECE", piece)
    shards = [Shard(f"%s {n}'.tar", n + 1, 4096 << n, n) for n in range(7)]
    stored = dataclasses.replace(MANIFEST, shards=shards).encode()
    assert lift_table(stored)[1] == shards
    compact = json.dumps(json.loads(stored)).encode()
    assert decode_manifest(stored, "here") == decode_manifest(compact, "here")
    for place in range(stored.index(b"["), stored.index(b"],")):
        with pytest.raises(DataError, match="damaged"):
            decode_manifest(stored[:place] + b"9" + stored[place:], "here")


@pytest.mark.parametrize("value", [True, 1.0, -1, 2**62, 2**64, "1", None])
def test_an_impossible_number(value):
    body = json.loads(MANIFEST.encode())
    body["shards"][4]["size"] = value
    with pytest.raises(DataError, match="'size' is missing or has an impossible value"):
        decode_manifest(sealed(body), "here")


@pytest.mark.parametrize("value", ["", "\ud800", "0" * 63 + " ", "0" * 65])
def test_an_impossible_hash(value):
    body = json.loads(MANIFEST.encode())
    body["index"]["sha256"] = value
    with pytest.raises(DataError, match="'sha256' is not a hash"):
        decode_manifest(sealed(body), "here")


@pytest.mark.parametrize("pixels", [NO_IMAGES, Pixels("uint16", 13)])
def test_only_other_pixels_than_rgb_need_version_3(pixels):
    assert b'pixels": {' not in MANIFEST.encode() and MANIFEST.version == 1
    stored = dataclasses.replace(MANIFEST, pixels=pixels).encode()
    assert (json.loads(stored)["version"], decode_manifest(stored, "here").pixels) == (3, pixels)


@pytest.mark.parametrize("pixels", [Pixels("object", 1), Pixels("uint8", 65), Pixels("none", 3)])
def test_impossible_pixels(pixels):
    with pytest.raises(DataError, match="impossible type or count"):
        decode_manifest(dataclasses.replace(MANIFEST, pixels=pixels).encode(), "here")
