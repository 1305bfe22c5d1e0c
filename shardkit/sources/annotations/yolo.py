"""YOLO's text: a line is a class's number, then a box's centre, width and height from 0 to 1.

A longer line is a polygon or an oriented box, or else a box and then its keypoints.
"""

import io
import re
from collections import Counter
from dataclasses import dataclass, field

from shardkit.sources.annotations.yolo_config import YoloConfig
from shardkit.sources.base import Boxes, Unreadable
from shardkit.sources.text import is_remark, trim
from shardkit.text import as_integer

_SLACK = 0.01  # converters round
_OVERHANG = 1  # a shape may reach past its tile, and values in pixels reach much further


@dataclass
class LongLines:
    """What a dataset's longer lines look like. One seldom tells, and all together do."""

    looks: Counter[str] = field(default_factory=Counter)  # as `_look` says
    lengths: set[int] = field(default_factory=set)

    def may_be_keypoints(self, config: YoloConfig | None) -> bool:
        """A config without `kpt_shape` speaks for polygons, but may have been written by hand."""
        if config and config.polygons:
            return False
        keypoints, either, polygons = (self.looks[k] for k in ("keypoints", "either", "polygon"))
        mostly = 2 * keypoints > either + polygons or (not config and either > 9 * polygons)
        return (mostly and len(self.lengths) == 1) or bool(self.looks["visibilities"])


def parse(text: str, config: YoloConfig | None, long_lines: LongLines) -> Boxes:
    """Unless `config` has keypoints, a longer line gives its bounds. Raises Unreadable."""
    corners, labels = [], []
    for number, line in enumerate(io.StringIO(text), 1):
        if not (line := trim(trim(line).strip(",;"))) or is_remark(line):
            continue
        first, *cells = _cells(line)
        try:
            label, values = as_integer(first), [float(cell.replace(",", ".")) for cell in cells]
        except ValueError:
            label, values = None, []
        values = values[:4] if config and config.keypoints else values
        if len(values) > 4:
            long_lines.looks[_look(values)] += 1
            long_lines.lengths.add(len(values))
        if label is None or label < 0 or len(values) < 4 or len(values) % 2:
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
        touches = max(box[:2]) <= 1 + _SLACK and min(box[2:]) >= -_SLACK
        if not (touches and all(-_OVERHANG <= value <= 1 + _OVERHANG for value in values)):
            raise Unreadable(f"line {number}, {line[:60]!r}, has values outside 0 to 1")
        corners.append(box)
        labels.append(label)
    # Ultralytics, whose config it is, turns a photo upright before it takes the boxes.
    return Boxes(corners, labels, relative=True, upright=bool(config))


def _look(values: list[float]) -> str:
    """Keypoints have a visibility each, or else lie mostly in the box that comes before them."""
    (x, y, width, height), rest = values[:4], values[4:]
    if len(rest) % 3 == 0 and (flags := set(rest[2::3])) <= {0, 1, 2}:
        return "visibilities" if 2 in flags or len(rest) % 2 else "keypoints"
    if len(rest) % 2 or max(abs(2 * x - 1) + width, abs(2 * y - 1) + height) > 1 + 10 * _SLACK:
        return "polygon"

    def is_inside(point: tuple[float, float]) -> bool:
        return max(abs(point[0] - x) - width / 2, abs(point[1] - y) - height / 2) <= _SLACK

    seen = [point for point in zip(rest[::2], rest[1::2], strict=True) if max(point) > 0]
    if 2 * sum(map(is_inside, seen)) < len(seen):
        return "polygon"
    # A small polygon's corners all lie near its first, the second among them.
    return "either" if is_inside((width, height)) else "keypoints"


def _cells(line: str) -> list[str]:
    """A comma is a decimal one only where something else separates the values."""
    cells = re.split(r",?\s*[\s;|]\s*", line.replace('"', ""))
    return cells if len(cells) > 1 else line.replace('"', "").split(",")
