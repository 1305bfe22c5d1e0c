"""Masks and boxes from Python, as they are stored."""

import contextlib
import io
import itertools
import pickle
import warnings

import numpy as np
import pytest
from packing.support import class_folder, contents, skipped
from PIL import Image, ImageOps
from support.pictures import encode, picture

from shardkit import DataError, Dataset, ShardkitError, ShardkitWarning, UsageError, pack
from shardkit.format.annotations import BOXES, MASK, decode_boxes, decode_mask
from shardkit.format.record import SIZES_NAME
from shardkit.inspection.verify import verify
from shardkit.reading.dataset import index_of
from shardkit.sources import iterables
from shardkit.storage import LocalStore

PHOTO = picture(60, 40)
BOX = [6, 4, 30, 16]
SPOT = np.zeros((40, 60), np.uint8)
SPOT[4:16, 6:30] = 7


def saved(values, format="PNG", orientation=1, palette=False, **options):
    image = values if isinstance(values, Image.Image) else Image.fromarray(values)
    if palette:
        image.putpalette(np.random.default_rng(0).bytes(768))
    if orientation != 1:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def packed(folder, *samples, **options):
    pack(samples, folder, **{"shuffle": False, "size": 20} | options)
    return Dataset(folder)


def mask_of(sample):
    return decode_mask(sample.fields[MASK])


def boxes_of(sample):
    return [each.tolist() for each in decode_boxes(sample.fields[BOXES])]


def extent(where):
    rows, columns = np.nonzero(where)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def test_a_mask_is_resized_as_by_torch_at_pixel_centres(tmp_path):
    torch = pytest.importorskip("torch")
    mask = np.random.default_rng(0).integers(0, 60_000, (47, 61))
    (sample,) = packed(tmp_path / "out", {"image": picture(61, 47), "mask": mask}, size=17)
    tensor = torch.tensor(mask)[None, None].double()
    expected = torch.nn.functional.interpolate(tensor, (17, 22), mode="nearest-exact")[0, 0]
    assert mask_of(sample).tolist() == expected.tolist()
    assert np.array_equal(Image.open(io.BytesIO(sample.fields[MASK])), expected)


def test_every_form_of_mask_keeps_its_numbers(tmp_path):
    deep = SPOT.astype(np.uint16) * 1000
    forms = [
        (saved(SPOT, palette=True), 7),
        (Image.open(io.BytesIO(saved(SPOT, palette=True))), 7),
        (saved(SPOT, "GIF", palette=True, optimize=False), 7),
        (saved(SPOT, "BMP", palette=True), 7),
        (saved(SPOT > 0), 1),
        (saved(deep), 7000),
        (saved(deep.astype(np.int32), "TIFF"), 7000),
        (saved(np.dstack([SPOT] * 3)), 7),
        (b"P5 60 40 9\n" + SPOT.tobytes(), 7),
        (b"P5 60 40 8000\n" + deep.astype(">u2").tobytes(), 7000),
        (SPOT[None].astype(np.float32), 7),
        (SPOT > 0, 1),
    ]
    dataset = packed(tmp_path / "out", *({"image": PHOTO, "mask": mask} for mask, _ in forms))
    for sample, (_, value) in zip(dataset, forms, strict=True):
        assert np.array_equal(mask_of(sample), (SPOT[1::2, 1::2] > 0) * value)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "opened"])
@pytest.mark.parametrize("drawn_on", ["raw", "upright"])
def test_annotations_stay_on_their_object_in_every_orientation(tmp_path, format, drawn_on):
    def sample(orientation):
        image = saved(np.dstack([SPOT * 36] * 3), format.replace("opened", "JPEG"), orientation)
        mask = Image.open(io.BytesIO(saved(SPOT, orientation=orientation)))
        mask = np.asarray(ImageOps.exif_transpose(mask) if drawn_on == "upright" else mask)
        image = Image.open(io.BytesIO(image)) if format == "opened" else image
        return {"image": image, "mask": mask, "boxes": [extent(mask)], "box_labels": [3]}

    dataset = packed(tmp_path / "out", *map(sample, range(1, 9)), drawn_on=drawn_on)
    assert index_of(dataset).original_sizes(0, 8).tolist() == [[40, 60]] * 4 + [[60, 40]] * 4
    for each in dataset:
        bright = each.image()[..., 0] > 126
        assert np.array_equal(mask_of(each) > 0, bright)
        assert boxes_of(each) == [[extent(bright)], [3]]


