"""`Reader.preview` draws the next batch, and leaves no trace."""

import itertools
import random
import threading

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from support.annotated import pair, write_scenes
from support.pictures import picture
from support.simulated_gpu import simulate
from torch.utils import data
from torchvision import transforms

import shardkit
from shardkit import IMAGENET, Buckets, CenterCrop, Dataset, RandomResizedCrop, Reader, UsageError
from shardkit.imaging.drawing import Sheet

CROP = RandomResizedCrop(16, flip=True)
SHARED = np.random.default_rng(0)


@pytest.fixture
def drawn(monkeypatch):
    """Gives each sample's tiles in a reader's preview, and the heading."""
    calls, draw = [], Sheet.draw
    monkeypatch.setattr(Sheet, "draw", lambda *given: calls.append(given[1:]) or draw(*given))
    return lambda reader, **options: reader.preview(**options) and calls.pop()


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), 8)


def pixels(samples, place=0):
    return np.stack([tiles[place].pixels for tiles in samples]).astype(int)


def plain(dataset, count=4, **options):
    """The first batch as N,H,W,C bytes."""
    return next(iter(Reader(dataset, count, seed=1, layout="NHWC", **{"crop": CROP, **options})))


class Counting:
    """Each pass is another, by its own generator, its module's and all the global ones."""

    def __init__(self):
        self.random, self.passes = random.Random(1), 0

    def __iter__(self):
        self.passes += 1
        first = (
            random.randrange(9)
            + int(SHARED.integers(9))
            + np.random.randint(9)
            + int(torch.randint(9, ()))
        )
        return iter([first + self.passes + self.random.randrange(40) for _ in range(10)])


ORDERS = {
    "shuffled": lambda: {"shuffle": True},
    "full": lambda: {"shuffle": "full", "rank": 1, "world_size": 2},
    "buckets": lambda: {"shuffle": True, "crop": Buckets([(16, 16), (16, 24), (24, 16)])},
    "torch's": lambda: {"sampler": data.RandomSampler(range(10))},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(20), 2, 1)},
    "own": lambda: {"sampler": Counting()},
    "ragged": lambda: {"batch_size": None, "batch_sampler": [[5, 5, 7], [1], [9, 8, 7, 6, 5]]},
}


@pytest.mark.parametrize("order", ORDERS)
def test_it_shows_the_next_batch_and_leaves_no_trace(uneven, drawn, order):
    def run(previews):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        SHARED.bit_generator.state = np.random.PCG64(0).state
        options = {"batch_size": 4, "crop": CROP, "layout": "NHWC", **ORDERS[order]()}
        reader, trace = Reader(Dataset(uneven).select(range(90)), **options), []
        for epoch, steps in enumerate([1, 3, 2]):  # a look, and two loops
            if epoch == 2:
                getattr(reader.sampler, "set_epoch", reader.set_epoch)(7)
            batches = iter(reader)
            for _ in range(steps):
                shown = previews and pixels(drawn(reader)[0])
                images = next(batches).images
                assert not previews or np.array_equal(shown, images)
                trace.append((images.tobytes(), reader.state_dict(), reader.stats()["batches"]))
            del batches
        return trace, random.random(), np.random.rand(), torch.rand(()).item()

    assert run(previews=True) == run(previews=False)


def test_it_follows_a_loaded_state_and_the_end_of_an_epoch(uneven, drawn):
    def make():
        return Reader(uneven, 4, sampler=range(8), seed=0, crop=CROP, layout="NHWC")

    first, second = make(), make()
    steps = first.steps(None)
    next(steps)
    second.load_state_dict(first.state_dict())
    assert np.array_equal(pixels(drawn(second)[0]), next(steps).images)
    samples, heading = drawn(first)
    assert heading == ["Epoch 1, step 0: 4 samples"]
    assert np.array_equal(pixels(samples), next(steps).images)


def test_a_sampler_that_cannot_be_copied_is_not_asked(uneven, drawn):
    numbers, locked = (each for each in range(9)), Counting()
    locked.lock = threading.Lock()
    for sampler in numbers, locked:
        samples, heading = drawn(Reader(uneven, 2, sampler=sampler, crop=CROP), count=3)
        assert len(samples) == 3 and heading[0].startswith("Not the next batch")
    assert next(numbers) == locked.passes == 0


def by_hand(image):
    return np.asarray(image, np.float32) / 127.5 - 1


ODD = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.2, 0.5, 0.7), [0.4] * 3)])


@pytest.mark.filterwarnings("ignore:This `transform` can run natively")
@pytest.mark.parametrize(
    "options",
    [
        {"normalize": IMAGENET, "layout": "NHWC", "dtype": "float16"},
        {"normalize": IMAGENET, "dtype": "bfloat16", "device": "cpu"},
        {"normalize": IMAGENET, "transform": lambda image: image},
        {"augment": ODD},
        {"transform": ODD},
        {"transform": by_hand},
    ],
)
def test_normalisation_is_undone(uneven, drawn, options):
    samples, _ = drawn(Reader(uneven, 3, seed=1, crop=CROP, **options))
    assert np.abs(pixels(samples) - plain(uneven, 3).images).max() <= 1


