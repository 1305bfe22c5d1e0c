import gzip
import io
import lzma
import struct
import tarfile
import zipfile
import zlib

import numpy as np
import pytest
from sources.helpers import (
    images,
    jpeg,
    memory_under,
    read,
    read_splits,
    tar_bytes,
    write_files,
    zip_bytes,
)

from shardkit.errors import ShardkitError, ShardkitWarning
from shardkit.sources import files

FILES = {
    "dog/b.txt": b"before its image",
    **images("dog/b.jpg", "cat/x/" + "é" * 100 + ".png", "cat/a.1.jpg", "cat/._a.1.jpg"),
    "cat/notes.pdf": b"%PDF",
    "cat/a.1.txt": b"after its image",
}
WRITERS = {
    "a.zip": zip_bytes,
    "stored.zip": lambda files: zip_bytes(files, zipfile.ZIP_STORED),
    "bzip2.zip": lambda files: zip_bytes(files, zipfile.ZIP_BZIP2),
    "lzma.zip": lambda files: zip_bytes(files, zipfile.ZIP_LZMA),
    "a.tar": tar_bytes,
    "gnu.tar": lambda files: tar_bytes(files, format=tarfile.GNU_FORMAT),
    "a.tar.gz": lambda files: tar_bytes(files, "w:gz"),
    "a.tar.bz2": lambda files: tar_bytes(files, "w:bz2"),
    "no-extension": lambda files: tar_bytes(files, "w:xz"),
}
WNIDS = "n01440764", "n01443537", "n01484850"


def wrapped(wrapper, files):
    return {wrapper + name: data for name, data in files.items()}


@pytest.mark.parametrize("wrapper", ["", "./", "pets/", "a/b/"])
@pytest.mark.parametrize("name", WRITERS)
def test_an_archive_reads_like_its_folder(tmp_path, name, wrapper):
    expected = read(write_files(tmp_path / "folder", FILES))
    data = WRITERS[name](wrapped(wrapper, FILES) | {"__MACOSX/pets/._dog": b"x"})
    found = read(write_files(tmp_path, {name: data}) / name)
    assert found.kind == "archive"
    assert (found.items, found.classes) == (expected.items, ["cat", "dog"])
    assert found.left_out == ["cat/notes.pdf"]


def test_zip64_and_prepended_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    data = zip_bytes(FILES)
    assert b"PK\6\6" in data
    write_files(tmp_path, {"a.zip": b"#!/bin/sh\n" + data})
    assert read(tmp_path / "a.zip").items == read(write_files(tmp_path / "f", FILES)).items


def test_zip_names_in_any_encoding(tmp_path):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in "a/ü.jpg", "a/UU.jpg", "a/C.jpg", "b\\1.jpg":
            archive.writestr(name, jpeg())
        info = zipfile.ZipInfo("b/_.jpg")
        info.extra = (
            struct.pack("<HHBI", 0x7075, 13, 1, zlib.crc32(b"b/_.jpg")) + "b/ж.jpg".encode()
        )
        archive.writestr(info, jpeg())
    data = buffer.getvalue().replace(b"a/UU", "a/é".encode()).replace(b"a/C", "a/ñ".encode("cp437"))
    found = read(write_files(tmp_path, {"a.zip": data}) / "a.zip")
    assert [name for name, _ in found.labels] == [
        "a/é.jpg",
        "a/ñ.jpg",
        "a/ü.jpg",
        "b/1.jpg",
        "b/ж.jpg",
    ]


def test_the_last_piece_of_a_split_zip_is_explained(tmp_path):
    data = bytearray(zip_bytes(FILES))
    data[-18] = 1  # the disk's number
    with pytest.raises(ShardkitError, match="one piece of a split archive"):
        read(write_files(tmp_path, {"a.zip": bytes(data)}) / "a.zip")


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_splits_in_an_archive(tmp_path, name):
    contents = images("data/train/a/1.jpg", "data/val/b/1.jpg", "data/train/b/1.jpg")
    splits = read_splits(write_files(tmp_path, {name: WRITERS[name](contents)}) / name)
    assert (list(splits), splits["val"].labels) == (["train", "val"], [("b/1.jpg", 1)])


def test_wrapped_flat_folder_has_no_labels(tmp_path):
    write_files(tmp_path, {"a.zip": zip_bytes(images("faces/1.jpg", "faces/2.jpg"))})
    assert read(tmp_path / "a.zip").labels == [("1.jpg", None), ("2.jpg", None)]


