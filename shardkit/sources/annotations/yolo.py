"""YOLO's text: a line is a class's number, then a box's centre, width and height from 0 to 1.

A longer line is a polygon or an oriented box, or else a box and then its keypoints.
"""

import io
import re
from typing import NamedTuple

from shardkit.sources.base import Boxes, Unreadable
from shardkit.sources.text import is_remark, trim
from shardkit.text import as_integer

_SLACK = 0.01  # converters round
_OVERHANG = 1  # a shape may reach past its tile, and values in pixels reach much further


class Parsed(NamedTuple):
    boxes: Boxes
    polygons: int  # the longer lines that cannot be keypoints
    doubtful: int  # and those that may be, which are taken for polygons too


def parse(text: str, keypoints: bool = False, upright: bool = False) -> Parsed:
    """A polygon's bounds are its box. Raises Unreadable."""
    corners, labels, polygons, doubtful = [], [], 0, 0
    for number, line in enumerate(io.StringIO(text), 1):
        if not (line := trim(trim(line).strip(",;"))) or is_remark(line):
            continue
        first, *cells = _cells(line)
        try:
            label, values = as_integer(first), [float(cell.replace(",", ".")) for cell in cells]
        except ValueError:
            label, values = None, []
        values = values[:4] if keypoints else values
        may_be_pose = len(values) > 4 and _may_be_pose(values)
        if label is None or label < 0 or len(values) < 4 or (len(values) % 2 and not may_be_pose):
            raise Unreadable(
                f"line {number}, {line[:60]!r}, is not a class's number and then x, y, width and "
                "height"
            )
        if len(values) == 4:
            x, y, width, height = values
            box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        else:
            xs, ys = values[::2], values[1::2]
            box = min(xs), min(ys), max(xs), max(ys)
            polygons, doubtful = polygons + (not may_be_pose), doubtful + may_be_pose
        touches = max(box[:2]) <= 1 + _SLACK and min(box[2:]) >= -_SLACK
        if not (touches and all(-_OVERHANG <= value <= 1 + _OVERHANG for value in values)):
            raise Unreadable(f"line {number}, {line[:60]!r}, has values outside 0 to 1")
        corners.append(box)
        labels.append(label)
    return Parsed(Boxes(corners, labels, relative=True, upright=upright), polygons, doubtful)


def _may_be_pose(values: list[float]) -> bool:
    """A box, then points with a visibility each, or points that mostly lie in the box."""
    (x, y, width, height), rest = values[:4], values[4:]
    if len(rest) % 3 == 0 and set(rest[2::3]) <= {0, 1, 2}:
        return True
    if len(rest) % 2 or max(abs(2 * x - 1) + width, abs(2 * y - 1) + height) > 1 + 2 * _SLACK:
        return False
    seen = [point for point in zip(rest[::2], rest[1::2], strict=True) if max(point) > 0]
    inside = sum(max(abs(a - x) - width / 2, abs(b - y) - height / 2) <= _SLACK for a, b in seen)
    return 2 * inside >= len(seen)


def _cells(line: str) -> list[str]:
    """A comma is a decimal one only where something else separates the values."""
    cells = re.split(r",?\s*[\s;|]\s*", line.replace('"', ""))
    return cells if len(cells) > 1 else line.replace('"', "").split(",")
