"""COCO's JSON: a box is x, y, width and height in pixels, and its class is a category's id."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

from shardkit.errors import ShardkitError, warn
from shardkit.sources.base import Boxes, Unreadable
from shardkit.sources.text import trim
from shardkit.text import as_integer

_LISTS = re.compile(r'"(images|annotations|categories)"\s*:\s*\[\s*[{\]]')
_JSON_LINES = re.compile(r"[^\n]*\}\s*\n\s*\{")


@dataclass(frozen=True)
class Coco:
    classes: list[str]  # by rising id. The ids have gaps, and the labels do not.
    images: list[tuple[str, Boxes | Unreadable]]  # each one's file name, and labels in `classes`
    crowds: int


def looks_like_coco(start: str) -> bool:
    start = _without_remarks(start)
    return start[:1] == "{" and bool(_LISTS.search(start)) and not _JSON_LINES.match(start)


def parse(text: str, title: str) -> Coco:
    try:
        whole = json.loads(_without_remarks(text), object_hook=_slim)
    except (ValueError, RecursionError) as error:
        raise ShardkitError(
            f"{title} is not valid JSON: {error}. Correct it, or copy it again."
        ) from None
    images, annotations, categories = (
        _objects(whole, key, title) for key in ("images", "annotations", "categories")
    )
    annotations = [each for entry in annotations for each in _segments(entry)]
    classes, labels = _categories(categories, title)
    found: dict[Any, list[dict]] = {_id(image.get("id")): [] for image in images}
    if len(found) < len(images) or None in found:
        raise ShardkitError(f"{title} does not give each of its images an id of its own.")
    crowds, strays = 0, []
    for annotation in annotations:
        if (image := _id(annotation.get("image_id"))) not in found:
            strays.append(annotation.get("image_id"))
        elif "category_id" not in annotation:
            raise ShardkitError(
                f"{title} has annotations with {', '.join(list(annotation)[:8])} and no "
                "category_id, so it is not COCO's file of boxes. That is the one named like "
                "instances_train2017.json."
            )
        elif _id(annotation.get("category_id")) not in labels:
            raise ShardkitError(
                f"{title} has an annotation with the category_id "
                f"{annotation.get('category_id')!r:.60}, which its categories lack. Add it there."
            )
        elif _id(annotation.get("iscrowd")) in (1, "true", "True"):
            crowds += 1
        else:
            found[image].append(annotation)
    if strays:
        warn(
            f"{len(strays):,} annotations of {title} are left out, as it lists no image with their "
            f"image_id, such as {strays[0]!r:.60}."
        )
    pairs = zip(images, found.values(), strict=True)
    listed = [(_name(image, title), _boxes(image, own, labels)) for image, own in pairs]
    return Coco(classes, listed, crowds)


def _without_remarks(text: str) -> str:
    text = trim(text)
    return text if text[:1] == "{" else trim(re.sub(r"(?m)^(#|//|```).*", "", text))


def _slim(value: dict) -> dict:
    """Outlines are most of a file, and would take gigabytes."""
    value.pop("segmentation", None)
    value.pop("keypoints", None)
    return value


def _objects(whole: Any, key: str, title: str) -> list[dict]:
    found = whole.get(key) if isinstance(whole, dict) else None
    if not isinstance(found, list) or not all(isinstance(each, dict) for each in found):
        raise ShardkitError(
            f"{title} has no list of {key!r}, so it is not COCO's file of boxes. That is the one "
            "named like instances_train2017.json."
        )
    return found


def _segments(annotation: dict) -> list[dict]:
    """The panoptic format has one annotation for each image, which lists its segments."""
    if not isinstance(segments := annotation.get("segments_info"), list):
        return [annotation]
    image = {"image_id": annotation.get("image_id")}
    return [(each if isinstance(each, dict) else {}) | image for each in segments]


def _id(value: Any) -> int | str | None:
    """Converters write 7 as "7" and as 7.0, and not always alike in one file."""
    if type(value) is int or not isinstance(value, str | float | bool):
        return value if type(value) is int else None
    number = as_integer(str(value))
    return str(value) if number is None else number


def _categories(categories: list[dict], title: str) -> tuple[list[str], dict[Any, int]]:
    named = {_id(each.get("id")): each.get("name") for each in categories}
    unnamed = not all(isinstance(name, str | int) and trim(str(name)) for name in named.values())
    if len(named) < len(categories) or None in named or unnamed:
        raise ShardkitError(f"{title} does not give each category a name, and an id of its own.")
    ids = sorted(named, key=lambda each: (isinstance(each, str), each))
    return [trim(str(named[each])) for each in ids], {each: n for n, each in enumerate(ids)}


def _name(image: dict, title: str) -> str:
    if isinstance(name := image.get("file_name"), str) and trim(name):
        return trim(name).replace("\\", "/")
    if isinstance(url := image.get("coco_url"), str):  # LVIS has only this
        return "/".join(url.split("/")[-2:])
    raise ShardkitError(f"{title} gives the image {image.get('id')!r:.60} no file_name.")


def _boxes(image: dict, annotations: list[dict], labels: dict[Any, int]) -> Boxes | Unreadable:
    corners = []
    for annotation in annotations:
        try:
            box = annotation.get("bbox")
            x, y, width, height = map(float, box if isinstance(box, list) else ())
            if not (width >= 0 and height >= 0 and math.isfinite(x + y + width + height)):
                raise ValueError
        except (TypeError, ValueError, OverflowError):
            return Unreadable(f"the bbox {box!r:.60} is not x, y, width and height")
        corners.append((x, y, x + width, y + height))
    across, down = (_id(image.get(side)) for side in ("width", "height"))
    size = (across, down) if type(across) is int and type(down) is int and across * down else None
    return Boxes(corners, [labels[_id(each["category_id"])] for each in annotations], size)
