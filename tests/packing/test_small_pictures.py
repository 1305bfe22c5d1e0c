"""Small lossless pictures are stored bare, and a release's compressed ones are still made again."""

import io
import zlib

import numpy as np
import pytest
from packing.support import contents, members
from PIL import Image
from support.pictures import encode, picture

from shardkit import Dataset, pack
from shardkit.packing import transcode


def write_pngs(folder, seeds):
    for seed in seeds:
        (path := folder / f"class{seed % 2}" / f"{seed}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_bytes(encode(picture(32, 32, seed), "PNG"))
    return folder


@pytest.mark.parametrize(
    ("size", "is_bare"),
    [((1, 1), True), ((28, 28), True), ((104, 104), True), ((900, 12), True), ((105, 105), False)],
)
def test_any_reader_opens_them(tmp_path, size, is_bare):
    pack([(pixels := picture(*size), 0)], tmp_path / "dest", workers=0)
    file = members(tmp_path / "dest")[0]["png"]
    Image.open(io.BytesIO(file)).verify()  # the chunks' checksums
    np.testing.assert_array_equal(Image.open(io.BytesIO(file)), pixels)
    assert (zlib.decompress(file[41:]) in file) == is_bare
    assert (pixels[-1].tobytes() in file) == is_bare


def test_a_dataset_of_the_release_grows_and_is_repaired(tmp_path):
    source, dest = write_pngs(tmp_path / "source", range(3)), tmp_path / "dest"
    with pytest.MonkeyPatch.context() as patch:  # it noted no interval, and compressed all
        patch.setattr("shardkit.packing.origin.RESTART_MCUS", None)
        patch.setattr(transcode, "is_small", lambda *size: False)
        pack(source, dest, workers=0)
    assert {each["png"] for each in members(dest)} == {p.read_bytes() for p in source.glob("*/*")}

    def repair(lost):
        expected = contents(dest)
        for path in dest.glob(lost):
            path.unlink()
        assert contents(dest) != expected
        pack(source, dest, repair=True, workers=0)
        assert contents(dest) == expected

    repair("index.bin")
    (dest / "fingerprints.bin").unlink()  # so that it must know its samples by their bytes
    pack(write_pngs(source, range(3, 5)), dest, append=True, workers=0)
    assert len(Dataset(dest)) == 5
    repair("*.tar")