def test_archives_side_by_side(tmp_path):
    train = zip_bytes(images("train/a/1.jpg", "train/b/1.jpg"))
    write_files(tmp_path / "s", {"train.zip": train, "val.tar": tar_bytes(images("b/2.jpg"))})
    assert read_splits(tmp_path / "s")["val"].labels == [("b/2.jpg", 1)]
    pieces = {f"part{n}.zip": zip_bytes(images(f"pets/{c}/1.jpg")) for n, c in enumerate("ab")}
    assert read(write_files(tmp_path / "p", pieces)).labels == [("a/1.jpg", 0), ("b/1.jpg", 1)]


def test_captions_far_behind_their_images_are_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LOOK_AHEAD", 1 << 20)
    contents = {f"p/{i}.jpg": bytes(1 << 20) for i in range(24)}
    contents |= {f"p/{i}.txt": b"%d" % i for i in range(24)}
    write_files(tmp_path, {"a.tgz": tar_bytes(contents, "w:gz")})
    (part,) = read(tmp_path / "a.tgz").source.parts
    with memory_under(8 << 20):
        captions = [item.fields["txt"] for item in part.read()]
    assert captions == [b"%d" % i for i in range(24)]


def test_links_escapes_and_repeats_in_a_tar(tmp_path):
    entries = [
        ("a/1.jpg", jpeg(0)),
        ("../b/out.jpg", jpeg()),
        ("/b/1.jpg", jpeg()),
        ("a/1.jpg", jpeg(1)),
    ]
    path = write_files(tmp_path, {"a.tar": tar_bytes(entries)}) / "a.tar"
    with tarfile.open(path, "a") as archive:
        for name, kind, target in [
            ("b/hard.jpg", tarfile.LNKTYPE, "a/1.jpg"),
            ("b/soft.jpg", tarfile.SYMTYPE, "../a/1.jpg"),
            (
                "b/outside.jpg",
                tarfile.SYMTYPE,
                str(write_files(tmp_path, images("x.jpg")) / "x.jpg"),
            ),
            ("b/loop.jpg", tarfile.SYMTYPE, "loop.jpg"),
        ]:
            info = tarfile.TarInfo(name)
            info.type, info.linkname = kind, target
            archive.addfile(info)
    found = read(path)
    assert {item.name: item.image for item in found.items} == {
        **dict.fromkeys(["a/1.jpg", "b/hard.jpg", "b/soft.jpg"], jpeg(1)),
        "b/1.jpg": jpeg(0),
    }
    assert found.errors.keys() == {"../b/out.jpg", "b/outside.jpg", "b/loop.jpg"}


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz"])
def test_a_cut_archive_is_refused(tmp_path, name):
    data = WRITERS[name](images("a/1.jpg", "b/1.jpg"))
    between_members = 512 + -(-len(jpeg()) // 512) * 512
    for length in (between_members, 700) if name == "a.tar" else (len(data) // 2, len(data) - 3):
        with pytest.raises(ShardkitError, match=f"{name} is not a whole"):
            read(write_files(tmp_path, {name: data[:length]}) / name)


def test_zip_members_that_are_damaged_or_lie_about_their_size(tmp_path):
    data = bytearray(zip_bytes(images("a/1.jpg", "a/2.jpg") | {"b/bomb.jpg": bytes(32 << 20)}))
    data[100] ^= 1
    size_field = data.rfind(b"PK\1\2") + 24
    data[size_field : size_field + 4] = (100_000).to_bytes(4, "little")
    with memory_under(4 << 20):
        found = read(write_files(tmp_path, {"a.zip": bytes(data)}) / "a.zip")
    assert found.errors.keys() == {"a/1.jpg", "b/bomb.jpg"}


def test_a_zip_member_gets_no_larger_dictionary_than_it_can_fill(tmp_path):
    data = bytearray(zip_bytes(images("1.jpg"), zipfile.ZIP_LZMA))
    dictionary_size = data.index(b"1.jpg") + 10
    data[dictionary_size : dictionary_size + 4] = (900 << 20).to_bytes(4, "little")
    with memory_under(4 << 20):
        found = read(write_files(tmp_path, {"a.zip": bytes(data)}) / "a.zip")
    assert found.items[0].image == jpeg()


def test_an_xz_dictionary_that_does_not_fit_in_memory(tmp_path, monkeypatch):
    def refuse(*_):
        raise MemoryError

    write_files(tmp_path, {"a.tar.xz": tar_bytes(FILES, "w:xz")})
    monkeypatch.setattr(lzma.LZMAFile, "read", refuse)
    with pytest.raises(ShardkitError, match=r"a\.tar\.xz: there is not enough memory"):
        read(tmp_path / "a.tar.xz")


def test_a_run_of_extended_headers_does_not_pile_up(tmp_path):
    def extended(key):
        info = tarfile.TarInfo("1.jpg")
        info.pax_headers = {key: "x" * 500_000}
        return info.tobuf()[:-512]

    run = b"".join(extended(f"{kind}.{i}") for i in range(10) for kind in ("any", "GNU.sparse"))
    write_files(tmp_path, {"a.tar": run + tar_bytes(images("1.jpg", "2.jpg"))})
    with memory_under(5 << 20):
        found = read(tmp_path / "a.tar")
    assert found.labels == [("2.jpg", None)]
    assert found.errors == {"1.jpg": "it is sparse or not a file"}


def test_links_do_not_rewind_a_compressed_tar(tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as archive:
        for i in range(3):
            file, link = tarfile.TarInfo(f"a/{i}.jpg"), tarfile.TarInfo(f"b/{i}.jpg")
            file.size, link.type, link.linkname = 1, tarfile.LNKTYPE, file.name
            archive.addfile(file, io.BytesIO(b"%d" % i))
            archive.addfile(link)
    monkeypatch.setattr(gzip.GzipFile, "seek", forward_only(gzip.GzipFile.seek))
    assert b"".join(item.image for item in read(tmp_path / "a.tgz").items) == b"012012"


def forward_only(seek):
    def checked(stream, offset, whence=io.SEEK_SET):
        assert whence != io.SEEK_SET or offset >= stream.tell()
        return seek(stream, offset, whence)

    return checked


def train_tars():
    return {f"{w}.tar": tar_bytes(images(f"{w}_2.JPEG", f"{w}_1.JPEG")) for w in reversed(WNIDS)}


TRAIN_LABELS = [(f"{w}/{w}_{i}.JPEG", label) for label, w in enumerate(WNIDS) for i in (1, 2)]


@pytest.mark.parametrize("mode", ["w", "w:gz", None])
def test_tar_of_tars(tmp_path, mode):
    write_files(tmp_path, {"t.tar": tar_bytes(train_tars(), mode)} if mode else train_tars())
    found = read(tmp_path / "t.tar" if mode else tmp_path)
    assert (found.classes, found.labels) == (list(WNIDS), TRAIN_LABELS)
    assert found.items[0].image == jpeg(1)


def test_class_tars_with_other_names(tmp_path):
    inner = {
        "cat.tar": tar_bytes(images("cat/1.jpg")),
        "dog.tgz": tar_bytes(images("1.jpg"), "w:gz"),
    }
    write_files(tmp_path, {"a.tar": tar_bytes(inner)})
    assert read(tmp_path / "a.tar").labels == [("cat/1.jpg", 0), ("dog/1.jpg", 1)]


def test_nesting_has_a_limit(tmp_path):
    data = tar_bytes(images("a/1.jpg", "b/1.jpg"))
    for _ in range(2):
        data = tar_bytes({"inner.tar": data})
    assert len(read(write_files(tmp_path, {"a.tar": data}) / "a.tar").items) == 2
    with pytest.raises(ShardkitError, match="limit of nesting"):
        read(write_files(tmp_path, {"a.tar": tar_bytes({"inner.tar": data})}) / "a.tar")


def devkit():
    """Ids 1 to 3 are classes, not in sorted order; id 4 is an inner node of the hierarchy."""
    from scipy.io import savemat

    rows = [(1, WNIDS[2], 0), (2, WNIDS[0], 0), (3, WNIDS[1], 0), (4, "n00001740", 3)]
    synsets = np.array(rows, [("ILSVRC2012_ID", "O"), ("WNID", "O"), ("num_children", "O")])
    savemat(meta := io.BytesIO(), {"synsets": synsets.reshape(-1, 1)})
    kit = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": b"1\n2\n1\n"}
    return wrapped("ILSVRC2012_devkit_t12/data/", kit)


VAL = images(*(f"ILSVRC2012_val_{i:08d}.JPEG" for i in (3, 1, 2)))
VAL_LABELS = list(zip(sorted(VAL), (2, 0, 2), strict=True))


def test_validation_tar_with_the_devkit(tmp_path):
    val = write_files(tmp_path / "in", {"ILSVRC2012_img_val.tar": tar_bytes(VAL)})
    val /= "ILSVRC2012_img_val.tar"
    with pytest.warns(ShardkitWarning, match="--labels"):
        assert read(val).items[0].label is None
    write_files(tmp_path / "kit", devkit())
    assert read(val, labels=tmp_path / "kit").labels == VAL_LABELS
    write_files(val.parent, {"ILSVRC2012_devkit_t12.tar.gz": tar_bytes(devkit(), "w:gz")})
    assert (read(val).labels, read(val).classes) == (VAL_LABELS, list(WNIDS))

    write_files(val.parent, {"ILSVRC2012_img_train.tar": tar_bytes(train_tars())})
    splits = read_splits(val.parent)
    assert (splits["train"].labels, splits["val"].labels) == (TRAIN_LABELS, VAL_LABELS)


def test_ground_truth_alone_is_refused(tmp_path):
    truth = write_files(tmp_path, {"ILSVRC2012_validation_ground_truth.txt": "1\n2\n3\n"})
    with pytest.raises(ShardkitError, match=r"meta\.mat"):
        read(
            write_files(tmp_path / "val", VAL),
            labels=truth / "ILSVRC2012_validation_ground_truth.txt",
        )


def test_kaggle_layout(tmp_path):
    rows = [f"{name[:-5]},{WNIDS[label]} 1 2 3 4 \n" for name, label in reversed(VAL_LABELS)]
    pictures = wrapped("train/", images(*dict(TRAIN_LABELS))) | wrapped("val/", VAL)
    contents = wrapped("ILSVRC/Data/CLS-LOC/", pictures | images("test/ILSVRC2012_test_1.JPEG")) | {
        "ILSVRC/Annotations/CLS-LOC/val/1.xml": b"<a/>",
        "LOC_val_solution.csv": "".join(["ImageId,PredictionString\n", *rows]).encode(),
    }
    root = write_files(tmp_path / "root", contents)
    write_files(tmp_path, {"a.zip": zip_bytes(contents)})
    for location in (root, root / "ILSVRC/Data/CLS-LOC", tmp_path / "a.zip"):
        splits = read_splits(location)
        assert (splits["train"].labels, splits["val"].labels) == (TRAIN_LABELS, VAL_LABELS)
        assert splits["test"].items[0].label is None
        assert not any(name.endswith(".xml") for name in splits["train"].left_out)


def test_tiny_imagenet(tmp_path):
    contents = images("train/n1/images/1.JPEG", "train/n2/images/1.JPEG", "val/images/val_0.JPEG")
    contents |= {"val/val_annotations.txt": b"val_0.JPEG\tn2\t0\t32\t44\t62\n"}
    write_files(tmp_path, {"a.zip": zip_bytes(wrapped("tiny-imagenet-200/", contents))})
    assert read_splits(tmp_path / "a.zip")["val"].labels == [("val_0.JPEG", 1)]


def test_labels_for_an_archive(tmp_path):
    contents = {"a.zip": zip_bytes(images("train/x.jpg", "train/y.jpg", "train/z.jpg"))}
    write_files(tmp_path, contents | {"l.csv": "id,breed\ny,pug\nx,akita\n", "no.csv": "id,y\nq,1"})
    found = read(tmp_path / "a.zip", labels=tmp_path / "l.csv")
    assert (found.labels, found.classes) == ([("x.jpg", 0), ("y.jpg", 1)], ["akita", "pug"])
    assert found.errors == {"z.jpg": "it has no label in l.csv"}
    with pytest.raises(ShardkitError, match="names none of the images"):
        read(tmp_path / "a.zip", labels=tmp_path / "no.csv")


def test_a_bad_table_inside_an_archive_is_named_with_it(tmp_path):
    contents = images("train/n1/1.JPEG", "val/0.JPEG") | {"val/val_annotations.txt": b"0.JPEG\tn2"}
    with pytest.raises(ShardkitError, match=r"a\.zip/val/val_annotations\.txt: the class 'n2'"):
        read_splits(write_files(tmp_path, {"a.zip": zip_bytes(contents)}) / "a.zip")


def test_an_endless_path_among_the_labels_costs_little(tmp_path):
    table = f"path,label\nx.jpg,1\n{'a/' * 10_000}y.jpg,2\n"
    write_files(tmp_path, {"a.zip": zip_bytes(images("x.jpg")), "l.csv": table})
    with memory_under(4 << 20):
        assert read(tmp_path / "a.zip", labels=tmp_path / "l.csv").labels == [("x.jpg", 1)]


def zip_with_class(tmp_path, raw):
    mark = "X" * len(raw)
    data = zip_bytes({"fox/a.jpg": jpeg(), f"{mark}/{mark}.jpg": jpeg()})
    return (
        write_files(tmp_path, {"a.zip": data.replace(mark.encode() + b"/", raw + b"/")}) / "a.zip"
    )


@pytest.mark.parametrize("name", ["Möwe", "été à Paris", "Größe", "20°", "Ñandú"])
def test_a_zips_classes_in_cp437(tmp_path, name):
    assert name in read(zip_with_class(tmp_path, name.encode("cp437"))).classes


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("сова", "cp866"), ("еда", "cp866"), ("Möwe", "cp1252"), ("狗", "gbk"), ("猫", "shift_jis")],
)
def test_a_zips_classes_in_another_code_page(tmp_path, name, encoding):
    path = zip_with_class(tmp_path, name.encode(encoding))
    with pytest.raises(ShardkitError, match="--encoding"):
        read(path)
    assert name in read(path, encoding=encoding).classes
    assert len(read(path, kind="flat").items) == 2