def test_a_size_tells_the_frame_and_otherwise_the_pack_stops(tmp_path):
    sideways, upside_down = (saved(PHOTO, "JPEG", turn) for turn in (6, 3))
    upright = np.rot90(SPOT, -1)
    masks = SPOT, upright, saved(SPOT, orientation=6)
    with warnings.catch_warnings(action="error"):
        dataset = packed(tmp_path / "a", *({"image": sideways, "mask": m} for m in masks), size=0)
    assert [np.array_equal(mask_of(each), upright) for each in dataset] == [True] * 3
    doubtful = {"image": upside_down, "mask": SPOT}
    with pytest.raises(ShardkitError, match=r"sample 0 has an EXIF.*--drawn-on"):
        packed(tmp_path / "b", doubtful, size=0)
    (sample,) = packed(tmp_path / "b", doubtful, size=0, drawn_on="raw")
    assert np.array_equal(mask_of(sample), SPOT[::-1, ::-1])


def test_bad_annotations_are_listed_by_name(tmp_path):
    bad = {
        "no mask": {"mask": None},
        "30 x 40 pixels, and the image is 60 x 40": {"mask": SPOT[:, :30]},
        "in colour": {"mask": saved(PHOTO)},
        "value -1": {"mask": SPOT.astype(int) - 1},
        "not whole": {"mask": SPOT / 2},
        "truncated": {"mask": saved(PHOTO[..., 0])[:300]},
        "gone.png: it cannot be read": {"mask": "gone.png"},
        "(30, 4, 6, 16) is not x1": {"boxes": [[30, 4, 6, 16]]},
        "(nan, 4, 6, 16) is not x1": {"boxes": [[np.nan, 4, 6, 16]]},
    }
    good = {"image": PHOTO, "mask": SPOT, "boxes": [BOX], "box_labels": [0]}
    assert (
        len(packed(tmp_path / "out", good, *(good | each for each in bad.values()), max_errors=9))
        == 1
    )
    for number, (reason, skip) in enumerate(zip(bad, skipped(tmp_path / "out"), strict=True), 1):
        assert (skip["name"], reason in skip["reason"]) == (f"sample {number}", True), skip


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([{}, {"mask": SPOT}], "first sample has not"),
        ([{"boxes": [BOX]}], "as many 'box_labels'"),
        ([{"boxes": BOX, "box_labels": [1]}], "not K,4"),
        ([{"box_labels": [1]}], "without 'boxes'"),
        ([{"boxes": [BOX], "box_labels": [0.5]}], "box label 0.5"),
        ([{"boxes": [BOX, BOX], "box_labels": [0, "cat"]}], "some are names"),
        ([{"mask": np.zeros((7, 40, 60))}], r"shape \(7, 40, 60\)"),
        ([{"mask": 5}], "mask of the type int"),
    ],
)
def test_annotations_of_the_wrong_form(tmp_path, samples, message):
    with pytest.raises(ShardkitError, match=message):
        packed(tmp_path / "out", *({"image": PHOTO} | each for each in samples))


@pytest.mark.parametrize(
    ("box", "stored", "message"),
    [
        ([5, 5, 5, 9], [], "covers nothing"),
        ([70, 0, 80, 9], [], "covers nothing"),
        ([50, 0, 200, 8], [[25, 0, 30, 4]], "more outside"),
    ],
)
def test_doubtful_boxes(tmp_path, box, stored, message):
    with pytest.warns(ShardkitWarning, match=message):
        (sample,) = packed(tmp_path / "out", {"image": PHOTO, "boxes": [box], "box_labels": [2]})
    assert boxes_of(sample) == [stored, [2] * len(stored)]


