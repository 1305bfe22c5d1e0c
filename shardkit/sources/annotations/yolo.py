"""YOLO's text: a line is a class's number, then a box's centre, width and height from 0 to 1."""

import re

from shardkit.sources.base import Boxes, Unreadable
from shardkit.sources.text import is_remark, trim
from shardkit.text import as_integer

_SLACK = 0.01  # converters round


def parse(text: str) -> tuple[Boxes, bool]:
    """And whether a line was a polygon, whose bounds are its box. Raises Unreadable."""
    corners, labels, polygons = [], [], False
    for number, line in enumerate(text.splitlines(), 1):
        if not (line := trim(trim(line).strip(",;"))) or is_remark(line):
            continue
        first, *cells = _cells(line)
        try:
            label, values = as_integer(first), [float(cell.replace(",", ".")) for cell in cells]
        except ValueError:
            label, values = None, []
        if label is None or label < 0 or len(values) < 4 or len(values) % 2:
            raise Unreadable(
                f"line {number}, {line[:60]!r}, is not a class's number and then x, y, width and "
                "height"
            )
        if not all(-_SLACK <= value <= 1 + _SLACK for value in values):
            raise Unreadable(f"line {number}, {line[:60]!r}, has values outside 0 to 1")
        if len(values) == 4:
            x, y, width, height = values
            corners.append((x - width / 2, y - height / 2, x + width / 2, y + height / 2))
        else:
            xs, ys, polygons = values[::2], values[1::2], True
            corners.append((min(xs), min(ys), max(xs), max(ys)))
        labels.append(label)
    return Boxes(corners, labels, relative=True), polygons


def _cells(line: str) -> list[str]:
    """A comma is a decimal one only where something else separates the values."""
    cells = re.split(r",?\s*[\s;|]\s*", line.replace('"', ""))
    return cells if len(cells) > 1 else line.replace('"', "").split(",")