def test_a_cuda_reader_and_a_grey_one(uneven, drawn):
    with simulate():
        samples, _ = drawn(Reader(uneven, 4, seed=1, crop=CROP, device="cuda", dtype="float16"))
    assert np.array_equal(pixels(samples), plain(uneven).images)
    samples, _ = drawn(Reader(uneven, 4, seed=1, crop=CROP, channels=1, normalize=(0.4, 0.2)))
    assert np.array_equal(pixels(samples), plain(uneven, channels=1).images.repeat(3, axis=3))


def test_views_with_masks_boxes_and_captions(scenes, drawn):
    options = {"crop": None, "views": [[CROP], [CenterCrop(40)]], "masks": True, "boxes": True}
    samples, _ = drawn(Reader(scenes, 4, seed=1, normalize=IMAGENET, **options))
    batch = plain(scenes, **options)
    for (row, tiles), view in itertools.product(enumerate(samples), range(2)):
        assert np.array_equal(tiles[view].pixels, batch.images[view][row])
        assert np.array_equal(tiles[view].mask, batch.masks[view][row])
        assert np.array_equal(tiles[view].boxes[0], batch.boxes[view][row])
        assert tiles[0].texts[:2] == [str(row), f"scene {row}"]


def test_pairs_and_pictures_of_their_own_sizes(tmp_path, drawn):
    paired = {"hr": "hr", "depth": "depth"}
    shardkit.pack(map(pair, range(3)), tmp_path, paired=paired, workers=0, shuffle=False)
    samples, heading = drawn(Reader(tmp_path, 3, paired=tuple(paired), normalize=IMAGENET))
    for number, (_, hr, depth) in enumerate(samples):
        assert np.array_equal(hr.pixels, pair(number)["hr"])
        assert np.corrcoef(depth.pixels[..., 0].flat, pair(number)["depth"].flat)[0, 1] > 0.99
    assert "contrast of depth is stretched" in heading[1]


def test_albumentations_that_normalises_a_picture_and_its_twin(tmp_path, drawn):
    image, clean = picture(20, 12), picture(20, 12, 1)
    rows = [{"image": image, "clean": clean, "mask": image[..., 0] // 64}]
    shardkit.pack(rows, tmp_path, paired={"clean": "clean"}, format="png", workers=0)
    steps = [A.VerticalFlip(p=1), A.Normalize(0.3, 0.2)]
    options = {"masks": True, "paired": ["clean"], "layout": "NHWC"}
    ((first, twin),), _ = drawn(Reader(tmp_path, 1, transform=A.Compose(steps), **options))
    assert np.array_equal(first.pixels, image[::-1]) and np.array_equal(twin.pixels, clean[::-1])
    assert np.array_equal(first.mask, image[::-1, :, 0] // 64)


def test_native_pixels_show_their_first_bands(tmp_path, drawn):
    bands = np.tile(picture(20, 20), 4).astype(np.uint16) * 40
    shardkit.pack([{"image": bands}], tmp_path, pixels="native", workers=0)
    samples, heading = drawn(Reader(tmp_path, 1, normalize=(range(100, 1300, 100), 900)))
    assert np.corrcoef(pixels(samples).flat, picture(20, 20).flat)[0, 1] > 0.99
    assert "first three of 12 bands" in heading[1]


def test_pictures_are_found_among_a_maps_results(scenes, drawn):
    def load(sample):
        image = torch.tensor(sample.image()).permute(2, 0, 1) / 255
        return {"ids": np.arange(77), "image": image, "target": sample.mask(), "note": "a b"}

    samples, _ = drawn(Reader(scenes, 3, map=load))
    for number, (image, target) in enumerate(samples):
        assert np.array_equal(image.pixels, Dataset(scenes)[number].image())
        assert np.array_equal(target.mask, Dataset(scenes)[number].mask())
        assert image.texts[-2:] == ["ids: int64[77]", "note: a b"]


@pytest.mark.parametrize(
    ("labels", "text"),
    [
        ([2], "2: 猫\\n"),
        ([[1, 0, 1]], "0: $\\frac{$, 2: 猫\\n"),
        ([[0.25, 0.75, 0]], "1: owl (0.75), 0: $\\frac{$ (0.25)"),
    ],
)
def test_labels_have_their_names(uneven, drawn, labels, text):
    dataset = Dataset(uneven).select([0]).with_labels(labels, ["$\\frac{$", "owl", "猫\\n"])
    assert drawn(Reader(dataset, 1))[0][0][0].texts[0] == text


def test_a_large_batch_in_a_file_and_in_a_notebook(uneven, tmp_path, drawn):
    reader = Reader(uneven, 100, crop=CROP)
    assert drawn(reader)[1] == ["Epoch 0, step 0: the first 32 of 100 samples"]
    sheet = reader.preview(tmp_path / "batch.png", count=2)
    assert np.array_equal(Image.open(tmp_path / "batch.png"), sheet)
    assert sheet._repr_png_().startswith(b"\x89PNG")


def test_what_cannot_be_drawn_is_named(uneven, tmp_path):
    with pytest.raises(UsageError, match="delivers no images"):
        Reader(uneven, 4, images=False).preview()
    with pytest.raises(UsageError, match="`map` returns no picture"):
        Reader(uneven, 4, map=lambda sample: np.zeros((5, 4))).preview()
    with pytest.raises(UsageError, match="no batches"):
        Reader(uneven, 4, sampler=[]).preview()
    with pytest.raises(UsageError, match="there is no folder"):
        Reader(uneven, 4).preview(tmp_path / "missing" / "batch.png")