def test_boxes_from_0_to_1_are_refused(tmp_path):
    with pytest.raises(ShardkitError, match="not from 0 to 1"):
        packed(tmp_path, {"image": PHOTO, "boxes": [[0, 0, 0.5, 1]], "box_labels": [2]})


@pytest.mark.parametrize("quality", [50, 75, 95])
def test_a_jpeg_mask_is_taken_only_if_it_was_black_and_white(tmp_path, quality):
    y, x = np.mgrid[:40, :60]
    disc = ((x - 30) ** 2 + (y - 20) ** 2 < 300).astype(np.uint8)
    good = {"image": PHOTO, "mask": encode(disc * 255, quality=quality)}
    assert np.array_equal(mask_of(packed(tmp_path / "a", good, size=0)[0]), disc * 255)
    for classes in (disc * 2, disc * 128, disc * 255 + (x < 8) * np.uint8(30)):
        with pytest.raises(ShardkitError, match="JPEG as the mask"):
            packed(tmp_path / "b", good | {"mask": encode(classes, quality=quality)})


def test_a_mask_of_another_size_is_not_decoded(tmp_path):
    good = {"image": PHOTO, "mask": SPOT}
    packed(tmp_path, good, good | {"mask": saved(np.zeros((900, 800), np.uint8))[:70]})
    assert "is 800 x 900 pixels" in skipped(tmp_path)[0]["reason"]


@pytest.mark.parametrize(
    ("values", "stale"),
    [
        ({"objects": {"bbox": [[6, 4, 24, 12]]}}, True),
        ({"shapes": [{"points": [[6, 4], [30, 16]]}]}, True),
        ({"xmin": "6"}, True),
        ({"face_bboxes": [[0.1, 0.2, 0.3, 0.4]], "width": 60}, False),
        ({"points": 70, "sandbox": [5], "box": "shoe box 12"}, False),
    ],
)
def test_pixel_boxes_in_json_are_mentioned(tmp_path, values, stale):
    with warnings.catch_warnings(action="error"):
        packed(tmp_path / "whole", {"image": PHOTO} | values, size=0)
        with pytest.warns(ShardkitWarning, match="boxes or") if stale else contextlib.nullcontext():
            packed(tmp_path / "small", {"image": PHOTO} | values)


def test_torchvisions_boxes_bring_their_format(tmp_path):
    tensors = pytest.importorskip("torchvision.tv_tensors")
    forms = {"XYXY": BOX, "XYWH": [6, 4, 24, 12], "CXCYWH": [18, 10, 24, 12]}
    boxes = [tensors.BoundingBoxes([v], format=k, canvas_size=(40, 60)) for k, v in forms.items()]
    dataset = packed(tmp_path, *({"image": PHOTO, "boxes": b, "box_labels": [1]} for b in boxes))
    assert [boxes_of(each)[0] for each in dataset] == [[[3, 2, 15, 8]]] * 3


def with_classes(folder, *names, **options):
    sample = {"image": encode(PHOTO), "mask": SPOT, "boxes": [BOX] * len(names)}
    return packed(folder, sample | {"box_labels": names}, **options)


@pytest.mark.parametrize("by_path", [False, True])
def test_packing_packed_datasets_moves_annotations_and_keeps_the_first_sizes(tmp_path, by_path):
    a, b = (
        with_classes(tmp_path / "in/a", "dog", "cat"),
        with_classes(tmp_path / "in/b", "eel", "dog"),
    )
    assert (a.box_classes, boxes_of(a[0])[1]) == (["cat", "dog"], [1, 0])
    source = str(tmp_path / "in/*/*.tar") if by_path else [*a, *b]
    pack(source, tmp_path / "both", size=10, shuffle=False)
    both = Dataset(tmp_path / "both")
    assert both.box_classes == ["cat", "dog", "eel"]
    assert [boxes_of(each) for each in both] == [
        [[[1.5, 1, 7.5, 4]] * 2, labels] for labels in ([1, 0], [2, 1])
    ]
    assert np.array_equal(mask_of(both[1]), SPOT[3::4, 3::4])
    assert index_of(both).original_sizes(0, 2).tolist() == [[40, 60]] * 2
    assert pickle.loads(pickle.dumps(a[0])).place is None


