"""The boxes in a place, in whichever format they are, and the names of their classes."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter

from shardkit.errors import ShardkitError, warn
from shardkit.format.classes import ClassTable
from shardkit.sources import names
from shardkit.sources.annotations import coco, voc, yolo, yolo_config
from shardkit.sources.annotations.places import Place, path_of_any
from shardkit.sources.annotations.yolo_config import YoloConfig, has_names
from shardkit.sources.base import MAX_FIELD_BYTES, Boxes, Unreadable, check_file_size
from shardkit.sources.class_lists import parse_classes
from shardkit.sources.rules.pairs import pair
from shardkit.sources.text import Text
from shardkit.sources.volumes import Member
from shardkit.text import counted

EXTENSIONS = ("xml", "txt", "json")
MAX_COCO_BYTES = 4 << 30
MAX_TEXT_BYTES = 8 << 20  # of one image's boxes, which take up to 40 times as much in memory
_START = 1 << 20  # of a file, by which it is told
_CLASS_LIST = re.compile(r"classes\.txt|.*\.(names|ya?ml)", re.IGNORECASE)


@dataclass
class FoundBoxes:
    origin: str  # for the user
    classes: ClassTable
    boxes: list[Boxes | Unreadable | None]  # for each image; None if nothing speaks of it
    missing: str  # why such an image is skipped, or "" if it has no objects
    unused: list[str] = field(default_factory=list)  # what speaks of no image
    of_a_split: bool = False  # so that it rightly leaves out the images of others


def is_coco(path: str, encoding: str | None) -> bool:
    """Whether a file on a disk starts as COCO's JSON does."""
    with open(path, "rb") as file:
        return _starts_as_coco(file.read(_START), path, encoding)


def is_yolo_config(path: str, encoding: str | None) -> bool:
    return names.extension(path) in yolo_config.EXTENSIONS and has_names(
        Text.of_file(path, encoding)
    )


def read_boxes(
    place: Place,
    images: Sequence[str],
    given: ClassTable,
    config: YoloConfig | None,
    encoding: str | None,
) -> FoundBoxes:
    """`images` are whole paths, and `given` is `--box-classes`."""
    files = {
        kind: [file for file in place.files if names.extension(file.name) == kind]
        for kind in EXTENSIONS
    }
    partners = {
        kind: pair(images, [*map(path_of_any, files[kind])], "--boxes").partners
        for kind in ("xml", "txt")
    }
    fitting = [kind for kind in partners if any(each is not None for each in partners[kind])]
    if len(fitting) > 1:
        raise ShardkitError(
            f"{place.title} has both .xml and .txt files for the images. Give --boxes a quoted "
            "pattern that chooses, such as 'FOLDER/**/*.xml'."
        )
    if fitting == ["xml"]:
        return _voc(place, files["xml"], partners["xml"], given, encoding)
    if fitting:
        return _yolo(place, files["txt"], partners["txt"], given, config, encoding)
    try:
        return _coco(place, files["json"], images, given, encoding)
    except MemoryError:
        pass  # out here, its memory is free again
    raise ShardkitError(
        f"There is not enough memory to read the JSON of {place.title}, which takes several times "
        "its size. Allow more, or give --boxes the file of one split."
    )


def read_all(files: Sequence[Member], limit: int) -> Iterator[tuple[int, bytes | Unreadable]]:
    """Each one's place in `files` and its bytes, in storage order."""
    order = sorted(range(len(files)), key=lambda n: (files[n].volume.path, files[n].place))
    for volume, group in itertools.groupby(order, lambda n: files[n].volume):
        numbers = list(group)
        step = len(numbers) if volume.sequential else 1024
        for start in range(0, len(numbers), step):
            batch = numbers[start : start + step]
            with volume.open_for(files[n] for n in batch if files[n].size <= limit) as read:
                for number in batch:
                    try:
                        check_file_size(files[number].size, limit)
                        yield number, read(files[number])
                    except Unreadable as problem:
                        yield number, problem


