"""Arrays from each kind of source, with images and without."""

import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from packing.support import contents
from PIL import Image
from support.pictures import picture
from typer.testing import CliRunner

import shardkit
from shardkit import Dataset, Reader, ShardkitError, UsageError
from shardkit.cli import app
from shardkit.inspection.verify import verify
from shardkit.reading.dataset import index_of
from shardkit.storage import LocalStore

GOLDEN = Path(__file__).parents[1] / "golden"


def pack(source, dest, **options):
    shardkit.pack(source, dest, workers=0, shuffle=False, **options)
    return Dataset(dest)


def latent(i):
    return (np.arange(4 * 8 * 8).reshape(4, 8, 8) / 8 - i).astype(np.float16)


def saved(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def png(i):
    Image.fromarray(picture(16, 12, i)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def write_tar(path, files):
    with tarfile.open(path, "w") as archive:
        for name, data in files.items():
            (entry := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return path


def same(found, expected):
    return (found.dtype, found.shape) == (expected.dtype, expected.shape) and (
        found.tobytes() == expected.tobytes()
    )


def version(dataset):
    return index_of(dataset).manifest.version


def test_arrays_from_python_keep_type_and_shape(tmp_path):
    import torch

    arrays = {
        "latent": latent(1),
        "mask": np.array([True, False]),
        "Score": np.array(0.1, np.float32),
        "codes": np.full((16, 16), 7, np.uint8),
        "none": np.zeros((0, 4), np.int32),
    }
    brain = torch.linspace(-3, 3, 24).bfloat16().reshape(4, 6).T
    others = {"brain": brain, "grad": torch.ones(20, requires_grad=True), "n": np.float32(2)}
    dataset = pack([arrays | others | {"caption": "a", "words": np.array(["x"])}], tmp_path)
    (sample,) = dataset
    assert version(dataset) == 3 and sample.fields["txt"] == b"a"
    assert all(same(sample.array(name), array) for name, array in arrays.items())
    assert same(sample.array("brain"), brain.float().numpy())
    assert json.loads(sample.fields["json"]).keys() == {"mask", "Score", "none", "n", "words"}
    assert dataset.column("Score") == np.float32(0.1)
    assert dataset.column("latent")[0] == latent(1).tolist()
    fields = next(iter(Reader(dataset, 1, fields=("brain", "Score", "mask"), device="cpu"))).fields
    assert fields["brain"].dtype == torch.bfloat16 and torch.equal(fields["brain"][0], brain)
    assert (fields["Score"].shape, fields["mask"].dtype) == ((1,), torch.bool)
    with pytest.raises(UsageError, match="has no images"):
        sample.image()
    with pytest.raises(UsageError, match=r"no array 'z' in sample 0.*brain, codes"):
        sample.array("z")


def test_an_array_beside_an_image_needs_no_new_version(tmp_path):
    dataset = pack([{"image": picture(16, 12, 0), "other": picture(16, 12, 1)}], tmp_path)
    assert version(dataset) == 1 and same(dataset[0].array("other"), picture(16, 12, 1))


@pytest.mark.parametrize(
    "misnamed",
    [
        {"x": picture(16, 12, 0)},
        {"x": np.zeros((3, 16, 16), np.float32)},
        {"pixel_values": np.zeros((4, 16, 16), np.float32)},
        {"x": png(0), "latent": latent(0)},
        {"x": Image.new("RGB", (4, 4)), "latent": latent(0)},
        {"x": "a/cat.jpg", "latent": latent(0)},
        {"x": "a/cat"},
    ],
)
def test_what_may_be_a_misnamed_image_stops_the_pack(tmp_path, misnamed):
    with pytest.raises(UsageError, match=r"Sample 0.*image.column.*none"):
        pack([misnamed], tmp_path / "a")
    assert not pack([misnamed], tmp_path / "b", image_column="none")[0].has_image


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"latent": np.array([{}], object)}, r"Sample 1 has 'latent' as an array of object"),
        ({"latent": latent(1).astype("f4")}, "sample 0 in float16 and sample 1 in float32"),
        ({"latent": latent(1), "image": png(0)}, "Sample 1 and the first sample"),
        ({"latent": latent(1), "Latent": latent(2)}, "both be latent.npy"),
        ({"latent": None}, "sample 1: it has no latent.npy"),
    ],
)
def test_a_wrong_value_names_its_sample(tmp_path, second, message):
    with pytest.raises(ShardkitError, match=message):
        pack([{"latent": latent(0)}, second], tmp_path, max_errors=0)


def test_a_few_numbers_beside_an_image_are_as_free_as_json(tmp_path):
    boxes = [[1, 2, 3, 4], [0.5, 2, 3, 4]]
    camera = {"K": np.eye(2), "k": np.ones(1)}
    rows = [{"image": png(0), "box": np.array(box), **camera} for box in boxes]
    dataset = pack(rows, tmp_path)
    assert dataset.column("box").tolist() == boxes
    assert (dataset.column("K")[0], dataset.column("k")[0]) == ([[1, 0], [0, 1]], [1])
    with pytest.raises(ShardkitError, match=r"sample 1 .*float64, and those before it int64"):
        list(Reader(dataset, 1, fields=("box",)))


