"""Each library itself reads what `pack` and `export` wrote."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import webdataset
from support.pictures import encode, picture
from support.servers import s3_server

from shardkit import Dataset, ShardkitError, ShardkitWarning, UsageError, pack
from shardkit.inspection.export import DEFAULT_READERS, export
from shardkit.packing.index import index_tars
from shardkit.packing.options import PackOptions
from shardkit.progress import Progress
from shardkit.storage import open_store

QUIET = Progress(False)


def source(folder, count, captions=False):
    for i in range(count):
        path = folder / f"class{i % 12:02d}" / f"a.{i} x.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(picture(40, 32, i)))
        if captions:
            path.with_suffix(".txt").write_text(f"caption {i}")
    (folder / "class00/bad.jpg").write_bytes(b"so that there is a skipped.jsonl")
    return folder


def pairs(folder):
    return [(sample.fields["jpg"], sample.label) for sample in Dataset(folder)]


def shards(folder):
    return sorted(map(str, folder.glob("*.tar")))


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    """Several shards in train, and one in val."""
    root = tmp_path_factory.mktemp("splits")
    source(root / "source/train", 48), source(root / "source/val", 12)
    pack(root / "source", root / "out", shard_size=60_000)
    assert len(shards(root / "out/train")) > len(shards(root / "out/val")) == 1
    return root / "out"


@pytest.fixture(scope="module")
def captioned(tmp_path_factory):
    root = tmp_path_factory.mktemp("captioned")
    pack(source(root / "source", 24, captions=True), root / "out")
    assert len(shards(root / "out")) == 1
    return root / "out"


@pytest.fixture(params=["as packed", "exported"])
def maybe_exported(request, splits, captioned):
    """Export's files must not confuse the libraries that look at a whole folder."""
    if request.param == "exported":
        for folder in splits, captioned:
            export(open_store(folder), DEFAULT_READERS, False, QUIET)


def test_hugging_face_datasets(splits, captioned, maybe_exported, tmp_path):
    import datasets

    def read(split):
        rows = split.cast_column("jpg", datasets.Image(decode=False))
        return [(row["jpg"]["bytes"], row["cls"]) for row in rows]

    both = datasets.load_dataset(str(splits), cache_dir=str(tmp_path))
    assert list(both) == ["train", "validation"]
    assert (read(both["train"]), read(both["validation"])) == (
        pairs(splits / "train"),
        pairs(splits / "val"),
    )
    for folder in splits / "val", captioned:
        alone = datasets.load_dataset(str(folder), streaming=True, cache_dir=str(tmp_path))["train"]
        assert read(alone) == pairs(folder)
    assert next(iter(alone))["txt"] == Dataset(captioned)[0].fields["txt"].decode()


def test_webdataset(splits):
    loader = webdataset.WebDataset(shards(splits / "train"), shardshuffle=False)
    rows = loader.decode("rgb8").to_tuple("jpg", "cls")
    for (image, label), sample in zip(rows, Dataset(splits / "train"), strict=True):
        assert label == sample.label and np.array_equal(image, sample.image())


