import io
import zipfile

import numpy as np
import pytest
from sources.helpers import (
    LABELS,
    STACK,
    labels,
    memory_under,
    pixels,
    read,
    read_splits,
    write_files,
    zip_bytes,
)

from shardkit.errors import ShardkitError, ShardkitWarning


@pytest.mark.parametrize(
    "array",
    [
        STACK,
        STACK.transpose(0, 3, 1, 2),
        np.asfortranarray(STACK),
        STACK.astype(np.int64),
        STACK.astype(">u2") * 257,
        STACK.astype(np.float32),
        STACK / 255,
        np.concatenate([STACK, np.full_like(STACK[..., :1], 255)], axis=3),
    ],
)
def test_arrays_of_any_layout_and_type(tmp_path, array):
    np.save(tmp_path / "images.npy", array)
    np.save(tmp_path / "labels.npy", LABELS)
    np.savez_compressed(tmp_path / "a.npz", array, np.eye(3)[LABELS])
    for name in ("images.npy", "a.npz"):
        found = read(tmp_path / name)
        assert np.array_equal(pixels(found), STACK)
        assert (labels(found), found.source.default_format) == (LABELS, "png")


def test_arrays_with_splits_and_named_labels(tmp_path):
    grey, names = STACK[..., 0], np.array(["b", "c", "a"])[LABELS]
    arrays = {"x_train": grey, "y_train": names, "x_test": grey[:1], "y_test": names[:1, None]}
    np.savez(tmp_path / "a.npz", **arrays)
    (tmp_path / "folder").mkdir()
    for name, array in arrays.items():
        np.save(tmp_path / "folder" / name, array)
    for location in ("a.npz", "folder"):
        train, test = read_splits(tmp_path / location).values()
        assert np.array_equal(pixels(train)[..., 2], grey)
        assert (labels(train), labels(test), test.classes) == ([0, 1, 2, 2, 1, 0], [0], [*"abc"])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": STACK[0]}, "shaped N,H,W"),
        ({"x": STACK / 128 - 1}, "--range"),
        ({"x": STACK, "y": LABELS[:5]}, "not a label for each of 6"),
        ({"x": STACK, "y": np.ones((6, 2))}, "several labels"),
        ({"x": STACK, "y": np.array([{}] * 6)}, "pickles are never loaded"),
        ({"x": STACK, "y": np.full(12, 2**31, "<u4").view("<U2")}, "y in .* not numbers or text"),
        ({"x": STACK, "y": np.full(12, 2**31, "<u4").view([("a", "<U2")])}, "not numbers or text"),
        ({"left": STACK, "right": STACK}, "--image-column"),
    ],
)
def test_unusable_arrays(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ShardkitError, match=message):
        read(tmp_path / "a.npz")


def npy_bytes(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_an_npz_that_numpy_cannot_have_written_is_refused(tmp_path, method):
    write_files(tmp_path, {"a.npz": zip_bytes({"x.npy": npy_bytes(STACK)}, method)})
    with pytest.raises(ShardkitError, match=r"a\.npz .* method that NumPy does not use"):
        read(tmp_path / "a.npz")


def test_what_follows_an_array_in_an_npz_is_not_expanded(tmp_path):
    padded = npy_bytes(np.asfortranarray(STACK)) + bytes(16 << 20)
    write_files(tmp_path, {"a.npz": zip_bytes({"x.npy": padded})})
    with memory_under(4 << 20):
        found = read(tmp_path / "a.npz")
    assert np.array_equal(pixels(found), STACK)


def test_ids_and_the_labels_of_another_split_are_no_labels(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, images=np.concatenate([STACK, STACK]), index=np.arange(12))
    with pytest.warns(ShardkitWarning, match="looks like ids.*--label-column index"):
        assert labels(read(path)) == [None] * 12
    np.savez(path, x_train=STACK, x_test=STACK, y=LABELS)
    with pytest.raises(ShardkitError, match="fits the images of several splits"):
        read_splits(path)