def _coco(
    place: Place,
    files: list[Member],
    images: Sequence[str],
    given: ClassTable,
    encoding: str | None,
) -> FoundBoxes:
    # COCO's own folder also has captions and keypoints.
    files = [file for file in files if "instances" in names.base_name(file.name)] or files
    parsed: dict[str, coco.Coco] = {}
    for number, data in read_all(files, MAX_COCO_BYTES):
        title = path_of_any(files[number])
        if isinstance(data, Unreadable):
            raise ShardkitError(f"Cannot read {title}: {data}.")
        if len(place.files) == 1 or _starts_as_coco(data[:_START], title, encoding):
            parsed[title] = coco.parse(Text(data, title, encoding).checked().lines().read(), title)
    if not parsed:
        raise ShardkitError(
            f"{place.title} has no boxes for these images: neither COCO's JSON, nor Pascal VOC's "
            ".xml or YOLO's .txt files that are named as the images are."
        )
    titles = sorted(parsed, key=lambda title: (names.split_in(title) != "train", title))
    classes = given or functools.reduce(
        ClassTable.merge, (parsed[t].classes for t in titles), given
    )
    entries = [
        (title, name, boxes)
        for title in titles
        for name, boxes in _relabelled(parsed[title], classes, title)
    ]
    # A file's name says which split it means, unless that leaves it without images.
    paths = [f"{'' if _in_a_split(name) else title}/{name}" for title, name, _ in entries]
    _check_listed_once([(title, name) for title, name, _ in entries])
    partners = pair(images, paths, "--boxes").partners
    if len(titles) == 1 and not any(each is not None for each in partners):
        partners = pair(images, [f"/{name}" for _, name, _ in entries], "--boxes").partners
    used = set(partners)
    crowds = sum(each.crowds for each in parsed.values())
    origin = ", ".join(dict.fromkeys(map(names.base_name, titles)))
    return FoundBoxes(
        f"{origin} (COCO" + f", without {counted(crowds, 'crowd')}" * bool(crowds) + ")",
        classes,
        [None if each is None else entries[each][2] for each in partners],
        f"{origin} does not list it",
        [name for number, (_, name, _) in enumerate(entries) if number not in used],
        any(names.split_in(names.base_name(title)) for title in titles),
    )


def _in_a_split(name: str) -> bool:
    return bool(names.split_in(name.rpartition("/")[0]))


def _relabelled(
    found: coco.Coco, classes: ClassTable, title: str
) -> Iterator[tuple[str, Boxes | Unreadable]]:
    """With labels that are places in `classes`."""
    sound = (boxes for _, boxes in found.images if isinstance(boxes, Boxes))
    used = {int(label) for boxes in sound for label in boxes.labels}
    numbers = classes.renumbering(found.classes, title, used)
    for name, boxes in found.images:
        if isinstance(boxes, Boxes):
            boxes = replace(boxes, labels=[numbers[int(label)] for label in boxes.labels])
        yield name, boxes


def _check_listed_once(entries: list[tuple[str, str]]) -> None:
    for (title, name), following in itertools.pairwise(sorted(entries)):
        if (title, name) == following:
            raise ShardkitError(f"{title} lists the image {name} twice. Join its two entries.")


def _voc(
    place: Place,
    files: list[Member],
    partners: list[int | None],
    given: ClassTable,
    encoding: str | None,
) -> FoundBoxes:
    """All files count toward the classes, so that splits which are packed apart agree."""
    parsed: dict[int, Boxes | Unreadable] = {}
    seen: set[str] = set()
    for number, data in read_all(files, MAX_TEXT_BYTES):
        try:
            if isinstance(data, Unreadable):
                raise data
            title, asked = path_of_any(files[number]), encoding or voc.declared_encoding(data)
            parsed[number] = boxes = voc.parse(_decoded(data, asked))
            new = set(map(str, boxes.labels)) - seen
            if not all(map(str.isascii, new)):  # other text is not used, so it may be garbled
                Text(data, title, asked).checked()
            seen |= new
        except Unreadable as problem:
            parsed[number] = Unreadable(f"{files[number].name}: {problem}")
    used = {n: b for n in partners if n is not None and isinstance(b := parsed[n], Boxes)}
    if given:
        seen = {str(label) for boxes in used.values() for label in boxes.labels}
    classes, numbers = given.number_column(seen, place.title)
    for number, boxes in used.items():
        parsed[number] = replace(boxes, labels=[numbers[str(name)] for name in boxes.labels])
    if zeros := [
        files[number].name for number, boxes in used.items() if voc.counts_from_zero(boxes)
    ]:
        warn(
            f"{counted(len(zeros), 'file')} of {place.title}, such as {min(zeros)}, start a box at "
            "0, and Pascal VOC counts from 1. If they count from 0, all boxes get one pixel more "
            "at the left and the top."
        )
    return FoundBoxes(
        f"{place.title} (Pascal VOC)",
        classes,
        [None if each is None else parsed[each] for each in partners],
        "it has no .xml file",
        _unused(files, partners),
    )


