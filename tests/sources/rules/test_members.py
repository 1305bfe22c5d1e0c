import io

import numpy as np
import pytest
from sources.helpers import images, jpeg, labels, no_warnings, read, tar_bytes, write_files

from shardkit.errors import ShardkitError, ShardkitWarning


def labelled(*keys, field="cls"):
    files = {}
    for i, key in enumerate(keys):
        files |= {f"{key}.jpg": jpeg(i), f"{key}.{field}": b"%d" % (i % 2)}
    return files


def shards(root, *contents):
    return write_files(root, {f"{i:05}.tar": tar_bytes(each) for i, each in enumerate(contents)})


@pytest.mark.parametrize("first", [{}, {"README": b"x"}, images("x/1.jpg", "y/2.jpg")])
def test_the_first_shard_does_not_decide(tmp_path, first):
    found = read(shards(tmp_path, first, labelled("a", "b")))
    assert (found.kind, labels(found)[-2:]) == ("webdataset", [0, 1])


def test_the_first_files_do_not_decide(tmp_path):
    files = {f"{i}.jpg": jpeg() for i in range(70)} | {f"{i}.cls": b"%d" % i for i in range(70)}
    path = shards(tmp_path, files) / "00000.tar"
    assert labels(read(path)) == labels(read(path, label_column="cls")) == list(range(70))


@pytest.mark.parametrize(
    "keys", [("img.1", "img.2", "img.3"), ("a.v2", "b.v2", "c.v2"), ("a", "a.1", "a.1.2")]
)
def test_keys_with_dots(tmp_path, keys):
    found = read(shards(tmp_path, labelled(*keys)))
    assert found.labels == [(f"{key}.jpg", i % 2) for i, key in enumerate(keys)]
    assert not any(item.fields for item in found.items)


def test_keys_with_dots_and_no_labels(tmp_path):
    found = read(shards(tmp_path, labelled("x.1", "x.2", "x.3", field="txt")), kind="webdataset")
    assert [item.fields for item in found.items] == [{"txt": b"0"}, {"txt": b"1"}, {"txt": b"0"}]


def test_fields_with_dots(tmp_path):
    files = images(*(f"{key}.{side}.jpg" for key in "ab" for side in ("left", "right")))
    found = read(shards(tmp_path, files), kind="webdataset")
    assert [list(item.fields) for item in found.items] == [["right.jpg"]] * 2


@pytest.mark.parametrize("counts", [(2, 1, 3), (1, 1, 2), (3,)])
def test_samples_with_a_varying_number_of_images(tmp_path, counts):
    files = {}
    for key, count in zip("abc", counts, strict=False):
        files |= images(*(f"{key}.{i + 1}.jpg" for i in range(count))) | {f"{key}.json": b"{}"}
    found = read(shards(tmp_path, files) / "00000.tar")
    assert [(item.name, sorted(item.fields)) for item in found.items] == [
        (f"{key}.1.jpg", [*(f"{i + 1}.jpg" for i in range(1, count)), "json"])
        for key, count in zip("abc", counts, strict=False)
    ]


def npy(value):
    np.save(file := io.BytesIO(), value)
    return file.getvalue()


@pytest.mark.parametrize(
    "label", [b"\3", b"\n", b"\3\0\0\0", b"\xc8", npy(3), b"tensor(3)", b"0.5"]
)
def test_a_label_that_is_not_decimal_text(tmp_path, label):
    path = shards(tmp_path, {"a.jpg": jpeg(), "a.cls": label})
    with pytest.raises(ShardkitError, match=r"a\.jpg in .*--label-column none"):
        read(path)
    assert read(path, label_column="none").items[0].fields == {"source.cls": label}


def test_labels_in_other_spellings(tmp_path):
    files = labelled("a", "b") | {"a.cls": b"3.0\r\n", "b.cls": "сова".encode("cp1251")}
    with pytest.raises(ShardkitError, match="--encoding"):
        read(shards(tmp_path, files))
    assert labels(read(tmp_path, encoding="cp1251")) == [3, "сова"]


@pytest.mark.parametrize("field", ["label.txt", "output.cls"])
def test_a_label_under_another_name_is_mentioned(tmp_path, field):
    path = shards(tmp_path, labelled("a", "b", field=field))
    with pytest.warns(ShardkitWarning, match=f"--label-column {field}"):
        assert labels(read(path)) == [None, None]
    with no_warnings():
        assert labels(read(path, label_column=field)) == [0, 1]


@pytest.mark.parametrize("name", ["0.tar", "0.parquet", "0.zip", "0.npy", "0.rec", "data.mdb"])
def test_pointers_of_git_lfs(tmp_path, name):
    write_files(tmp_path, {name: "version https://git-lfs.github.com/spec/v1\nsize 9\n"})
    for location in (tmp_path, tmp_path / "*", tmp_path / name):
        with pytest.raises(ShardkitError, match="Git LFS pointer"):
            read(location)


def test_a_readme_does_not_make_one_sample_of_numbered_images(tmp_path):
    files = {"README.txt": b"Cats"} | images("cat.1.jpg", "cat.2.jpg", "cat.3.jpg")
    assert read(shards(tmp_path, files) / "00000.tar").kind == "archive"
