"""A stored dataset of native pixels. Never make these files again.

Sample i is `tile(i)`, with the label i % 2, packed from Python without shuffling.
"""

import shutil
from pathlib import Path

import numpy as np

from shardkit import Dataset, Reader, pack
from shardkit.inspection.verify import verify
from shardkit.storage import LocalStore

HERE = Path(__file__).parent / "native"


def tile(i):
    return (np.arange(7 * 6 * 5).reshape(7, 6, 5) * 300 - 31_000 + i).astype(np.int16)


def test_it_opens_whole_and_can_be_appended_to(tmp_path):
    assert not verify(LocalStore(HERE), decode=True).damaged
    np.testing.assert_array_equal(Dataset(HERE)[1].image(), tile(1), strict=True)
    grown = shutil.copytree(HERE, tmp_path / "grown")
    pack([(tile(i), i % 2) for i in range(4)], grown, append=True, band_axis="last", workers=0)
    (batch,) = Reader(grown, 4, layout="NHWC")
    np.testing.assert_array_equal(batch.images, np.stack([*map(tile, range(4))]), strict=True)
    assert batch.labels.tolist() == [0, 1, 0, 1]