def _yolo(
    place: Place,
    files: list[Member],
    partners: list[int | None],
    given: ClassTable,
    config: YoloConfig | None,
    encoding: str | None,
) -> FoundBoxes:
    classes, named_by = (given, "") if given else _yolo_classes(place, encoding)
    wanted = sorted({each for each in partners if each is not None})
    parsed: dict[int, Boxes | Unreadable] = {}
    long_lines = yolo.LongLines()
    for number, data in read_all([files[each] for each in wanted], MAX_TEXT_BYTES):
        file = files[wanted[number]]
        try:
            if isinstance(data, Unreadable):
                raise data
            boxes = yolo.parse(_decoded(data, encoding), config, long_lines)
            title = path_of_any(file)
            labels = [classes.number(label, title) for label in boxes.labels]
            parsed[wanted[number]] = replace(boxes, labels=labels)
        except Unreadable as problem:
            parsed[wanted[number]] = Unreadable(f"{file.name}: {problem}")
    if long_lines.may_be_keypoints(config):
        raise ShardkitError(
            f"{place.title} has lines of more than five values, which may be "
            "keypoints or polygons. Put a data.yaml beside the folder, with `names:` and either "
            "`kpt_shape: [17, 3]` for so many keypoints, or `task: segment` for polygons."
        )
    return FoundBoxes(
        f"{place.title} (YOLO" + f", names from {named_by}" * bool(named_by) + ")",
        classes,
        [None if each is None else parsed[each] for each in partners],
        "",
        [name for name in _unused(files, partners) if names.base_name(name) != named_by],
    )


def _yolo_classes(place: Place, encoding: str | None) -> tuple[ClassTable, str]:
    """From the lists that YOLO's tools keep beside the labels or above them, if those agree."""
    lists: dict[str, ClassTable] = {}
    for file in sorted([*place.files, *place.around], key=attrgetter("name")):
        if _CLASS_LIST.fullmatch(names.base_name(file.name)) and file.size < MAX_FIELD_BYTES:
            text = Text(file.read(), path_of_any(file), encoding)
            if names.extension(file.name) not in yolo_config.EXTENSIONS or has_names(text):
                lists[text.title] = parse_classes(text.checked(), of_boxes=True)
    for (first, one), (second, other) in itertools.pairwise(lists.items()):
        if one != other:
            raise ShardkitError(
                f"{first} and {second} name different classes. Choose one with --box-classes."
            )
    found = ((each, names.base_name(title)) for title, each in lists.items())
    return next(found, (ClassTable(of_boxes=True), ""))


def _unused(files: list[Member], partners: list[int | None]) -> list[str]:
    used = set(partners)
    return [file.name for number, file in enumerate(files) if number not in used]


def _starts_as_coco(start: bytes, title: str, encoding: str | None) -> bool:
    try:
        return coco.looks_like_coco(Text(start, title, encoding).lines().read())
    except (ShardkitError, UnicodeError):
        return False


def _decoded(data: bytes, encoding: str | None) -> str:
    """Raises Unreadable."""
    try:
        return Text(data, "it", encoding).lines().read()
    except (ShardkitError, UnicodeError) as error:
        raise Unreadable(str(error)) from None
