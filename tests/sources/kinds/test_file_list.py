import json
import os

import pytest
from sources.helpers import images, jpeg, memory_under, read, read_splits, write_files
from support.pictures import write_dataset

from shardkit.errors import ShardkitError, ShardkitWarning, UsageError
from shardkit.sources.class_lists import parse_classes, read_classes
from shardkit.sources.text import Text

NAMES = "img/b 1.jpg", "img/café.png", "img/c.jpg"
CLEAN = "path,label\nimg/b 1.jpg,dog\nimg/café.png,cat\nimg/c.jpg,dog\n"
ROWS = [line.split(",") for line in CLEAN.splitlines()[1:]]


@pytest.fixture
def listing(tmp_path):
    write_files(tmp_path, images(*NAMES))
    return lambda text, name="list.csv": write_files(tmp_path, {name: text}) / name


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", " , ", " ")),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", ",,\n", "\n\n,\n")),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("img/", "./IMG/"),
        CLEAN.replace("img/", "/img/"),
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace("path,label", "File Name,CLASS"),
        CLEAN.replace("path,label", "bild,label"),
        CLEAN.replace(".jpg", "").replace(".png", ""),
        CLEAN.partition("\n")[2],
        CLEAN.partition("\n")[2].replace(",", " "),
        CLEAN + CLEAN.partition("\n")[0],
        "Pets, as of May\n\n" + CLEAN,
        "sep=;\nImage;\n" + CLEAN.replace(",", ";"),
        ",label,path\n" + "".join(f'{i},"{b}","{a}"\n' for i, (a, b) in enumerate(ROWS)),
        "\n\n".join(json.dumps({"Image": path, "label": label}) for path, label in ROWS),
        json.dumps([{"file_name": path, "label": label} for path, label in ROWS], indent=1),
    ],
)
def test_every_way_of_saving_gives_the_same_samples(listing, text):
    found = read(listing(text))
    assert (found.classes, found.errors) == (["cat", "dog"], {})
    assert [(item.name, item.label, item.image, item.fields) for item in found.items] == [
        (name, label, jpeg(seed), {})
        for seed, (name, label) in enumerate(zip(NAMES, (1, 0, 1), strict=True))
    ]


@pytest.mark.parametrize(
    "text",
    [
        "img/b 1.jpg 10\nimg/café.png 2\nimg/c.jpg -1\n",
        "path,label\nimg/b 1.jpg,10.0\nimg/café.png,02\nimg/c.jpg,\n",
        "img/b 1.jpg 1.000000e+01\nimg/café.png 2\nimg/c.jpg NaN",
        "img/b 1.jpg \uff11\uff10\nimg/café.png 2\nimg/c.jpg -1\n",
        "path;label\nimg/b 1.jpg;10,0\nimg/café.png;2\nimg/c.jpg;#N/A\n",
    ],
)
def test_numbers_are_kept(listing, text):
    found = read(listing(text))
    assert (found.labels, found.classes) == (list(zip(NAMES, (10, 2, -1), strict=True)), None)


def test_other_columns_become_fields_and_splits(listing):
    text = 'image,Caption,w,split\nimg/c.jpg,"a, b\nc",3,Validation\nimg/c.jpg,,4,train\n'
    splits = read_splits(listing(text))
    assert list(splits) == ["train", "val"]
    assert splits["val"].items[0].fields == {"txt": b"a, b\nc", "json": b'{"w": 3}'}


@pytest.mark.parametrize("head", [b"\x89HDF\r\n\x1a\n", b"\xff" * 300])
def test_a_large_file_of_no_known_kind_is_refused_unread(listing, head):
    os.truncate(path := listing(head, "images.h5"), 32 << 20)
    with memory_under(4 << 20), pytest.raises(ShardkitError, match=r"images\.h5 is not a text"):
        read(path)


def test_flags_name_the_columns(listing):
    path = listing("front,back,kind\nimg/c.jpg,img/b 1.jpg,7\n")
    with pytest.raises(ShardkitError, match="--image-column with one of: front, back"):
        read(path)
    with pytest.warns(ShardkitWarning, match="--label-column"):
        read(path, image_column="back")
    assert read(path, image_column="Back", label_column="kind").labels == [("img/b 1.jpg", 7)]
    with pytest.raises(UsageError, match="front, kind"):
        read(path, image_column="back", label_column="sort")