@pytest.mark.parametrize("with_images", [False, True])
def test_columns_of_arrow(tmp_path, with_images):
    stack = np.stack([latent(i) for i in range(3)]).astype(np.float32)
    turned = pa.fixed_shape_tensor(pa.float32(), (4, 8, 8), permutation=[1, 2, 0])
    flat = pa.FixedSizeListArray.from_arrays(stack.ravel(), 256)
    table = {
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(stack),
        "turned": pa.ExtensionArray.from_storage(turned, flat),
        "fixed": flat,
        "nested": pa.array(stack.tolist(), pa.list_(pa.list_(pa.list_(pa.float32())))),
        "ids": pa.array([[1, 2], [], list(range(40))], pa.large_list(pa.int16())),
        "ragged": [[[1], [2, 3]], None, [[None]]],
        "tags": [["a"], [], ["b", "c"]],
        "label": [0, 1, 0],
    }
    images = {"image": [png(i) for i in range(3)]} if with_images else {}
    pq.write_table(pa.table(table | images), tmp_path / "a.parquet", row_group_size=2)
    dataset = pack(tmp_path / "a.parquet", tmp_path / "out")
    (batch,) = Reader(dataset, 3, fields=("tensor", "turned", "fixed", "nested", "ids"))
    assert (batch.images is None, version(dataset)) == (not with_images, 1 if with_images else 3)
    assert same(batch.fields["tensor"], stack) and same(batch.fields["nested"], stack)
    assert same(batch.fields["turned"], stack.transpose(0, 2, 3, 1))
    assert same(batch.fields["fixed"], stack.reshape(3, -1))
    assert [(each.dtype, len(each)) for each in batch.fields["ids"]] == [
        (np.int16, n) for n in (2, 0, 40)
    ]
    assert dataset.column("ids").tolist() == table["ids"].to_pylist()
    assert [dataset.column(name).tolist() for name in ("tags", "ragged")] == [
        table["tags"],
        table["ragged"],
    ]
    assert json.loads(dataset[0].fields["json"])["ids"] == [1, 2]


@pytest.mark.filterwarnings("ignore:.*no column with a label")
def test_a_table_whose_images_are_not_recognised(tmp_path):
    pictures = np.stack([picture(16, 12, i) for i in range(2)])
    embeddings = {"embedding": [[0.5] * 20] * 2}
    for name, column in {
        "source": ["a.jpg", "b.jpg"],
        "url": ["a", "b"],
        "x": pa.FixedShapeTensorArray.from_numpy_ndarray(pictures),
    }.items():
        pq.write_table(pa.table(embeddings | {name: column}), tmp_path / "a.parquet")
        with pytest.raises(ShardkitError, match="--image-column none"):
            pack(tmp_path / "a.parquet", tmp_path / name)
    assert same(
        pack(tmp_path / "a.parquet", tmp_path / "b", image_column="x")[1].image(), pictures[1]
    )


def test_hugging_faces_arrays(tmp_path):
    import datasets

    kinds = {"z": datasets.Array3D((4, 8, 8), "float32"), "w": datasets.Array2D((None, 2), "int8")}
    rows = {"z": [latent(i).astype("f4") for i in range(2)], "w": [[[1, 2]], [[3, 4], [5, 6]]]}
    source = datasets.Dataset.from_dict(rows, datasets.Features(kinds))
    source.to_parquet(tmp_path / "a.parquet")
    source.save_to_disk(tmp_path / "saved")
    for number, each in enumerate([source, tmp_path / "a.parquet", tmp_path / "saved"]):
        sample = pack(each, tmp_path / str(number))[1]
        assert same(sample.array("z"), rows["z"][1])
        assert same(sample.array("w"), np.array(rows["w"][1], np.int8))


def sample_files(count, with_images, folders=("a/", "b/")):
    files = {}
    for i in range(count):
        stem = f"{folders[i % len(folders)]}{i:02d}"
        files |= {f"{stem}.png": png(i)} if with_images else {}
        files |= {f"{stem}.latent.npy": saved(latent(i)), f"{stem}.npy": saved(np.arange(i, i + 3))}
        files[f"{stem}.txt"] = b"%d" % i
    return files


def check_samples(dataset, count):
    assert sorted(int(sample.fields["txt"]) for sample in dataset) == list(range(count))
    for batch in Reader(dataset, 4, fields=("latent", "array", "txt", "npy")):
        numbers = list(map(int, batch.fields["txt"]))
        assert same(batch.fields["latent"], np.stack(list(map(latent, numbers))))
        assert batch.fields["array"][:, 0].tolist() == numbers
        assert batch.fields["npy"] == [saved(np.arange(i, i + 3)) for i in numbers]