def test_timm(splits, captioned):
    from timm.data import create_dataset

    cases = [(splits, "train", splits / "train"), (captioned, "train", captioned)]
    cases += [(splits, name, splits / "val") for name in ("val", "validation")]
    for root, name, folder in [*cases, (splits / "val", "validation", splits / "val")]:
        dataset = create_dataset("wds/", str(root), split=name)
        assert len(dataset) == len(Dataset(folder))
        for (image, label), sample in zip(dataset, Dataset(folder), strict=True):
            assert label == sample.label and np.array_equal(image, sample.image())


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*like ids")
@pytest.mark.parametrize(("shard_count", "distinct"), [(1, 6), (4, 24)])
def test_timm_trains_on_every_sample_only_if_each_worker_has_shards(
    tmp_path, shard_count, distinct
):
    from timm.data import create_dataset
    from torch.utils.data import DataLoader

    pictures = [{"image": picture(8, 8, 0), "label": number} for number in range(24)]
    pack(pictures, tmp_path / "one", format="png")
    whole = (tmp_path / "one/shard-000000.tar").stat().st_size
    pack(pictures, tmp_path / "out", format="png", shard_size=whole // shard_count + 1024)
    assert len(shards(tmp_path / "out")) == shard_count
    samples = create_dataset("wds/", str(tmp_path / "out"), split="train", is_training=True)
    labels = [label for _, label in DataLoader(samples, None, num_workers=4, collate_fn=tuple)]
    assert len(labels) == len(set(labels)) == distinct


def dali_reads(folder, extensions):
    dali = pytest.importorskip("nvidia.dali")

    @dali.pipeline_def(batch_size=len(Dataset(folder)), num_threads=1, device_id=None)
    def reading():
        paths = shards(folder)
        indexes = [path.removesuffix(".tar") + ".idx" for path in paths]
        reader = dali.fn.readers.webdataset
        options = {"ext": extensions, "missing_component_behavior": "error"}
        return tuple(reader(paths=paths, index_paths=indexes, **options))

    columns = [[np.array(row).tobytes() for row in column] for column in reading().run()]
    return [dict(zip(extensions, row, strict=True)) for row in zip(*columns, strict=True)]


def test_dali(splits, captioned):
    command = [sys.executable, "-m", "shardkit", "export", splits, "--json"]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert str(splits / "val/shard-000000.idx") in result["files"]
    export(open_store(captioned), ["dali"], False, QUIET)
    for folder, extensions in (splits / "train", []), (captioned, ["txt"]):
        wanted = [sample.fields for sample in Dataset(folder)]
        assert dali_reads(folder, ["jpg", "cls", *extensions]) == wanted


def test_dali_passes_over_what_an_index_left_out(tmp_path):
    with webdataset.TarWriter(str(tmp_path / "x.tar")) as writer:
        for i in range(6):
            image = encode(picture(24, 24, i)) if i != 2 else b"bad"
            writer.write({"__key__": f"{'long name ' * 12}{i}", "jpg": image, "cls": i})
    index_tars(str(tmp_path), PackOptions(), QUIET)
    with pytest.warns(ShardkitWarning, match="leaves out"):
        export(open_store(tmp_path), DEFAULT_READERS, False, QUIET)
    assert dali_reads(tmp_path, ["jpg", "cls"]) == [sample.fields for sample in Dataset(tmp_path)]
    assert len(Dataset(tmp_path)) == 5 and not (tmp_path / "wids.json").exists()
    with pytest.raises(ShardkitError, match="wids cannot read"):
        export(open_store(tmp_path), ["wids"], False, QUIET)


def test_wids(splits, tmp_path):
    import wids

    export(open_store(splits), ["wids"], False, QUIET)
    index = str(splits / "train/wids.json")
    dataset = wids.ShardListDataset(index, cache_dir=str(tmp_path), transformations=[])
    rows = [dataset[i] for i in range(len(dataset))]
    assert [(r[".jpg"].read(), int(r[".cls"].read())) for r in rows] == pairs(splits / "train")


def test_open_clip(captioned):
    from open_clip.model_traits import CLIP_TRAITS
    from open_clip_train import data
    from open_clip_train.params import parse_args

    export(open_store(captioned), ["open_clip"], False, QUIET)
    assert data.get_dataset_size(*shards(captioned)) == (24, 1)
    # Its training loader fails at the end of any tar under webdataset 1.0.
    arguments = ["--val-data", *shards(captioned), "--batch-size", "8", "--workers", "0"]
    options = parse_args(arguments)
    options.world_size = 1

    def tokenize(text):
        return np.array([[int(np.ravel(text)[0].split()[1])]])

    model = {"tokenizer": tokenize, "model_traits": CLIP_TRAITS}
    loader = data.get_wds_dataset(options, np.array, False, **model).dataloader
    numbers = [int(row[0]) for batch in loader for row in batch["text"]]
    assert sorted(numbers) == list(range(24))


def test_the_recipes_in_the_docs(splits, tmp_path, monkeypatch):
    pytest.importorskip("nvidia.dali")
    export(open_store(splits), DEFAULT_READERS, False, QUIET)
    (tmp_path / "out").symlink_to(splits)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    page = (Path(__file__).parents[2] / "docs/other-readers.md").read_text()
    recipes = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(recipes) == 5
    for number, recipe in enumerate(recipes):
        (tmp_path / f"{number}.py").write_text(recipe)
        assert len(next(iter(runpy.run_path(f"{number}.py")["samples"]))) >= 2


def test_export_keeps_other_peoples_files(tmp_path):
    pack(source(tmp_path / "source", 12), tmp_path / "out")
    store = open_store(tmp_path / "out")
    (tmp_path / "out/sizes.json").write_text("mine")
    with pytest.raises(ShardkitError, match=r"sizes\.json exists.*--overwrite"):
        export(store, DEFAULT_READERS, False, QUIET)
    assert (tmp_path / "out/sizes.json").read_text() == "mine"
    assert export(store, DEFAULT_READERS, True, QUIET) == export(store, DEFAULT_READERS, 0, QUIET)
    with pytest.raises(UsageError, match="--for takes"):
        export(store, ["ffcv"], False, QUIET)
    with pytest.raises(FileNotFoundError, match="not a packed dataset"):
        export(open_store(tmp_path / "source"), DEFAULT_READERS, False, QUIET)


def test_packing_anew_leaves_no_stale_index(tmp_path):
    folder = source(tmp_path / "source", 12)
    pack(folder, tmp_path / "out", shard_size=20_000)
    export(open_store(tmp_path / "out"), DEFAULT_READERS, False, QUIET)
    pack(folder, tmp_path / "out", overwrite=True)
    pack(folder, tmp_path / "fresh")
    old, new = (
        {p.name: p.read_bytes() for p in (tmp_path / n).iterdir()} for n in ("out", "fresh")
    )
    assert old == new


def test_splits_that_were_packed_apart_are_joined_for_timm(tmp_path):
    from timm.data import create_dataset

    for name in "train", "val":
        pack(source(tmp_path / name, 12), tmp_path / "out" / name)
    export(open_store(tmp_path / "out"), ["timm", "huggingface"], False, QUIET)
    assert len(list(create_dataset("wds/", str(tmp_path / "out"), split="validation"))) == 12


def test_export_in_a_bucket(captioned):
    with s3_server() as make:
        bucket = make()
        url = bucket.upload(captioned, "set")
        for name in "shard-000000.idx", "wids.json":
            open_store(url, bucket.options).remove(name)
        for store in open_store(url, bucket.options), open_store(captioned):
            export(store, DEFAULT_READERS, False, QUIET)
        assert bucket.contents("set") == {p.name: p.read_bytes() for p in captioned.iterdir()}
