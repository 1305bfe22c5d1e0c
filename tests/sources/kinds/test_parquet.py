import json
import os
import sys

import pyarrow
import pyarrow.parquet
import pytest
from sources.helpers import (
    jpeg,
    labels,
    read,
    read_splits,
    write_files,
)

from shardkit.errors import ShardkitError, ShardkitWarning


def test_hugging_face_parquet(tmp_path):
    import datasets

    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["z", "a"])}
    features = datasets.Features(features | {"text": datasets.Value("string")})
    for split, values in {"train": [1, 0, 1], "test": [-1]}.items():
        cells = [{"bytes": jpeg(i), "path": f"{i}.jpg" if i else None} for i in range(len(values))]
        columns = {"image": cells, "label": values, "text": ["hi"] * len(values)}
        table = datasets.Dataset.from_dict(columns, features)
        table.to_parquet(tmp_path / f"data/{split}-00000-of-00001.parquet", batch_size=2)
    splits = read_splits(tmp_path)
    train = splits["train"]
    assert (train.kind, train.classes, labels(train)) == ("parquet", ["z", "a"], [1, 0, 1])
    assert (train.items[2].name, train.items[2].image) == ("2.jpg", jpeg(2))
    assert (train.items[0].fields, labels(splits["test"])) == ({"txt": b"hi"}, [-1])
    write_files(tmp_path, {"classes.txt": "a\nz\n"})
    assert labels(read(tmp_path / "data/train-*", classes=tmp_path / "classes.txt")) == [0, 1, 0]


def test_plain_parquet(tmp_path, monkeypatch):
    path = tmp_path / "a.parquet"
    columns = {"jpg": [jpeg(), None], "mask": [b"m", b"n"], "class": ["cat", "dog"], "w": [1, 2]}
    pyarrow.parquet.write_table(pyarrow.table(columns), path)
    found = read(path)
    assert (labels(found), found.errors) == (["cat"], {"a.parquet/1": "the row has no image"})
    assert found.items[0].fields == {"mask.bin": b"m", "json": b'{"w": 1}'}
    os.truncate(path, 100)
    with pytest.raises(ShardkitError, match="not a whole parquet"):
        read(path)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ShardkitError, match=r"shardkit\[parquet\]"):
        read(path)


def test_files_with_other_class_names_do_not_share_numbers(tmp_path):
    for name, classes in {"a": ["cat", "dog"], "b": ["emu", "owl"]}.items():
        about = {"info": {"features": {"label": {"_type": "ClassLabel", "names": classes}}}}
        table = pyarrow.table({"image": [jpeg()], "label": [0]})
        table = table.replace_schema_metadata({"huggingface": json.dumps(about)})
        pyarrow.parquet.write_table(table, tmp_path / f"{name}.parquet")
    with pytest.raises(ShardkitError, match=r"b\.parquet: the class 'emu'"):
        read(tmp_path)


def test_columns_that_are_not_used_are_mentioned(tmp_path):
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"image": [jpeg()], "labels": [[1, 2]]}), path)
    with pytest.warns(ShardkitWarning, match="'labels' .* holds lists"):
        assert labels(read(path)) == [None]
    pyarrow.parquet.write_table(
        pyarrow.table({"URL": ["https://a.invalid/1"], "TEXT": ["a"]}), path
    )
    with pytest.raises(ShardkitError, match="lists URLs"):
        read(path)


@pytest.mark.parametrize(
    ("binary", "text"),
    [
        (pyarrow.binary_view(), pyarrow.string_view()),
        (pyarrow.large_binary(), pyarrow.large_string()),
        (pyarrow.binary(), pyarrow.dictionary(pyarrow.int8(), pyarrow.string())),
    ],
)
@pytest.mark.parametrize("writer", [pyarrow.parquet.ParquetWriter, pyarrow.ipc.new_file])
def test_every_layout_of_text_and_bytes(tmp_path, binary, text, writer):
    schema = pyarrow.schema({"image": binary, "label": text, "caption": text})
    with writer(tmp_path / "a", schema) as file:
        file.write_table(pyarrow.table([[jpeg()], ["owl"], ["An owl"]], schema=schema))
    (item,) = read(tmp_path / "a").items
    assert (item.image, item.label, item.fields) == (jpeg(), "owl", {"txt": b"An owl"})


def test_a_folder_from_save_to_disk(tmp_path):
    import datasets

    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["z", "a"])}
    columns = {"image": [{"bytes": jpeg(i), "path": None} for i in range(3)], "label": [1, 0, 1]}
    table = datasets.Dataset.from_dict(columns, datasets.Features(features))
    whole = datasets.DatasetDict(seen=table, unseen=table.select([1]))
    whole.save_to_disk(tmp_path, num_shards={"seen": 2, "unseen": 1})
    datasets.load_from_disk(tmp_path).map(lambda row: row)  # leaves its cache there
    seen, unseen = read_splits(tmp_path).values()
    assert (seen.kind, seen.classes, labels(seen), labels(unseen)) == (
        "arrow",
        ["z", "a"],
        [1, 0, 1],
        [0],
    )
    assert [item.image for item in read(tmp_path / "seen").items] == [jpeg(i) for i in range(3)]
    os.truncate(tmp_path / "unseen/data-00000-of-00001.arrow", 900)
    with pytest.raises(ShardkitError, match="not a whole arrow file"):
        read(tmp_path / "unseen")