@pytest.mark.parametrize("with_images", [False, True])
@pytest.mark.parametrize("kind", ["folder", "tar"])
def test_npy_files_through_a_datasets_life(tmp_path, kind, with_images):
    def source(count):
        if kind == "folder":
            return write(tmp_path / "source", sample_files(count, with_images))
        return write_tar(tmp_path / "a.tar", sample_files(count, with_images, [""]))

    out = tmp_path / "out"
    preview = shardkit.pack(source(6), out, dry_run=True).preview
    assert "latent: float16[4, 8, 8]" in str(preview)
    dataset = pack(source(6), out, shard_size=20_000)
    assert dataset.classes == ["a", "b"] * (kind == "folder")
    assert version(dataset) == (1 if with_images else 3)
    assert (
        shardkit.pack(source(6), out, workers=0, shuffle=False, shard_size=20_000)
        .datasets[0]
        .status
        == "already packed"
    )
    assert shardkit.pack(source(9), out, append=True, workers=0).datasets[0].added == 3
    check_samples(Dataset(out), 9)
    whole = contents(out)
    for name in "shard-000000.tar", "index-1.bin":
        (out / name).unlink()
        shardkit.pack(source(9), out, repair=True, workers=0)
        assert contents(out) == whole
    assert verify(LocalStore(out), decode=True).ok
    for number, again in enumerate([out, Dataset(out)]):
        copy = pack(again, tmp_path / str(number))
        check_samples(copy, 9)
        assert list(copy.keys) == list(Dataset(out).keys)
        assert index_of(copy).manifest.has_images == with_images
    shown = CliRunner().invoke(app, ["info", str(out), "--preview", str(tmp_path / "a.png")]).output
    assert "latent float16[4, 8, 8]" in shown and (tmp_path / "a.png").exists()


def test_an_append_must_be_like_the_dataset(tmp_path):
    rows = [{"latent": latent(i), "label": i % 2} for i in range(4)]
    pack(rows[:3], tmp_path)
    larger = {"latent": latent(4), "label": 0, "more": np.zeros(999)}
    with pytest.warns(match="more.npy"):
        grown = pack([larger, *rows], tmp_path, append=True)
    assert [sample.array("latent")[0, 0, 0] for sample in grown] == [0, -1, -2, -4, -3]
    with pytest.raises(UsageError, match="has no images, and the new samples have some"):
        pack([{"image": png(0), "label": 0}], tmp_path, append=True)
    with pytest.raises(ShardkitError, match="in float16 and sample 0 in float32"):
        pack([{"latent": latent(9).astype("f4"), "label": 0}], tmp_path, append=True)


def test_a_pickle_among_the_files_is_a_bad_file(tmp_path):
    files = sample_files(4, True) | {"a/02.npy": saved(np.array([{}], object))}
    with pytest.raises(ShardkitError, match=r"a/02.png: its npy holds Python objects"):
        pack(write(tmp_path / "source", files), tmp_path / "out", max_errors=0)


def test_npy_files_that_are_pictures_are_not_taken_for_latents(tmp_path):
    source = write(tmp_path / "source", {f"{i}.npy": saved(picture(16, 12, i)) for i in range(3)})
    with pytest.raises(UsageError, match=r"uint8\[12, 16, 3\].*--image-column none"):
        pack(source, tmp_path / "a")
    assert same(pack(source, tmp_path / "b", image_column="none")[2].array(), picture(16, 12, 2))


def test_the_rows_of_stacks(tmp_path):
    stack = np.stack([latent(i) for i in range(3)])
    np.savez(tmp_path / "a.npz", latents=stack, scale=np.arange(3.0), labels=[1, 0, 1])
    dataset = pack(tmp_path / "a.npz", tmp_path / "out", image_column="none")
    (batch,) = Reader(dataset, 3, fields=("latents", "scale"))
    assert same(batch.fields["latents"], stack) and same(batch.fields["scale"], np.arange(3.0))
    assert batch.labels.tolist() == [1, 0, 1]


def test_plain_values_alone_are_a_dataset_if_asked(tmp_path):
    dataset = pack(({"n": n} for n in range(3)), tmp_path, image_column="none")
    assert (dataset.column("n").tolist(), dataset[2].fields) == ([0, 1, 2], {"json": b'{"n": 2}'})


@pytest.mark.filterwarnings("ignore:The new samples")
def test_a_released_dataset_gains_no_arrays_from_an_append(tmp_path):
    """Or its own samples would differ from their source."""
    source, dest = tmp_path / "source", shutil.copytree(GOLDEN / "v1", tmp_path / "dest")
    for sample in Dataset(dest):
        stem = sample.key.removesuffix(".jpg")
        write(source, {f"{stem}.{name}": sample.fields[name] for name in ("jpg", "txt")})
        write(source, {f"{stem}.npy": saved(latent(0))})
    assert shardkit.pack(source, dest, append=True, workers=0).datasets[0].status == "nothing new"
    shardkit.pack([{"image": png(0), "label": "a", "z": np.ones(20)}], dest, append=True, workers=0)
    assert json.loads(Dataset(dest)[-1].fields["json"]) == {"z": [1] * 20}


def test_the_summary_counts_samples_where_there_are_no_images(tmp_path):
    pack([{"latent": np.zeros(4, np.float32)}] * 3, tmp_path / "in")
    said = CliRunner().invoke(app, ["pack", str(tmp_path / "in"), str(tmp_path / "out")]).stdout
    assert "3 samples in 1 shard" in said and "samples/s" in said
