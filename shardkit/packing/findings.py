"""What workers find in the samples, judged together: a reason to stop, a warning, or nothing.

A finding's key may be followed by a space and a {field}. Its text speaks of so many {samples}.
"""

from collections.abc import Mapping

from shardkit.errors import ShardkitError
from shardkit.format.manifest import Pixels
from shardkit.imaging.bands import EITHER_END
from shardkit.sources.text import NAME_THE_ENCODING

Findings = Mapping[str, tuple[int, str]]  # for each key: how many samples, and the name of one

ENOUGH_TO_TELL = 64  # samples, before the rest is seen
NATIVE = "native"  # followed by a type and a count of bands
REENCODED = "reencoded"  # not resized, and yet its very pixels could not be kept
_NATIVE = "Or pass --pixels native, which keeps every band and value."
_RANGE = (
    "Give `shardkit pack` the values that become black and white in all pictures, as in --range "
    f"0,4095 or, from Python, range=(0, 4095). {_NATIVE}"
)
_BAND = (
    "Save the pictures with the three bands that you want, as --range only scales them. If the "
    f"band is opacity, lay them on a background first. {_NATIVE}"
)

# One such sample stops the pack.
_NEVER = {
    "unscaled": "{samples} pixels of no usual range: floats run from 0 to 1, and integers to "
    f"65,535. {_RANGE}",
    "unreadable": "{samples} deep colour in JPEG 2000 or in a TIFF's separate planes, whose values "
    "cannot be read in full. Save the pictures as 16-bit PNG, to which --range applies. "
    "Or, for a TIFF, pass --pixels native, which keeps every band and value.",
    "inexact": "{samples} values that would change, as native pixels are uint8, uint16, int16 or "
    "float32. If that is acceptable, convert the pictures to one of those first.",
    "axis": "{samples} " + EITHER_END,
    "band": "{samples} a band besides grey or RGB, such as infrared or depth, which would be lost "
    f"or be taken for opacity. {_BAND}",
    "turned": "{samples} an EXIF orientation, and nothing tells whether the masks, twins or boxes "
    "were drawn before or after it was applied. Pass --drawn-on upright if the annotation tool "
    "showed photos as viewers do, or else --drawn-on raw. `shardkit info --preview` shows if they "
    "fit.",
    "lossy": "{samples} a JPEG as the mask that is not just black and white. Its compression has "
    "made up classes along every edge. Give --masks the masks as PNG, with their true values.",
}
# These stop it unless they are the odd ones out, as a dark frame among photos is.
_NOT_AS_A_RULE = {
    "narrow": "{samples} deep pixels that use little of their type's range, so that 8 bits would "
    f"keep few of their levels. {_RANGE}",
    "veiled": "{samples} an alpha band that is nowhere clear and nowhere opaque, as infrared or "
    f"depth would be. {_BAND}",
    "tiny": "{samples} boxes only within the first pixel. Boxes count in pixels, not from 0 to 1: "
    "multiply them by the width and the height.",
    "encoded": "{samples} a field {field} that is not Unicode text. Convert it to UTF-8, or "
    + NAME_THE_ENCODING,
}
_WARNINGS = {
    "encoded": "{samples} a field {field} that is not Unicode text, and keeps its bytes. To store "
    f"it as UTF-8, {NAME_THE_ENCODING}",
    "tiny": _NOT_AS_A_RULE["tiny"],
    "shrunk": "{samples} a larger twin, and both are resized, which changes how the small picture "
    "was degraded. For super-resolution, --size 0 keeps their very pixels.",
    "empty": "{samples} a box that covers nothing of the image. Such boxes are left out.",
    "outside": "{samples} a box that lies more outside the image than inside, and is clipped. "
    "Check that the boxes belong to these images, at this size.",
    "mask": "{samples} a field {field} that looks like a mask. It is stored at its old size, and "
    "no longer fits the image. To resize it too, name its column or member with --masks.",
    "voc": "{samples} Pascal VOC's boxes in a field {field}, which no longer fit the image. "
    "To move them with it, give their folder as --boxes.",
    "json": "{samples} boxes or points in pixels in a field {field}. They are stored at the old "
    "size, and no longer fit the image. To move boxes with it, give them as --boxes, or from "
    "Python as 'boxes'. --size 0 keeps the old size.",
    "yolo": "{samples} YOLO's boxes in a field {field}, which is stored as a caption. To pack them "
    "as boxes, give their folder as --boxes.",
}


class WouldBeWrong(ShardkitError):
    """The samples need another option or another form, so the work on them is of no use."""


def stop_if_wrong(
    findings: Findings, samples: int, *, unanimous: int | None = None, sound_deep: int = 0
) -> None:
    """Of so many `samples`, which join a dataset that has `sound_deep` good deep pictures.

    With `unanimous`, the rest is yet to be seen, and it takes that many without an exception.
    """
    for key, (count, _) in sorted(findings.items()):
        peers = count + sound_deep + deep_pictures(findings) if key == "narrow" else samples
        if unanimous is None:
            is_the_rule = count >= peers or count > max(1, peers // 4)
        else:
            is_the_rule = count >= max(peers, unanimous)
        if key in _NEVER or (key.partition(" ")[0] in _NOT_AS_A_RULE and is_the_rule):
            raise WouldBeWrong(_describe(key, findings, _NEVER | _NOT_AS_A_RULE))


def native_pixels(findings: Findings, stored: Pixels | None = None) -> Pixels | None:
    """What all pictures have, and those of the dataset that they join. Raises WouldBeWrong."""
    found = {}
    for key in sorted(findings, key=lambda key: (-findings[key][0], key)):
        if key.startswith(f"{NATIVE} "):
            _, type, bands = key.split()
            found[Pixels(type, int(bands))] = key
    usual = stored or next(iter(found), None)
    for pixels, key in found.items():
        if usual and pixels != usual:
            others = "the dataset has" if stored else _samples(findings, found[usual])
            raise WouldBeWrong(
                f"{_samples(findings, key)} {pixels}, and {others} {usual}. With --pixels native, "
                "all pictures need the same type and bands. Convert them, or pack them apart."
            )
    return usual


def deep_pictures(findings: Findings) -> int:
    """Those that fill their type's range."""
    return findings.get("deep", (0, ""))[0]


def reencoded_pictures(findings: Findings) -> int:
    return findings.get(REENCODED, (0, ""))[0]


def describe_warnings(findings: Findings) -> list[str]:
    keys = (key for key in sorted(findings) if key.partition(" ")[0] in _WARNINGS)
    return [_describe(key, findings, _WARNINGS) for key in keys]


def _describe(key: str, findings: Findings, texts: Mapping[str, str]) -> str:
    kind, _, field = key.partition(" ")
    return texts[kind].format(samples=_samples(findings, key), field=repr(field))


def _samples(findings: Findings, key: str) -> str:
    count, name = findings[key]
    return f"{name} and {count - 1:,} more have" if count > 1 else f"{name} has"
