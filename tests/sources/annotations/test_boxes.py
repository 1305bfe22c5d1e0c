"""COCO's, Pascal VOC's and YOLO's files: the same boxes in each must be stored alike."""

import contextlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packing.support import skipped
from packing.test_annotate import boxes_of, extent, saved
from sources.helpers import jpeg, no_warnings, read_splits, write_files, zip_bytes
from sources.test_fuzz import mutations
from support.fuzzing import EXAMPLES

from shardkit import Dataset, ShardkitError, ShardkitWarning, UsageError, pack
from shardkit.sources.annotations import coco, voc, yolo
from shardkit.sources.base import Unreadable

SIZE = 16, 12  # of `jpeg()`
CLASSES = ["cat", "dog"]
OBJECTS = [(1, (2, 3, 10, 9)), (0, (0, 0, 16, 12))]
HALVED = [[[1, 1.5, 5, 4.5], [0, 0, 8, 6]], [1, 0]]


def as_coco(images, size=SIZE, ids=(3, 90), **changes):
    listed = [
        {"id": 10 + n, "file_name": name, "width": size[0], "height": size[1]}
        for n, name in enumerate(images)
    ]
    annotations = [
        {"image_id": 10 + n, "category_id": ids[label], "bbox": [x, y, x2 - x, y2 - y]}
        | {"iscrowd": 0, "segmentation": [[0, 1, 2, 3]]}
        | changes
        for n, objects in enumerate(images.values())
        for label, (x, y, x2, y2) in objects
    ]
    categories = [{"id": each, "name": name} for each, name in zip(ids, CLASSES, strict=True)]
    whole = {"images": listed, "annotations": annotations, "categories": categories[::-1]}
    return json.dumps(whole)


def as_voc(objects, size=SIZE):
    def box(x1, y1, x2, y2):
        sides = {"ymax": y2, "xmin": x1 + 1, "ymin": y1 + 1, "xmax": x2}
        return "<bndbox>" + "".join(f"<{k}>{v}</{k}>" for k, v in sides.items()) + "</bndbox>"

    part = f"<part><name>head</name>{box(1, 1, 2, 2)}</part><difficult>1</difficult>"
    inside = [f"<object>{part}<name>{CLASSES[n]}</name>{box(*b)}</object>\n" for n, b in objects]
    stated = "<size><height>{1}</height><width>{0}</width></size>".format(*size)
    return f"<annotation>\n{stated}\n{''.join(inside)}</annotation>\n"


def as_yolo(objects, size=SIZE):
    width, height = size
    return "".join(
        f"{n} {(x + x2) / 2 / width:.7f} {(y + y2) / 2 / height:.7f} {(x2 - x) / width:.7f} "
        f"{(y2 - y) / height:.7f}\n"
        for n, (x, y, x2, y2) in objects
    )


def annotated(format, images, size=SIZE):
    if format == "coco":
        return {"boxes/a.json": as_coco(images, size)}
    write, ending = (as_voc, "xml") if format == "voc" else (as_yolo, "txt")
    files = {f"boxes/{name[:-4]}.{ending}": write(each, size) for name, each in images.items()}
    return files | ({"boxes/classes.txt": "cat\ndog\n"} if format == "yolo" else {})


def stored(folder):
    return {sample.key: boxes_of(sample) for sample in Dataset(folder)}


def run(root, files, flag="boxes", path="boxes", **options):
    write_files(root, {"images/a.jpg": jpeg(), "images/b.jpg": jpeg()} | files)
    pack(root / "images", root / "out", **{"size": 6, flag: root / path} | options)
    return stored(root / "out")


formats = pytest.mark.parametrize("format", ["coco", "voc", "yolo"])


@formats
@pytest.mark.parametrize("flag", ["boxes", "labels"])
def test_each_format_gives_the_same_boxes(tmp_path, format, flag):
    files = annotated(format, {"a.jpg": OBJECTS, "b.jpg": []})
    with no_warnings():
        found = run(tmp_path, files, flag, "boxes/a.json" if format == "coco" else "boxes")
    assert found == {"a.jpg": HALVED, "b.jpg": [[], []]}
    assert Dataset(tmp_path / "out").box_classes == CLASSES


@st.composite
def objects(draw):
    x, y = (sorted(draw(st.sets(st.integers(0, n), min_size=2, max_size=2))) for n in SIZE)
    return draw(st.integers(0, 1)), (x[0], y[0], x[1], y[1])