def test_joined_datasets_must_agree_on_their_box_classes(tmp_path):
    a, b = with_classes(tmp_path / "a", "cat", "dog"), with_classes(tmp_path / "b", "dog")
    with pytest.raises(UsageError, match="same --box-classes"):
        a + b
    c = with_classes(tmp_path / "c", "dog", box_classes=["cat", "dog", "eel"])
    assert ((a + c).box_classes, boxes_of((a + c)[1])[1]) == (["cat", "dog", "eel"], [1])
    with pytest.raises(ShardkitError, match="Pack them apart"):
        pack(a + packed(tmp_path / "d", {"image": PHOTO}), tmp_path / "e")


@pytest.mark.parametrize("damage", ["missing", "short", "flipped", "foreign", "with the index"])
def test_damaged_original_sizes_are_an_error_and_are_repaired(tmp_path, damage):
    source, out = class_folder(tmp_path / "in", 12), tmp_path / "out"
    options = {"size": 20, "shard_size": "10KB"}
    pack(source, out, **options)
    before, file = contents(out), out / SIZES_NAME
    data = file.read_bytes()
    assert index_of(Dataset(out)).original_sizes(2, 11).tolist() == [[40, 48]] * 9
    if damage == "foreign":
        pack(source, tmp_path / "other", seed=1, **options)
        data = (tmp_path / "other" / SIZES_NAME).read_bytes()
    file.write_bytes({"short": data[:-1], "foreign": data}.get(damage, b"\1" + data[1:]))
    if damage == "missing":
        file.unlink()
    with pytest.raises(DataError, match=SIZES_NAME):
        index_of(Dataset(out)).original_sizes(0, 12)
    assert [each.name for each in verify(LocalStore(out)).damaged] == [SIZES_NAME]
    if damage == "with the index":
        (out / "index.bin").unlink()
    assert SIZES_NAME in pack(source, out, repair=True, **options).datasets[0].repaired
    assert contents(out) == before


@pytest.mark.parametrize(
    "chain",
    [
        # Each dataset's box classes. "known" is a copy of the base, which has "a" and "b".
        ["a", "c"],
        ["a", "ac"],
        ["a", "abc"],
        ["Ac", "a"],  # "A" is the base's "a", until the source has both
        ["Ac", "a", "d"],
        ["b", "known", "ec"],
    ],
    ids=str,
)
def test_box_classes_that_an_iterable_gains_late_keep_their_names(tmp_path, monkeypatch, chain):
    def dataset(name, classes):
        shared = {"image": PHOTO, "boxes": [BOX]}
        samples = [shared | {"key": f"{name}-{each}", "box_labels": [each]} for each in classes]
        return packed(tmp_path / name, *samples)

    dataset("base", "ab")
    monkeypatch.setattr(iterables, "PART_ENTRIES", 1)  # so the first sample is all that is foreseen
    known = packed(tmp_path / "known", *Dataset(tmp_path / "base"))
    parts = [known if each == "known" else dataset(str(n), each) for n, each in enumerate(chain)]
    pack(itertools.chain(*parts), tmp_path / "base", append=True, workers=0)
    grown = Dataset(tmp_path / "base")
    names = [grown.box_classes[decode_boxes(each.fields[BOXES])[1][0]] for each in grown]
    assert [name.lower() for name in names] == [each.key[-1].lower() for each in grown]
    assert len(names) == 2 + sum(len(each) for each in chain if each != "known")
