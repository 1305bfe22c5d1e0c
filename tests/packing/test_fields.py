"""Text stays as it was written, and numbers are numbers."""

import functools
import json

import numpy as np
import pytest
from sources.helpers import images, jpeg, no_warnings, tar_bytes, write_files, zip_bytes

import shardkit
from shardkit import Dataset, ShardkitError
from shardkit.packing import fields, opening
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


def as_text(patch):
    patch.setattr(opening, "SourceOptions", functools.partial(SourceOptions, typed_cells=False))


@pytest.mark.parametrize(
    "rows",
    [
        ['{"zip": "12345", "city": "Ulm"}'] * 2,
        ['{"Name": "a", "zip": "12345"}'] * 2,
        ['{"zip": "12345"}', '{"a": "b", "zip": "12345"}'],
        ['{"n": 1, "zip": "12345"}'] * 2,
    ],
)
def test_its_json_strings_stay_strings(tmp_path, monkeypatch, rows):
    as_text(monkeypatch)
    files = images("0.jpg", "1.jpg") | {f"{i}.json": row for i, row in enumerate(rows)}
    dataset = pack(write_files(tmp_path / "in", files), tmp_path / "out")
    assert dataset.column("zip").tolist() == ["12345"] * 2


def test_appended_cells_take_the_datasets_types(tmp_path):
    pack(listed(tmp_path, {"code": ["12", "007", "3"], "n": "123"}), tmp_path / "out")
    more = write_files(tmp_path, {"3.jpg": jpeg(3)}) / "more.csv"
    more.write_text("path,label,code,n\n3.jpg,a,13,007\n")
    with pytest.raises(ShardkitError, match=r"'n' is numbers in the dataset.*'007'.*--overwrite"):
        pack(more, tmp_path / "out", append=True)
    more.write_text("path,label,code,n\n3.jpg,a,13,NA\n")
    grown = pack(more, tmp_path / "out", append=True)
    assert json.loads(grown[3].fields["json"]) == {"code": "13", "n": None}


def test_a_dataset_that_stores_its_cells_as_text(tmp_path, monkeypatch):
    source = listed(tmp_path, {name: cells for name, (cells, _) in COLUMNS.items()})
    with monkeypatch.context() as patch:
        as_text(patch)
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
    with pytest.warns(shardkit.ShardkitWarning, match=r"cp1251\.jpg .*keeps its bytes.*--encoding"):
        shardkit.pack(source, tmp_path / "odd", workers=0)
    assert text.encode("cp1251") in [sample.fields[field] for sample in Dataset(tmp_path / "odd")]
    alone = write_files(tmp_path / "alone", {n: d for n, d in files.items() if "1251" in n})
    with pytest.raises(ShardkitError, match=rf"cp1251\.jpg has a field '{field}'.*--encoding"):
        pack(alone, tmp_path / "out")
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


def with_notes(root, numbers, names):
    """A tar whose samples have one of so many rare fields, and but for the first a caption."""
    files = {}
    for i in numbers:
        files |= {f"{i}.jpg": jpeg(i), f"{i}.cls": b"%d" % (i % 2), f"{i}.note{i % names}": b"x"}
        files |= {f"{i}.txt": b"A"} if i else {}
    return write_files(root, {"a.tar": tar_bytes(files)}) / "a.tar"


def test_a_few_rare_fields_are_in_every_sample(tmp_path):
    dataset = pack(with_notes(tmp_path, range(20), 8), tmp_path / "out")
    assert {len(sample.fields) for sample in dataset} == {11}


def test_many_rare_fields_cost_the_other_samples_nothing(tmp_path):
    dataset = pack(with_notes(tmp_path, range(20), 20), tmp_path / "out")
    assert [set(s.fields) for s in dataset] == [
        {"jpg", "cls", "txt", f"note{i}"} for i in range(20)
    ]
    (batch,) = shardkit.Reader(dataset, 20, shuffle=False, fields=("note1",))
    assert list(batch.fields["note1"]) == [b"", b"x", *[b""] * 18]


@pytest.mark.parametrize("all_padded", [False, True])
@pytest.mark.parametrize("lost", ["shard-000000.tar", "shard-000001.tar", "index-1.bin"])
def test_a_repair_pads_as_the_pack_did(tmp_path, monkeypatch, all_padded, lost):
    out = tmp_path / "out"
    with monkeypatch.context() as patch:
        if all_padded:  # as version 0.1 packed
            as_text(patch)
            patch.setattr(fields, "MOST_RARE_PADDED", 99)
        pack(with_notes(tmp_path, range(12), 12), out)
        pack(source := with_notes(tmp_path, range(16), 12), out, append=True)
    before = (out / lost).read_bytes()
    (out / lost).unlink()
    pack(source, out, repair=True)
    assert (out / lost).read_bytes() == before


def test_too_many_field_names_are_refused(tmp_path):
    samples = [{"image": jpeg()} | {f"note{i}": b"x" for i in range(10_001)}]
    with pytest.raises(ShardkitError, match="more than 10,000 fields"):
        pack(samples, tmp_path / "out")


def test_a_split_key_within_the_sources_own_splits(tmp_path):
    files = {}
    for i, name in enumerate(["train/a", "train/b", "val/c", "val/d"]):
        files |= {
            f"{name}.jpg": jpeg(i),
            f"{name}.json": json.dumps({"split": ["train", "val"][i % 2]}),
        }
    with no_warnings():
        assert (
            shardkit.pack(write_files(tmp_path / "in", files), tmp_path / "out", workers=0).samples
            == 4
        )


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