@settings(max_examples=50)
@given(st.lists(objects(), min_size=1, max_size=4))
def test_the_parsers_give_back_what_was_written(drawn):
    labels, corners = zip(*drawn, strict=True)
    ((_, from_coco),) = coco.parse(as_coco({"a": drawn}), "").images
    from_voc, from_yolo = (
        voc.parse(as_voc(drawn)),
        yolo.parse(as_yolo(drawn), None, yolo.LongLines()),
    )
    assert tuple(from_coco.corners) == tuple(from_voc.corners) == corners
    assert np.allclose(np.multiply(from_yolo.corners, SIZE * 2), corners, atol=1e-4)
    assert from_coco.labels == from_yolo.labels == [*map(CLASSES.index, from_voc.labels)]
    assert (tuple(from_coco.labels), from_coco.size, from_voc.size) == (labels, SIZE, SIZE)


@pytest.mark.parametrize(
    ("format", "orientation", "drawn_on", "asked"),
    [
        ("coco", 6, "raw", None),
        ("coco", 6, "upright", None),
        ("voc", 8, "raw", None),
        ("voc", 8, "upright", None),
        ("voc", 3, "raw", "--drawn-on"),
        ("yolo", 6, "upright", "--drawn-on"),
        ("yolo", 6, "upright", None),
        ("yolo", 6, "raw", "--drawn-on"),
        ("coco", 3, "upright", "--drawn-on"),
    ],
)
def test_boxes_follow_exif_rotation(tmp_path, format, orientation, drawn_on, asked):
    raw = np.zeros((12, 16), np.uint8)
    raw[1:5, 2:12] = 255
    upright = np.rot90(raw, {3: 2, 6: -1, 8: 1}[orientation])
    seen = raw if drawn_on == "raw" else upright
    files = annotated(format, {"a.png": [(0, [*map(int, extent(seen))])]}, seen.shape[::-1])
    write_files(tmp_path, files | {"images/a.png": saved(raw, orientation=orientation)})
    paths, boxes = (tmp_path / "images", tmp_path / "out"), tmp_path / "boxes"
    if asked:
        with pytest.raises(ShardkitError, match=asked):
            pack(*paths, boxes=boxes)
    elif format == "yolo":  # Ultralytics turns photos upright
        write_files(tmp_path, {"data.yaml": "names: [cat, dog]\n"})
    with no_warnings():
        pack(*paths, boxes=boxes, drawn_on=asked and drawn_on)
    assert stored(tmp_path / "out") == {"a.png": [[extent(upright)], [0]]}


def test_cocos_own_layout(tmp_path):
    crowded = json.loads(as_coco({"2.jpg": OBJECTS}))
    crowded["annotations"][0]["iscrowd"] = 1
    files = {
        "train2017/1.jpg": jpeg(),
        "val2017/2.jpg": jpeg(),
        "test2017/3.jpg": jpeg(),
        "annotations/instances_train2017.json": as_coco({"1.jpg": OBJECTS, "9.jpg": []}).encode(),
        "annotations/instances_val2017.json": json.dumps(crowded).encode(),
        "annotations/captions_val2017.json": b'{"images": [], "annotations": []}',
    }
    write_files(tmp_path, {"coco.zip": zip_bytes(files)})
    with pytest.warns(ShardkitWarning, match="no boxes for the split test"):
        text = pack(tmp_path / "coco.zip", tmp_path / "x", labels="annotations", dry_run=True)
        pack(tmp_path / "coco.zip", tmp_path / "out", labels="annotations", size=6)
    assert "without 1 crowd" in str(text.preview) and "0 cat, 1 dog" in str(text.preview)
    assert stored(tmp_path / "out/train") == {"1.jpg": HALVED}
    assert stored(tmp_path / "out/val") == {"2.jpg": [[[0, 0, 8, 6]], [0]]}
    assert "9.jpg" in [each["name"] for each in skipped(tmp_path / "out/train")]


@pytest.mark.parametrize("layout", ["{kind}/{split}", "{split}/{kind}", "{split}"])
def test_yolos_layouts(tmp_path, layout):
    files = {"data.yaml": "nc: 2\nnames:\n  0: cat\n  1: dog\n", "README.txt": "Hello"}
    for seed, (split, own) in enumerate([("train", OBJECTS), ("valid", OBJECTS[1:])]):
        files[layout.format(kind="images", split=split) + "/1.jpg"] = jpeg(seed)
        files[layout.format(kind="labels", split=split) + "/1.txt"] = as_yolo(own)
    root = write_files(tmp_path / "set", files)
    for name, path in [("a", root), ("b", root / "data.yaml")]:
        with no_warnings():
            pack(root, tmp_path / name, boxes=path, size=6)
        assert stored(tmp_path / name / "train") == {"1.jpg": HALVED}
        val = Dataset(tmp_path / name / "val")
        assert (val.box_classes, boxes_of(val[0])[1]) == (CLASSES, [0])
        assert set(val[0].fields) == {"jpg", "boxes.json"}


