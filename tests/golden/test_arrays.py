"""A dataset of format version 3, which has no images. Never make its files again."""

import json
from pathlib import Path

import numpy as np
import pytest

from shardkit import DataError, Dataset, Reader
from shardkit.inspection.verify import verify
from shardkit.storage import LocalStore

STORED = Path(__file__).with_name("v3")


def test_it_opens_whole():
    dataset = Dataset(STORED)
    assert (sorted(dataset.keys), dataset.classes) == (["k0", "k1", "k2"], ["a", "b"])
    (batch,) = Reader(dataset, 3, fields=("latent", "brain", "txt"))
    assert batch.images is None and batch.fields["latent"].dtype == np.float16
    for row, i in enumerate(int(key[1:]) for key in batch.keys):
        assert (batch.labels[row], batch.fields["txt"][row]) == (i % 2, b"caption %d" % i)
        assert np.array_equal(batch.fields["latent"][row], np.arange(32).reshape(2, 4, 4) + i)
        assert batch.fields["brain"][row].tolist() == [i + 0.5] * (i + 1)  # stored as bfloat16
    assert verify(LocalStore(STORED), decode=True).ok


def test_a_shardkit_that_reads_two_versions_refuses_it(monkeypatch):
    assert json.loads((STORED / "manifest.json").read_text())["version"] == 3
    monkeypatch.setattr("shardkit.format.manifest.FORMAT_VERSION", 2)
    with pytest.raises(
        DataError, match="format version 3, and this shardkit reads up to version 2"
    ):
        Dataset(STORED)
