import io
import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from packing.support import class_folder, contents, jpeg, skipped, stored_jpeg
from PIL import Image
from sources.helpers import memory_under, write_files
from support.pictures import encode, picture

import shardkit
from shardkit import Dataset, ShardkitError

PIXELS = picture(20, 12, 0)
PNG = encode(PIXELS, "PNG")

pytestmark = pytest.mark.filterwarnings("ignore:All labelled samples")


def pack(samples, dest, **options):
    shardkit.pack(samples, dest, **{"workers": 0, "shuffle": False} | options)
    return Dataset(dest)


def dicts(count=6):
    for n in range(count):
        yield {"image": jpeg(n % 50), "label": ["owl", "cat"][n % 2], "key": f"k{n}", "score": n}


def test_dicts_keep_their_keys_labels_and_fields(tmp_path):
    more = {"caption": "é", "box": np.arange(2), "bin": b"\0\1", "depth": Image.fromarray(PIXELS)}
    packed = pack((each | more for each in dicts()), tmp_path / "a")
    assert (packed.classes, packed.targets) == (["cat", "owl"], [1, 0] * 3)
    fields = packed[3].fields
    assert np.array_equal(Image.open(io.BytesIO(fields.pop("depth.png"))), PIXELS)
    assert json.loads(fields.pop("json")) == {"box": [0, 1], "score": 3}
    assert np.load(io.BytesIO(fields.pop("box.npy"))).tolist() == [0, 1]
    assert fields == {"jpg": stored_jpeg(3), "cls": b"0", "txt": "é".encode(), "bin": b"\0\1"}
    assert packed[3].key == "k3"


def test_every_form_of_a_picture(tmp_path):
    import torch

    path = write_files(tmp_path, {"a.png": PNG}) / "a.png"
    planes = torch.tensor(PIXELS).permute(2, 0, 1)
    turned = Image.fromarray(PIXELS).transpose(Image.Transpose.ROTATE_180)
    turned.getexif()[274] = 3
    forms = [PIXELS, PNG, path, str(path), Image.open(path), Image.open(path).convert("RGBA")]
    forms += [turned, planes, planes / 255, planes.numpy(), PIXELS.astype(np.uint16) * 257]
    packed = pack(({"image": form} for form in forms), tmp_path / "out")
    assert [np.array_equal(sample.image(), PIXELS) for sample in packed] == [True] * len(forms)
    assert [sample.key for sample in packed][:4] == ["0", "1", "a.png", "a.png"]


def test_bad_pictures_are_listed_by_position(tmp_path):
    samples = [*dicts(2), {"image": b"text", "key": "x"}, {"image": tmp_path / "gone.jpg"}]
    samples += [{"image": None}, {"image": Image.open(io.BytesIO(PNG[:100]))}]
    assert len(pack(samples, tmp_path / "a", max_errors=4)) == 2
    names = [line["name"] for line in skipped(tmp_path / "a")]
    assert names == ["sample 2 (x)", "sample 3 (gone.jpg)", "sample 4", "sample 5"]
    with pytest.raises(ShardkitError, match=r"(?s)4 files or samples are bad.*sample 2 \(x\)"):
        pack(samples, tmp_path / "b", max_errors=3)
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"pixels": PNG}, "no 'image'.*pixels"),
        ({"image": 7}, "type int"),
        ({"image": PNG, "label": 0.5}, "label 0.5"),
        ({"image": PNG, "label": -2}, "label -2"),
        ({"image": PIXELS / 127 - 1}, "from 0 to 1"),
        ({"image": np.zeros((5, 5, 5), np.uint8)}, r"shape \(5, 5, 5\)"),
        ({"image": PNG, "json": b"{}", "score": 1}, "'json'"),
        ("a.jpg", "type str"),
    ],
)
def test_a_sample_of_the_wrong_form(tmp_path, sample, message):
    with pytest.raises(ShardkitError, match=f"Sample 2.*{message}"):
        pack([*dicts(2), sample], tmp_path / "out")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (iter(()), {}, "no samples"),
        (7, {}, "type int"),
        ({"train": [], "test": []}, {}, "each split"),
        ([], {"repair": True}, "cannot repair"),
        ([], {"kind": "list"}, "applies to files"),
    ],
)
def test_unusable_sources(tmp_path, source, options, message):
    with pytest.raises(ShardkitError, match=message):
        pack(source, tmp_path / "out", **options)