def test_cocos_names_count_in_full(tmp_path):
    names = ["train/a.jpg", "train/a.png", "train/A.jpg", "val/a.jpg"]
    listed = {name: OBJECTS[:1] * count for count, name in enumerate(names)}
    write_files(tmp_path / "in", {name: jpeg(seed) for seed, name in enumerate(names)})
    write_files(tmp_path, {"train.json": as_coco(listed)})
    splits = read_splits(tmp_path / "in", labels=tmp_path / "train.json")
    found = {f"{k}/{i.name}": len(i.boxes.labels) for k in splits for i in splits[k].items}
    assert found == {name: len(each) for name, each in listed.items()}


@pytest.mark.parametrize("option", [{"box_classes": CLASSES}, {"drawn_on": "raw"}])
def test_an_option_without_annotations_gets_a_warning(tmp_path, option):
    with pytest.warns(ShardkitWarning, match="has no effect"):
        pack([{"image": jpeg()}], tmp_path, **option)


@formats
def test_box_classes_give_the_order(tmp_path, format):
    files = annotated(format, {"a.jpg": OBJECTS, "b.jpg": []})
    found = run(tmp_path, files, box_classes=["background", "Dog", "cat"])
    assert found["a.jpg"][1] == ([1, 0] if format == "yolo" else [1, 2])


@formats
def test_an_image_of_which_nothing_is_said(tmp_path, format):
    expected = pytest.warns(ShardkitWarning, match=r"b.jpg, had no .txt")
    with expected if format == "yolo" else no_warnings():
        found = run(tmp_path, annotated(format, {"a.jpg": OBJECTS}))
    if format == "yolo":
        assert found["b.jpg"] == [[], []]
    else:
        assert [(s["name"], s["error"]) for s in skipped(tmp_path / "out")] == [("b.jpg", True)]


YOLO, VOC, COCO = as_yolo(OBJECTS), as_voc(OBJECTS), as_coco({"a.jpg": OBJECTS, "b.jpg": []})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeff# boxes\r\n\r\n" + YOLO.replace("\n", " \r\n")),
        ("a.txt", YOLO.replace(" ", "\t").replace(".", ",").encode("utf-16")),
        ("a.txt", YOLO.replace(" ", ",")),
        ("a.txt", YOLO.replace(" ", ", ")),
        ("a.txt", YOLO.replace(" ", ";").replace(".", ",")),
        ("a.txt", "1.0e+00" + YOLO[1:]),
        ("a.xml", ('<?xml version="1.0" encoding="utf-8"?>' + VOC).encode("utf-16")),
        ("a.xml", VOC.replace("<size>", "<path>D:\\图片</path><size>").encode("gbk")),
        ("a.xml", "\n" + VOC.replace(">cat<", "> cat\n<").replace(">10<", ">10.0<")),
        ("a.xml", VOC.replace("<width>16", "<width>0").replace("<height>12", "<height>0")),
        ("a.json", f"// exported\n{COCO}"),
        ("a.json", json.dumps(json.loads(COCO), indent=2).encode("utf-16")),
        (
            "a.json",
            COCO.replace('"image_id": 10', '"image_id": "10"').replace("a.jpg", r"x\\A.JPG"),
        ),
    ],
)
def test_files_as_tools_really_save_them(tmp_path, name, text):
    other = {"txt": {"boxes/b.txt": ""}, "xml": {"boxes/b.xml": as_voc([])}}.get(name[2:], {})
    with no_warnings():
        assert run(tmp_path, other | {f"boxes/{name}": text})["a.jpg"] == HALVED


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("a.txt", "0 2 3 10 9", "a.txt: line 1, '0 2 3 10 9', has values outside 0 to 1"),
        ("a.txt", YOLO + "0 .5 .5 .1 .1 .9", "line 3"),
        ("a.txt", "cat .5 .5 .1 .1", "is not a class's number"),
        ("a.txt", "0 nan .5 .1 .1", "outside 0 to 1"),
        ("a.xml", VOC[:-20], "a.xml: it is not valid XML"),
        ("a.xml", VOC.replace("<xmax>10", "<xmax>1"), "object 1 has no possible box"),
        ("a.xml", VOC.replace("<name>dog</name>", ""), "object 1 has no <name>"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]>' + VOC, "entities"),
        ("a.xml", "<annotations><image/></annotations>", "not Pascal VOC's"),
        ("a.xml", as_voc(OBJECTS, (32, 24)), "for 32 x 24 pixels, and the image is 16 x 12"),
        ("a.json", COCO.replace("8, 6]", "-8, 6]"), "[2, 3, -8, 6] is not x, y, width"),
    ],
)
def test_a_bad_file_costs_its_image_and_is_named(tmp_path, name, text, reason):
    other = {"txt": {"boxes/b.txt": ""}, "xml": {"boxes/b.xml": as_voc([])}}.get(name[2:], {})
    assert list(run(tmp_path, other | {f"boxes/{name}": text})) == ["b.jpg"]
    (skip,) = skipped(tmp_path / "out")
    assert (skip["name"], skip["error"], reason in skip["reason"]) == ("a.jpg", True, True), skip


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.json": COCO[:-30]}, "a.json is not valid JSON"),
        ({"a.json": COCO.replace('"category_id": 90', '"category_id": 7')}, "category_id 7"),
        ({"a.json": COCO.replace('"id": 11', '"id": 10')}, "an id of its own"),
        ({"a.json": COCO.replace("b.jpg", "a.jpg")}, "lists the image a.jpg twice"),
        ({"a.json": COCO.replace("categories", "licenses")}, "no list of 'categories'"),
        ({"a.json": as_coco({"x.jpg": []})}, "names none of the images"),
        ({"a.txt": YOLO, "classes.txt": "cat"}, "a.txt has the box label 1"),
        ({"a.txt": YOLO, "classes.txt": "a\nb", "o.names": "b\na"}, "different classes"),
        ({"a.txt": YOLO, "a.xml": VOC}, "both .xml and .txt"),
        ({"a.xml": VOC, "b.xml": VOC.replace("cat", "Cat")}, "one class or two.*--box-classes"),
        ({"x.xml": VOC}, "no boxes for these images"),
    ],
)
def test_what_cannot_be_told_is_an_error(tmp_path, files, message):
    with pytest.raises(ShardkitError, match=message):
        run(tmp_path, {f"boxes/{name}": text for name, text in files.items()})


