"""A sample that has everything, on three ranks, resumed in the middle, and damaged."""

import json
import shutil

import albumentations as A
import numpy as np
import pytest

from shardkit import DataError, Dataset, RandomCrop, Reader, pack

COUNT, SIDE, RANKS = 20, 24, 3
TOP, LEFT = np.mgrid[:SIDE, :SIDE]


def row(number):
    """Every picture tells its sample, and where each pixel was."""
    image = np.dstack([TOP, LEFT, *[np.full_like(TOP, 1000 + number)] * 3]).astype(np.uint16)
    return {
        "key": f"tile-{number}",
        "image": image,
        "mask": ((abs(TOP - 11.5) < 4) & (abs(LEFT - 10.5) < 3)) * np.uint16(300 + number),
        "boxes": [[8, 8, 14, 16]],
        "box_labels": [number],
        "depth": (number + TOP / 32 + LEFT / 1024).astype(np.float32),
        "large": image.repeat(2, 0).repeat(2, 1),
        "latent": np.full((2, 3), number, np.float16),
        "txt": f"tile {number}",
        "label": number % 3,
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole") / "data"
    paired = {"depth": "depth", "large": "large"}
    pack(map(row, range(COUNT)), folder, pixels="native", paired=paired, workers=0, shuffle=False)
    return folder


def opened(folder):
    dataset = Dataset(folder).with_fields(weight=np.arange(COUNT) / 2)
    dataset = dataset.with_labels(np.arange(COUNT) + 100)
    return dataset.select(slice(12, None)) + dataset.select([7, 3, 11, 0, 5, 9, 1, 2, 10])


CHOSEN = [*range(12, COUNT), 7, 3, 11, 0, 5, 9, 1, 2, 10]


def cut_out(sample):
    top, left = np.random.randint(9, size=2)
    cut = np.s_[top : top + 16, left : left + 16]
    boxes, labels = sample.boxes()
    large = sample.paired("large")[::2, ::2]
    assert np.array_equal(large, sample.image()) and sample.key == f"tile-{labels[0]}"
    assert sample.array("weight") * 2 == sample.array("latent")[0, 0] == sample.label - 100
    pictures = (each[cut].transpose(2, 0, 1) for each in (sample.image(), sample.paired("depth")))
    return *pictures, sample.mask()[cut], boxes - [left, top, left, top], labels


MOVED = {"masks": True, "boxes": True, "crop": RandomCrop(20, flip=True)}
WAYS = {
    "native": MOVED | {"paired": ("depth", "large")},
    "albumentations": MOVED
    | {"paired": "depth", "transform": A.Compose([A.D4(), A.RandomCrop(18, 18)])},
    "map": {"map": cut_out},
}


def reader(folder, way, rank):
    options = {"shuffle": True, "seed": 1, "threads": 1, "fields": ("latent", "txt", "weight")}
    return Reader(opened(folder), 2, rank=rank, world_size=RANKS, **options, **WAYS[way])


def checked(batch, way):
    """Each sample's stored number and pixels, once all its parts are seen to agree."""
    parts = batch.images
    if way != "map":
        parts = batch.images, batch.paired["depth"], batch.masks, batch.boxes, batch.box_labels
    if way == "native":
        assert np.array_equal(batch.paired["large"][..., ::2, ::2], batch.images)
    numbers = batch.source_indices.tolist()
    assert numbers == [CHOSEN[each] for each in batch.indices]
    assert batch.keys == [f"tile-{number}" for number in numbers]
    assert batch.fields["txt"] == [b"tile %d" % number for number in numbers]
    for values in (batch.labels - 100, batch.fields["weight"] * 2, batch.fields["latent"][:, 1, 2]):
        assert values.tolist() == numbers
    for number, image, depth, mask, boxes, labels in zip(numbers, *parts, strict=True):
        source, where = row(number), (image[0], image[1])
        assert image.dtype == np.uint16 and (image[2:] == 1000 + number).all()
        assert np.array_equal(depth[0], source["depth"][where])
        assert np.array_equal(mask, source["mask"][where])
        rows, columns = mask.nonzero()
        box = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        np.testing.assert_allclose(boxes, [box], atol=1e-4)
        assert labels.tolist() == [number]
    return [(number, image.tobytes()) for number, image in zip(numbers, parts[0], strict=True)]


@pytest.mark.parametrize("way", WAYS)
def test_three_ranks_resume_in_the_middle(folder, way):
    seen, states = [], set()
    for rank in range(RANKS):
        with reader(folder, way, rank) as first, reader(folder, way, rank) as resumed:
            steps = []
            for batch in first:
                steps.append(checked(batch, way))
                if len(steps) == 1:
                    states.add(state := json.dumps(first.state_dict()))
            resumed.load_state_dict(json.loads(state))
            assert [checked(batch, way) for batch in resumed] == steps[1:]
        assert len(steps) == 3
        seen += [number for step in steps for number, _ in step]
    assert sorted(seen) == sorted(CHOSEN) and len(states) == 1


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("member", ["latent.npy", "mask.png"])
def test_a_damaged_byte_stops_the_rank_that_has_it(folder, tmp_path, way, member):
    copy, stored = shutil.copytree(folder, tmp_path / "data"), Dataset(folder)[9].fields[member]
    (shard,) = copy.glob("*.tar")
    data = bytearray(shard.read_bytes())
    data[data.index(stored) + len(stored) - 1] ^= 1
    shard.write_bytes(data)
    errors = []
    for rank in range(RANKS):
        with reader(copy, way, rank) as batches:
            try:
                assert all(number != 9 for b in batches for number, _ in checked(b, way))
            except DataError as error:
                errors.append(str(error))
    assert len(errors) == 1 and "sample 9 ('tile-9')" in errors[0] and "checksum" in errors[0]