def test_an_old_dataset_outlasts_a_failure_and_can_be_the_source(tmp_path):
    def failing():
        yield from dicts(1100)
        raise OSError("no network")

    old, before = pack(dicts(), tmp_path), contents(tmp_path)
    with pytest.raises(ShardkitError, match="overwrite=True"):
        pack(dicts(), tmp_path)
    with pytest.raises(ShardkitError, match=r"sample 1100: .*no network"):
        pack(failing(), tmp_path, overwrite=True)
    assert contents(tmp_path) == before
    again = pack((old[n % 2] for n in range(1100)), tmp_path, overwrite=True)
    assert [sample.key for sample in again] == ["k0", "k1"] * 550


@pytest.mark.parametrize("format", ["jpeg", "webp"])
def test_a_dataset_keeps_its_bytes(tmp_path, format):
    big = [{"image": picture(300, 280, 0), "label": "eel", "txt": "big"}, *dicts()]
    first = pack(big, tmp_path / "a", size=0, format=format)
    second = pack(first, tmp_path / "b")
    assert (list(second), second.classes) == (list(first), first.classes)
    assert pack(first, tmp_path / "c", size=28)[0].image().shape == (28, 30, 3)


def test_a_selection_is_packed_without_its_weights(tmp_path):
    chosen = pack(dicts(), tmp_path / "a").select([1, 4])
    with pytest.warns(shardkit.ShardkitWarning, match="Weights are not packed"):
        packed = pack(chosen.weighted(3), tmp_path / "b")
    assert [(s.key, s.fields) for s in packed] == [(s.key, s.fields) for s in chosen]


def test_torch_datasets(tmp_path):
    from torch.utils.data import Subset
    from torchvision.datasets import ImageFolder

    folder = ImageFolder(class_folder(tmp_path / "in", 6))
    (tmp_path / "in/dog/00001.jpg").write_bytes(b"text")
    packed = pack(Subset(folder, [5, 2, 0]), tmp_path / "out", format="png")
    assert (packed.classes, packed.targets) == (folder.classes, [2, 0])
    assert np.array_equal(packed[0].image(), folder[5][0])
    assert [line["name"] for line in skipped(tmp_path / "out")] == ["sample 1"]


@pytest.mark.parametrize("form", ["table", "streaming", "mapped", "numpy", "transformed"])
def test_hugging_face_datasets(tmp_path, form):
    import datasets

    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("2.jpg", jpeg(2))
    images = [{"bytes": jpeg(n), "path": f"{n}.jpg"} for n in range(2)]
    images.append({"bytes": None, "path": f"zip://2.jpg::{tmp_path}/a.zip"})
    features = {"shot": datasets.Image(), "bird": datasets.ClassLabel(names=["owl", "emu", "auk"])}
    table = datasets.Dataset.from_dict(
        {"shot": images, "bird": [1, 0, -1]}, datasets.Features(features)
    )
    table.to_parquet(tmp_path / "a.parquet")
    stream = datasets.IterableDataset.from_parquet(str(tmp_path / "a.parquet"), cache_dir=tmp_path)
    source = {
        "table": table,
        "streaming": stream,
        "mapped": stream.filter(lambda row: row["shot"].width > 0),
        "numpy": table.with_format("numpy"),
        "transformed": table.with_transform(lambda b: b | {"shot": [i.copy() for i in b["shot"]]}),
    }[form]
    packed = pack(source, tmp_path / "out")
    assert (packed.classes, packed.targets) == (["owl", "emu", "auk"], [1, 0, -1])
    if form in ("table", "streaming", "numpy"):
        assert [(s.key, s.fields["jpg"]) for s in packed] == [
            (f"{n}.jpg", stored_jpeg(n)) for n in range(3)
        ]


def test_a_dry_run_writes_nothing(tmp_path):
    (split,) = shardkit.pack(dicts(), tmp_path / "out", dry_run=True).preview.splits
    assert (split.samples, split.examples[1].class_name) == (6, "cat")
    assert not (tmp_path / "out").exists()


def test_memory_does_not_follow_the_source(tmp_path):
    samples = ({"image": PNG + bytes(1 << 20)} for _ in range(600))
    with memory_under(200 << 20):
        assert len(pack(samples, tmp_path)) == 600


@pytest.mark.ray
def test_ray_gives_the_same_bytes(tmp_path):
    write_files(tmp_path, {"a.png": PNG})
    code = """
import shardkit
from shardkit.packing import job
job.usable_cores = lambda: 2
for name, workers in ("ray", None), ("here", 0):
    samples = ({"image": "a.png" if n != 1050 else b"text", "label": n % 3} for n in range(1100))
    print(shardkit.pack(samples, name, workers=workers).workers)
"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, timeout=200)
    assert output.split() == [b"2", b"0"]
    assert contents(tmp_path / "ray") == contents(tmp_path / "here")
    assert [line["name"] for line in skipped(tmp_path / "ray")] == ["sample 1050"]
