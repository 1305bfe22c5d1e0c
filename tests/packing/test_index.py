import hashlib
import io
import json
import subprocess
import sys
import tarfile
import warnings

import numpy as np
import pytest
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.pictures import encode, picture, write_dataset
from support.servers import s3_server

from shardkit import Dataset, Reader, ShardkitError, ShardkitWarning, pack
from shardkit.format.record import Codec
from shardkit.imaging.convert import decode_rgb
from shardkit.inspection.verify import verify
from shardkit.packing import index_scan
from shardkit.packing.index import index_tars
from shardkit.packing.options import PackOptions
from shardkit.progress import Progress
from shardkit.reading.dataset import index_of
from shardkit.storage import open_store, stream

pytestmark = pytest.mark.filterwarnings("ignore:.*pass --label-column none|.*like ids")

PIXELS = picture(40, 32)
JPEG = encode(PIXELS)


@pytest.fixture(autouse=True)
def short_reads(monkeypatch):
    monkeypatch.setattr(stream, "BLOCK_BYTES", 3000)


def index(source, output=None, storage_options=None, **options):
    return index_tars(str(source), PackOptions(**options), Progress(False), output, storage_options)


def archive(members, format=tarfile.PAX_FORMAT):
    """Members are (name, data); None for data is a folder, and a string is a link."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            if data is None:
                info.type = tarfile.DIRTYPE
            elif isinstance(data, str):
                info.type, info.linkname = tarfile.SYMTYPE, data
            else:
                info.size = len(data)
            tar.addfile(info, io.BytesIO(data) if info.size else None)
    return file.getvalue()


def good(*numbers):
    return [m for i in numbers for m in [(f"{i}.cls", b"%d" % i), (f"{i}.jpg", JPEG)]]


def labels(location, **options):
    """As Reader delivers them, from a dataset that `verify` finds sound to the last byte."""
    assert verify(open_store(location, options.get("storage_options")), True, progress=False).ok
    with Reader(location, 4, **options) as reader:
        return [label for batch in reader for label in batch.labels.tolist()]


def skipped(folder):
    lines = map(json.loads, (folder / "skipped.jsonl").read_text().splitlines())
    return {line["name"]: line["reason"] for line in lines}


def tars(folder):
    return {
        p.name: (hashlib.sha256(p.read_bytes()).digest(), p.stat().st_mtime_ns)
        for p in folder.glob("*.tar")
    }


@pytest.fixture
def shards(tmp_path):
    folder = tmp_path / "wds"
    folder.mkdir()
    with webdataset.ShardWriter(f"{folder}/train-%03d.tar", maxcount=12, verbose=0) as writer:
        for i in range(30):
            image = encode(picture(30 + i, 40, i))
            sample = {"jpg": image, "cls": i % 7, "txt": f"caption {i}", "json": {"n": i}}
            writer.write({"__key__": f"part/{i % 12}", **sample})  # keys repeat between shards
    return folder


def test_reader_sees_what_webdataset_sees_and_the_tars_are_untouched(shards):
    before = tars(shards)
    command = [sys.executable, "-m", "shardkit", "index", shards, "--json"]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (result["samples"], result["shards"], result["skipped"]) == (30, 3, 0)
    theirs = list(webdataset.WebDataset(f"{shards}/train-{{000..002}}.tar", shardshuffle=False))
    assert labels(shards) == [int(sample["cls"]) for sample in theirs]
    with Reader(shards, 8, shuffle=True, fields="txt", buffer_bytes=100_000) as reader:
        for batch in reader:
            for i, image, text in zip(
                batch.indices, batch.images, batch.fields["txt"], strict=True
            ):
                assert text == theirs[i]["txt"]
                wanted = np.asarray(Image.open(io.BytesIO(theirs[i]["jpg"])))
                assert np.abs(image.transpose(1, 2, 0) - wanted.astype(int)).max() <= 2
    assert Dataset(shards)[13].key == "part/1.jpg"
    assert tars(shards) == before


@pytest.mark.ray
def test_ray_workers_give_the_same_files(shards, tmp_path):
    from packing.offline import offline

    index(shards, output=str(tmp_path / "alone"))
    command = [sys.executable, "-m", "shardkit", "index", shards, "--workers", 2]
    subprocess.run(offline(command), capture_output=True, check=True, timeout=120)
    for name in "index.bin", "manifest.json":
        assert (shards / name).read_bytes() == (tmp_path / "alone" / name).read_bytes()


def test_each_byte_is_read_once(shards, monkeypatch):
    store, read = type(open_store(shards)), []
    original = store.stream_into

    def counting(self, name, offset, out, **options):
        read.append(len(out))
        original(self, name, offset, out, **options)

    monkeypatch.setattr(store, "stream_into", counting)
    assert index(shards)["bytes"] == sum(read)


def test_every_kind_of_picture_is_read_upright_and_plain_ones_by_the_kernel(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    cmyk = io.BytesIO()
    Image.fromarray(PIXELS).convert("CMYK").save(cmyk, "JPEG")
    kinds = [
        ("a.JPEG", JPEG, Codec.JPEG),
        ("b.jpg", encode(PIXELS, progressive=True), Codec.JPEG),
        ("c.jpg", encode(PIXELS[..., 0]), Codec.JPEG),
        ("d.jpg", encode(PIXELS, "PNG"), Codec.PNG),
        ("e.jpg", encode(PIXELS, exif=turned), Codec.OTHER),
        ("f.jpg", cmyk.getvalue(), Codec.OTHER),
        ("g.png", encode(np.dstack([PIXELS, PIXELS[..., 0]]), "PNG"), Codec.OTHER),
        ("h.png", encode(PIXELS, "PNG", exif=turned), Codec.OTHER),
        ("i.png", encode(PIXELS[..., 0], "PNG", transparency=9), Codec.OTHER),
        ("j.webp", encode(PIXELS, "WEBP"), Codec.OTHER),
    ]
    (tmp_path / "x.tar").write_bytes(archive([kind[:2] for kind in kinds]))
    index(tmp_path)
    assert list(index_of(Dataset(tmp_path)).records(0, 10)["codec"]) == [k[2] for k in kinds]
    with Reader(tmp_path, 10) as reader:
        (batch,) = reader
    for image, (_, data, _) in zip(batch.images, kinds, strict=True):
        assert np.abs(image.transpose(1, 2, 0) - decode_rgb(data).astype(int)).max() <= 2
    assert set(batch.labels) == {-1}


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_long_names_clutter_and_joined_archives(tmp_path, format):
    long = "ü/" + "n" * 150
    first = [("ü", None), ("README", b"hello"), (f"{long}.jpg", JPEG), (f"{long}.cls", b"5\n")]
    mac = [("._1.cls", b"x"), ("1.cls", b"1"), ("._1.jpg", b"x"), ("1.jpg", JPEG)]
    second = [("__meta__/a.json", b"{}"), *mac, *good(2)]
    (tmp_path / "x.tar").write_bytes(archive(first, format) + archive(second, format))
    (tmp_path / "._x.tar").write_bytes(b"clutter")
    assert index(tmp_path)["skipped"] == 0
    assert labels(tmp_path) == [5, 1, 2]
    assert Dataset(tmp_path)[0].key == f"{long}.jpg"


def test_a_large_file_that_is_no_sample_does_not_cost_the_one_before_it(tmp_path, monkeypatch):
    monkeypatch.setattr(index_scan, "_MOST_BYTES", 20_000)
    large = [("NOTES", bytes(30_000)), *good(2), *good(3), ("3.bin", bytes(30_000))]
    (tmp_path / "x.tar").write_bytes(archive(good(1) + large))
    index(tmp_path)
    assert (labels(tmp_path), list(skipped(tmp_path))) == ([1, 2], ["x.tar/3"])


def test_a_key_in_double_underscores_is_a_sample_as_for_webdataset(tmp_path):
    (tmp_path / "x.tar").write_bytes(archive([("__a__.jpg", JPEG), *good(1)]))
    theirs = list(webdataset.WebDataset(str(tmp_path / "x.tar"), shardshuffle=False))
    assert index(tmp_path)["samples"] == len(theirs) == 2


def test_bad_samples_are_listed_and_left_out(tmp_path):
    bad = {
        "cut": ([("cut.jpg", JPEG[:-200])], "truncated"),
        "html": ([("html.jpg", b"<html>")], "HTML"),
        "bare": ([("bare.cls", b"1")], "no image"),
        "link": ([("link.jpg", "0.jpg"), ("link.cls", b"1")], "link"),
        "apart": ([("apart.jpg", JPEG)], "not adjacent"),
        "cat": ([(f"cat.{i}.jpg", JPEG) for i in range(101)], "share the key"),
    }
    members = [m for i, (each, _) in enumerate(bad.values()) for m in each + good(i)]
    (tmp_path / "a.tar").write_bytes(archive([*members, ("apart.cls", b"3")]))
    (tmp_path / "b.tar").write_bytes(archive([("only.txt", b"no picture")]))
    with pytest.raises(ShardkitError, match=r"--max-errors allows 2(.|\n)*a.tar/apart"):
        index(tmp_path, max_errors=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tar", "b.tar"]
    assert (index(tmp_path, max_errors=7)["skipped"], labels(tmp_path)) == (7, list(range(6)))
    listed = skipped(tmp_path)
    assert all(reason in listed[f"a.tar/{key}"] for key, (_, reason) in bad.items())


def test_a_cut_tar_gives_its_whole_samples_and_a_warning(tmp_path):
    whole = archive(good(0, 1, 2))
    (tmp_path / "a.tar").write_bytes(whole[: whole.index(b"2.jpg") + 700])
    (tmp_path / "b.tar").write_bytes(whole)
    (tmp_path / "c.tar").touch()
    with pytest.warns(ShardkitWarning, match=r"[ac]\.tar is damaged: it is cut short"):
        index(tmp_path, max_errors=3)
    assert labels(tmp_path) == [0, 1, 0, 1, 2]
    assert skipped(tmp_path).keys() == {"a.tar", "a.tar/2", "c.tar"}


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 9000), st.binary(max_size=9)), max_size=3), st.booleans())
def test_whatever_is_indexed_of_a_damaged_tar_can_be_read(tmp_path_factory, changes, cut):
    folder = tmp_path_factory.mktemp("damaged")
    data = bytearray(archive([(f"{'n' * 120}.jpg", JPEG), *good(1, 2)]))
    for place, new in changes:
        data[place : None if cut else place + len(new)] = new
    (folder / "a.tar").write_bytes(archive(good(7)))
    (folder / "b.tar").write_bytes(data)
    with warnings.catch_warnings(action="ignore"):
        samples = index(folder, label_column="none", max_errors=9)[
            "samples"
        ]  # a garbled label stops
    assert len(labels(folder)) == samples


def test_columns_and_classes(shards, tmp_path):
    index(shards, label_column="n")
    assert labels(shards) == list(range(30))
    index(shards, label_column="none", overwrite=True)
    assert labels(shards) == [-1] * 30
    (tmp_path / "classes.txt").write_text("".join(f"caption {29 - i}\n" for i in range(30)))
    index(shards, label_column="txt", classes=str(tmp_path / "classes.txt"), overwrite=True)
    assert (labels(shards), Dataset(shards).classes[0]) == (list(range(30))[::-1], "caption 29")
    for column in "label_column", "image_column":
        with pytest.raises(ShardkitError, match="misspelt"):
            index(shards, **{column: "misspelt"}, overwrite=True)
    assert len(Dataset(shards)) == 30


def test_tars_sorted_by_class_make_a_shuffling_reader_warn(tmp_path):
    members = [m for i in range(60) for m in [(f"{i}.jpg", JPEG), (f"{i}.cls", b"%d" % (i // 20))]]
    (tmp_path / "x.tar").write_bytes(archive(members))
    index(tmp_path)
    with pytest.warns(ShardkitWarning, match="few classes"):
        Reader(tmp_path, 4, shuffle=True, buffer_bytes=50_000)


def test_splits_that_share_a_folder_are_indexed_through_links(shards):
    (shards / "val-000.tar").write_bytes(archive(good(8, 9)))
    index(shards / "train-{000..001}.tar", output=str(shards / "train"))
    index(shards / "val-*.tar", output=str(shards / "val"))
    moved = shards.rename(shards.with_name("moved"))
    assert (len(labels(moved / "train")), labels(moved / "val")) == (24, [8, 9])
    assert not (moved / "manifest.json").exists()
    with pytest.raises(ShardkitError, match=r"no file .*train-003\.tar"):
        index(moved / "train-{000..003}.tar")


def test_nobody_elses_files_are_replaced(shards, tmp_path):
    (shards / "manifest.json").write_text('{"mine": true}')
    with pytest.raises(ShardkitError, match="--output"):
        index(shards, overwrite=True)
    (shards / "manifest.json").rename(shards / "index.bin")
    with pytest.raises(ShardkitError, match=r"index\.bin is in the way"):
        index(shards)
    (shards / "index.bin").unlink()
    index(shards)
    with pytest.raises(ShardkitError, match="indexed already"):
        index(shards)
    packed, before = write_dataset(tmp_path / "packed", [3]), tars(shards)
    with pytest.raises(ShardkitError, match="made by `shardkit pack`"):
        index(packed, overwrite=True)
    with pytest.raises(ShardkitError, match="holds something else"):
        pack(packed, shards, overwrite=True)
    assert tars(shards) == before


@pytest.mark.parametrize("name", ["x.tar.gz", "x.tar"])
def test_compressed_and_missing_tars_are_explained(tmp_path, name):
    with pytest.raises(ShardkitError, match="no tar in"):
        index(tmp_path)
    tarfile.open(tmp_path / name, "w:gz").close()
    with pytest.raises(ShardkitError, match="is compressed"):
        index(tmp_path)


def test_tars_in_a_bucket(shards):
    with s3_server() as make:
        bucket = make()
        url = bucket.upload(shards, "wds")
        index(url, storage_options=bucket.options)
        index(shards)
        assert bucket.contents("wds") == {p.name: p.read_bytes() for p in shards.iterdir()}
        assert labels(url, storage_options=bucket.options) == labels(shards)
