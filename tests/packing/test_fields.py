"""Text stays as it was written, and numbers are numbers."""

import json

import numpy as np
import pytest
from sources.helpers import images, jpeg, no_warnings, tar_bytes, write_files, zip_bytes

import shardkit
from shardkit import Dataset, ShardkitError
from shardkit.packing import job
from shardkit.packing.index import index_tars
from shardkit.packing.options import PackOptions
from shardkit.progress import Progress
from shardkit.sources.base import SourceOptions
from shardkit.sources.rules.sanity import warn_of_odd_labels

COLUMNS = {
    "fold": (["0", "1", "-2"], [0, 1, -2]),
    "score": (["1", ".5", "2.5e-03"], [1, 0.5, 0.0025]),
    "gaps": (["", "NaN", "3"], [None, None, 3]),
    "code": (["12", "007", "3"], None),
    "long": (["1", "2", "12345678901234567891"], None),
    "phone": (["+49301", "+49302", "+49303"], None),
    "mixed": (["1", "one", "two"], None),
    "typed": (["\u22121", "\uff12", "#DIV/0!"], [-1, 2, None]),
    "hash": (["1", "3e999", "12e999"], None),
    "none": (["", "NA", ""], None),
}
CAT = "кошка на стене"


def pack(source, dest, **options):
    with no_warnings():
        shardkit.pack(source, dest, workers=0, shuffle=False, **options)
    return Dataset(dest)


def listed(root, columns, separator=","):
    table = {"path": [f"{i}.jpg" for i in range(3)], "label": "aba", **columns}
    rows = [table, *zip(*table.values(), strict=True)]
    text = "".join(separator.join(row) + "\n" for row in rows)
    return write_files(root, images(*table["path"]) | {"l.csv": text}) / "l.csv"


def check_columns(dataset):
    for name, (cells, numbers) in COLUMNS.items():
        expected = np.array(numbers, float) if numbers else np.array(cells, object)
        np.testing.assert_array_equal(dataset.column(name)[:3], expected)
    assert dataset.column("fold").dtype == np.int64
    assert dataset.select([0]).column("code").tolist() == ["12"]


def test_a_column_is_numbers_as_a_whole_or_text(tmp_path):
    dataset = pack(listed(tmp_path, {k: v[0] for k, v in COLUMNS.items()}), tmp_path / "out")
    check_columns(dataset)
    for row in range(3):
        expected = {name: (numbers or cells)[row] for name, (cells, numbers) in COLUMNS.items()}
        assert json.loads(dataset[row].fields["json"]) == expected


def test_a_dataset_that_stores_its_cells_as_text(tmp_path, monkeypatch):
    source = listed(tmp_path, {name: cells for name, (cells, _) in COLUMNS.items()})
    opened = job.OpenSource
    with monkeypatch.context() as patch:
        patch.setattr(job, "OpenSource", lambda *arguments: opened(*arguments[:-1], False))
        check_columns(pack(source, tmp_path / "out"))
    write_files(tmp_path, {"3.jpg": jpeg(3), "l.csv": source.read_text() + "3.jpg,b,7\n"})
    grown = pack(source, tmp_path / "out", append=True)
    assert json.loads(grown[3].fields["json"])["fold"] == "7"
    assert grown.column("fold").tolist() == [0, 1, -2, 7]


def test_decimal_commas_and_json_strings(tmp_path):
    columns = {"score": ["0,5", "1,250", "2"], "price": ["1,250", "2,500", "3"]}
    with pytest.warns(shardkit.ShardkitWarning, match="'price' .* as text.*'1,250'"):
        shardkit.pack(listed(tmp_path, columns, ";"), tmp_path / "a", workers=0, shuffle=False)
    dataset = Dataset(tmp_path / "a")
    assert dataset.column("score").tolist() == [0.5, 1.25, 2]
    assert dataset.column("price").tolist() == columns["price"]
    write_files(tmp_path, {"l.jsonl": '{"path": "0.jpg", "label": 1, "zip": "12345"}'})
    assert pack(tmp_path / "l.jsonl", tmp_path / "b").column("zip").tolist() == ["12345"]


@pytest.mark.parametrize("in_tar", [False, True])
@pytest.mark.parametrize(("field", "text"), [("txt", CAT), ("json", f'{{"a": "{CAT}"}}')])
def test_captions_are_stored_as_utf8(tmp_path, in_tar, field, text):
    files = {}
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1251"):
        files |= {f"{encoding}.jpg": jpeg(), f"{encoding}.{field}": text.encode(encoding)}
    source = write_files(tmp_path / "in", {"a.tar": tar_bytes(files)} if in_tar else files)
    with pytest.raises(ShardkitError, match=rf"{field} of cp1251\.jpg .*--encoding"):
        pack(source, tmp_path / "out")
    dataset = pack(source, tmp_path / "out", encoding="cp1251")
    assert [sample.fields[field].decode() for sample in dataset] == [text] * 4


@pytest.mark.parametrize("holder", ["folder", "tar", "zip"])
def test_class_names_in_a_code_page(tmp_path, holder):
    raw = "сова".encode("cp1251")
    files = images("fox/a.jpg", f"{raw.decode(errors='surrogateescape')}/b.jpg")
    if holder == "zip":
        files = {
            "a.zip": zip_bytes(images("fox/a.jpg", "XXXX/b.jpg")).replace(b"XXXX/", raw + b"/")
        }
    source = write_files(tmp_path / "in", {"a.tar": tar_bytes(files)} if holder == "tar" else files)
    with pytest.raises(ShardkitError, match="--encoding"):
        pack(source, tmp_path / "out")
    assert pack(source, tmp_path / "out", encoding="cp1251").classes == ["fox", "сова"]


def test_a_field_name_for_each_sample_is_refused(tmp_path):
    samples = ({"image": jpeg(), f"note{i}": b"x"} for i in range(300))
    with pytest.raises(ShardkitError, match="more than 256 fields"):
        pack(samples, tmp_path / "out")


def test_samples_that_name_their_splits_are_not_packed_together(tmp_path):
    samples = [{"image": jpeg(), "split": split} for split in ("train", "Validation")]
    with pytest.raises(ShardkitError, match=r"train and val.*--split-column none"):
        pack(samples, tmp_path / "out")
    assert pack(samples, tmp_path / "out", split_column="none").column("split")[1] == "Validation"


def test_tars_of_several_splits_are_indexed_apart(tmp_path):
    write_files(
        tmp_path, {f"{split}-0.tar": tar_bytes(images("a.jpg")) for split in ("train", "val")}
    )
    with pytest.raises(ShardkitError, match=r"train and val.*--output"):
        index_tars(str(tmp_path), PackOptions(), Progress(False))
    found = index_tars(f"{tmp_path}/*train*.tar", PackOptions(), Progress(False), f"{tmp_path}/t")
    assert found["samples"] == 1


def test_a_split_with_bare_numbers_beside_one_with_names():
    with no_warnings():
        warn_of_odd_labels([{0: 9, 1: 9}, {7: 9}], ["fox", "owl"], "parquet", SourceOptions(), "it")


def test_a_class_list_that_may_start_with_a_title(tmp_path):
    source, classes = listed(tmp_path, {}), tmp_path / "c.txt"
    classes.write_text("Our pets\na\nb\n")
    with pytest.raises(ShardkitError, match="'Our pets', which may be a title"):
        pack(source, tmp_path / "out", classes=classes)
    classes.write_text('"Our pets"\na\nb\n')
    assert pack(source, tmp_path / "out", classes=classes).targets == [1, 2, 1]