def test_missing_repeated_and_absolute_paths(listing, tmp_path):
    found = read(
        listing(f"path,y\n{tmp_path}/img/c.jpg,0\nimg/no.jpg,1\n,2\n../img/c.jpg,3", "l/l.csv")
    )
    assert [item.label for item in found.items] == [0, 3]
    assert found.errors == {"img/no.jpg": "the file is missing", "line 4": "the row names no file"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\n", "lists no files"),
        ("{}\n", "lists no files"),
        ("path,label\nother/1.jpg,1\n", "Paths start at"),
        (CLEAN.replace("c.jpg,dog", "c.jpg,Dog"), "'Dog' and 'dog'"),
        (CLEAN.replace("png,cat", "png,cat, tabby"), "line 3: 3 values for 2 columns"),
        (CLEAN.replace("png,cat", 'png,"cat'), "line 3: a double quote is not closed"),
        ("path,label,Label\nimg/c.jpg,1,2\n", "two columns named 'label'"),
        ("path,class,category\nimg/c.jpg,1,2\n", "both 'class' and 'category'"),
        ("path,label\nimg/c.jpg,0.5\n", "not one whole number"),
        ("img/c.jpg 1.000\n", "not one whole number"),
        ("img/c.jpg 1 0 1\n", "not one whole number"),
        ("img/c.jpg 1\nimg/c.jpg 2\nimg/c.jpg l\n", "'l' stands among numbers"),
        ("img/c.jpg -4\n", "Labels start at 0"),
        ('{"path": "img/c.jpg"}\n{"path": \n', "line 2"),
    ],
)
def test_ambiguities_are_named(listing, text, message):
    with pytest.raises(ShardkitError, match=message):
        read(listing(text))


def test_a_class_list_settles_names_and_bounds_numbers(listing):
    classes = listing("dog\ncat\n", "classes.txt")
    found = read(listing(CLEAN.replace("c.jpg,dog", "c.jpg,Dog")), classes=classes)
    assert [item.label for item in found.items] == [0, 1, 0]
    with pytest.raises(ShardkitError, match=r"'emu' is not .* starts with 'dog'"):
        read(listing(CLEAN.replace("cat", "emu")), classes=classes)
    with pytest.raises(ShardkitError, match="has the label 2"):
        read(listing("img/c.jpg 2"), classes=classes)
    assert read(listing("img/c.jpg 10"), classes=listing("1\n10\n2", "c.txt")).items[0].label == 1


@pytest.mark.parametrize(
    "data",
    [
        "café\r\nhot dog, small \r\nemu\r\n\r\n".encode("utf-8-sig"),
        'café;;\n"hot dog, small";;\nemu;;\n;;\n'.encode("utf-8-sig"),
        "\ncafé\n\nhot dog, small\n\nemu".encode("utf-16"),
        "```text\ncafé\nhot dog, small\nemu\n```\n".encode(),
    ],
)
def test_class_lists_as_people_save_them(data):
    assert parse_classes(Text(data, "c.txt")) == ["café", "hot dog, small", "emu"]


@pytest.mark.parametrize(
    "heading",
    [
        "Class name\n",
        "Our pets\n\n",
        "# pets\n",
        'Our pets\n""\n',
        "ID,Class name\n",
        ",label\tindex\n",
    ],
)
def test_a_heading_never_becomes_class_zero(heading):
    with pytest.raises(ShardkitError, match="line 1"):
        parse_classes(Text(f"{heading}cat\ndog\n".encode(), "c.txt"))


def test_classes_of_a_dataset_and_of_wordnet(tmp_path):
    assert read_classes(str(write_dataset(tmp_path, [1])))[:2] == ["class0", "class1"]
    assert parse_classes(Text(b"n01440764 tench, Tinca\nn01443537 goldfish", "")) == [
        "n01440764",
        "n01443537",
    ]
