import io
import pickle
import tarfile
import tracemalloc

import numpy as np
import pytest

from shardkit.format import tar
from shardkit.format.arrays import encode_array, own_copy, view_array


def saved(array, version=None):
    np.lib.format.write_array(file := io.BytesIO(), array, version)
    return file.getvalue()


def forged(header):
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header.encode() + bytes(64)


@pytest.mark.parametrize("dtype", ["?", "u1", ">i2", "<f2", ">f8", "c8"])
@pytest.mark.parametrize("shape", [(), (0, 4), (3,), (2, 3, 4)])
def test_numpy_and_shardkit_read_each_other(dtype, shape):
    array = np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape).T
    for found in (
        np.load(io.BytesIO(encode_array(array))),
        *(own_copy(view_array(saved(array, (version, 0)))) for version in (1, 2, 3)),
    ):
        assert found.dtype == array.dtype.newbyteorder("=") and found.shape == array.shape
        assert np.array_equal(found, array)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (saved(np.array([{}], object)), "pickles are never loaded"),
        (saved(np.zeros(1, [("a", object)])), "pickles are never loaded"),
        (pickle.dumps(np.zeros(3)), "not a NumPy file"),
        (saved(np.zeros(9))[:-1], "cut short"),
        (b"\x93NUMPY\2\0\xff\xff\xff\xff", "not a NumPy file"),
        (forged("(" * 3000), "not a NumPy file"),
        (forged("-" * 9000 + "1"), "not a NumPy file"),
        *[
            (forged(f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape}}}"), cause)
            for descr, shape, cause in [
                ("<f4", (1 << 33,), "cut short"),
                ("<f4", (0, 1 << 62, 1 << 62), "impossible shape"),
                ("<f4", (-1,), "impossible shape"),
                ("V0", (1 << 30,), "impossible shape"),
            ]
        ],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_forged_array_is_refused_and_costs_nothing(data, cause):
    tracemalloc.start()
    with pytest.raises(ValueError, match=cause):
        view_array(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20


def test_members_are_located_as_the_tar_parser_finds_them():
    spans = []
    for key in "0000000007", "0000000007x", "0123456789.d/a", "0123456789" * 15, "a":
        with tarfile.open(None, "w", file := io.BytesIO(), tarfile.GNU_FORMAT) as archive:
            for extension, size in ("jpg", 700), ("A.npy", 512), ("txt", len(key) - 1):
                (entry := tarfile.TarInfo(f"{key}.{extension}")).size = size
                archive.addfile(entry, io.BytesIO(np.random.bytes(size)))
            spans.append(file.getvalue())
    sizes = np.array(list(map(len, spans)), np.uint32)
    starts, buffer = sizes.cumsum(dtype=np.uint64) - sizes, np.frombuffer(b"".join(spans), "u1")
    wanted = "txt", "a.npy", "absent"
    places = tar.locate(buffer, starts, sizes, wanted)
    for row, span in enumerate(spans):
        for name in wanted:
            offset, size = places[name][:, row]
            found = buffer[offset : offset + size].tobytes()
            assert found == tar.read_fields(memoryview(span)).get(name, b"")
    sizes[1] -= 512
    assert tar.locate(buffer, starts, sizes, wanted)["absent"][1].tolist() == [0, -1, 0, 0, 0]