@pytest.mark.parametrize(
    ("name", "text", "message", "first"),
    [
        ("xml", VOC.replace("<xmin>3", "<xmin>0"), "counts from 1", [0, 1.5, 5, 4.5]),
    ],
)
def test_doubtful_files(tmp_path, name, text, message, first):
    with pytest.warns(ShardkitWarning, match=message):
        found = run(tmp_path, {f"boxes/{image}.{name}": text for image in "ab"})
    assert found["a.jpg"][0][0] == first


@pytest.mark.parametrize(("name", "text"), [("txt", YOLO), ("xml", VOC)])
def test_boxes_beside_the_images_stay_fields_unless_asked_for(tmp_path, name, text):
    write_files(tmp_path, {"in/a.jpg": jpeg(), f"in/a.{name}": text})
    with pytest.warns(ShardkitWarning, match="as --boxes"):
        pack(tmp_path / "in", tmp_path / "out", size=6)
    assert Dataset(tmp_path / "out")[0].fields[name] == text.encode()


def test_cocos_json_is_no_source_and_json_lines_stay_a_table(tmp_path):
    rows = (json.dumps({"file": f"{n}.jpg", "label": n, "annotations": []}) for n in "ab")
    files = {"c.json": COCO, "t.json": "\n".join(rows), "i/a.jpg": jpeg(), "i/b.jpg": jpeg()}
    write_files(tmp_path, files)
    with pytest.raises(UsageError, match="as --labels"):
        read_splits(tmp_path / "c.json")
    assert read_splits(tmp_path / "i", labels=tmp_path / "t.json")[""].classes == ["a", "b"]


@pytest.mark.fuzz
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "seed"), [("a.txt", YOLO), ("a.xml", VOC), ("a.json", COCO)])
def test_damaged_files(tmp_path, name, seed):
    write_files(tmp_path, {"images/a.jpg": jpeg(), f"boxes/{name}": seed})
    options = {"boxes": tmp_path / "boxes", "dry_run": True}
    assert (
        pack(tmp_path / "images", tmp_path / "out", **options).preview.splits[0].examples[0].boxes
    )

    @settings(max_examples=EXAMPLES)
    @given(mutations(seed.encode()))
    def check(data):
        (tmp_path / "boxes" / name).write_bytes(data)
        with contextlib.suppress(ShardkitError):
            pack(tmp_path / "images", tmp_path / "out", **options)

    check()


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just("id"), inner),
    max_leaves=5,
)


@pytest.mark.fuzz
@pytest.mark.filterwarnings("ignore")
@settings(max_examples=EXAMPLES)
@given(st.data())
def test_any_value_in_cocos_json(data):
    whole = json.loads(COCO)
    entry = data.draw(st.sampled_from([whole, *(each[0] for each in whole.values())]))
    entry[data.draw(st.sampled_from(sorted(entry)))] = data.draw(_JSON)
    with contextlib.suppress(ShardkitError):
        found = coco.parse(json.dumps(whole), "a.json")
        for _, boxes in found.images:
            assert isinstance(boxes, Unreadable) or max([0, *boxes.labels]) < len(found.classes)
