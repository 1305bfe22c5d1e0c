"""Which files of a tar make a sample, and which of them are its image and its label.

`shardkit index` reads tars in place, by the same rules for images and labels.
"""

import re
from collections.abc import Collection, Mapping, Sequence

from shardkit.errors import ShardkitError
from shardkit.format.arrays import is_array_member
from shardkit.format.columns import json_object
from shardkit.format.record import NO_LABEL
from shardkit.format.tar import split_name
from shardkit.sources import names
from shardkit.sources.volumes import Member
from shardkit.text import as_integer

LABEL_FIELDS = ("cls", "cls.txt", "label", "class")
_LIKE_A_LABEL = re.compile(r"(.*\.)?(cls|labels?|class|target|category)(_?(id|name))?(\..*)?")
_NO_NAME = re.compile(
    r"[-+0-9.,\s\[\]()]+|(tensor|array|np\.\w+)\(.*|[\[{].*|.*[\0-\x1f\x7f].*", re.S
)


def look_like_samples(members: Sequence[Member], numbered: bool) -> bool:
    """Whether a tar's first files are samples rather than a folder of pictures.

    `numbered` says that the tar is one of several whose names differ by a number.
    """
    fields = {split_name(member.name)[1] for member in members}
    if not any(map(_is_image_field, fields)):
        in_one_folder = len({member.name.rpartition("/")[0] for member in members}) == 1
        several = in_one_folder and len(members) >= 1.5 * len(_group(members, ()))
        grouped = numbered or several or not fields.isdisjoint(LABEL_FIELDS)
        return grouped and any(map(is_array_member, fields))
    if not fields.isdisjoint(LABEL_FIELDS) or have_labels(members):
        return True
    if len({member.name.rpartition("/")[0] for member in members}) > 1 and not numbered:
        return False
    samples = _group(members, ())
    alike = len({frozenset(sample) for _, sample in samples[:-1] or samples}) == 1
    several = len(samples) > 1 and all(len(sample) > 1 for _, sample in samples[:-1])
    described = all(_is_described(sample) for _, sample in samples[:-1] or samples)
    if described and any("." in field and _is_image_field(field) for field in fields):
        return True  # k.1.jpg, k.2.jpg and k.json
    if several and not any(re.match(r"\d+\.", field) for field in fields):  # not cat.1.jpg
        return (alike or numbered) and not any("/" in key for key, _ in samples if not numbered)
    return numbered and not any("." in field for field in fields) and "/" not in members[0].name


def have_labels(members: Sequence[Member]) -> bool:
    """Whether any image has a `cls` file."""
    stems = {member.name[:-4] for member in members if member.name[-4:].lower() == ".cls"}
    return bool(stems) and not stems.isdisjoint(_image_stems(members))


def group(members: Sequence[Member]) -> list[tuple[str, dict[str, Member]]]:
    """Each sample's key and members, adjacent or not. A key that comes again is a new sample."""
    return _group(members, _dotted_keys(members))


def _group(members: Sequence[Member], dotted: Collection[str]) -> list[tuple[str, dict]]:
    samples: list[tuple[str, dict[str, Member]]] = []
    latest: dict[str, dict[str, Member]] = {}
    for member in members:
        key, field = key_and_field(member.name)
        stem = member.name
        while dotted and field and len(stem := stem.rpartition(".")[0]) > len(key):
            if stem in dotted:
                key, field = stem, member.name[len(stem) + 1 :].lower()
        if not field:
            continue
        if key not in latest or field in latest[key]:
            latest[key] = {}
            samples.append((key, latest[key]))
        latest[key][field] = member
    return samples


def _dotted_keys(members: Sequence[Member]) -> set[str]:
    """The keys that go on past the first dot: `img.001` of `img.001.jpg`.

    Such an image has its own label, or its middle differs from sample to sample, as `seg` in
    `a.seg.png` and `b.seg.png` does not.
    """
    stems = {stem: split_name(stem) for stem in _image_stems(members)}
    dotted = {stem: parts for stem, parts in stems.items() if parts[1]}
    if not dotted:
        return set()
    files = {member.name for member in members}
    own = {stem for stem in dotted if any(f"{stem}.{field}" in files for field in LABEL_FIELDS)}
    plain = {key for key, field in map(split_name, files) if "." not in field}
    rest = {stem: parts for stem, parts in dotted.items() if parts[0] not in plain}
    keys, middles = ({parts[side] for parts in rest.values()} for side in (0, 1))
    varying = len(middles) > max(len(keys), 2) or 2 * len(middles) > len(rest) > 2
    return own | rest.keys() if varying else own


def _image_stems(members: Sequence[Member]) -> list[str]:
    return [member.name.rpartition(".")[0] for member in members if names.is_image(member.name)]


def key_and_field(name: str) -> tuple[str, str]:
    """The field is empty for what `webdataset` passes over, such as `__meta__/info.json`."""
    return ("", "") if re.match(r"__[^/]*__($|/)", name) else split_name(name)


def image_field(fields: Collection[str], asked: str | None) -> str | None:
    """The one that was asked for, which the sample may lack, else the likeliest."""
    if asked:
        return asked.lower()
    return min(filter(_is_image_field, fields), key=_preference, default=None)


def find_label(
    fields: Mapping[str, bytes], asked: str | None, encoding: str | None, where: str
) -> tuple[str, int | str | None]:
    """The field that holds the label, or "", and the raw label for `ClassTable` to number.

    `asked` names a field or a key of the `json` field.
    """
    field = asked.lower() if asked else next((f for f in LABEL_FIELDS if f in fields), "")
    if field in fields:
        return field, _raw_label(_label_text(fields[field], encoding, where), where)
    if not asked or asked == "none":
        return "", None
    value = json_object(fields.get("json", b"")).get(asked)
    return "", None if value is None else _raw_label(value, where)


def _label_text(data: bytes, encoding: str | None, where: str) -> str:
    try:
        text = data.decode(encoding or "utf-8-sig")
    except UnicodeError:
        raise ShardkitError(
            f"{where}: the label {data[:20]!r} is not text. Name its --encoding, or pass "
            "--label-column none to keep it as a field."
        ) from None
    return text.strip() or text.strip(" ")  # a lone byte 10 is a binary label, not a blank


def _raw_label(value: object, where: str) -> int | str:
    text = str(value) or str(NO_LABEL)
    if (number := as_integer(text)) is not None:
        return number
    if isinstance(value, str) and not _NO_NAME.fullmatch(text):
        return text
    raise ShardkitError(
        f"{where}: the label {text[:40]!r} is not one whole number or name. Pass "
        "--label-column none to keep it as a field."
    )


def like_labels(fields: Collection[str]) -> list[str]:
    """The members or keys of `json` that may be labels, though none has the usual name."""
    fitting = (field for field in fields if _LIKE_A_LABEL.fullmatch(field.lower()))
    return sorted(field for field in fitting if not _is_image_field(field))


def _is_described(fields: Collection[str]) -> bool:
    has_text = any(field in names.SIDECAR_EXTENSIONS for field in fields)
    return has_text and any(map(_is_image_field, fields))


def _is_image_field(field: str) -> bool:
    return names.is_image("." + field) or field in ("img", "image")


def _preference(field: str) -> tuple[bool, bool, int, str]:
    """The photograph before its mask: `jpg`, then `png`, then the likes of `seg.png`."""
    kind = field.rpartition(".")[2]
    order = names.IMAGE_EXTENSIONS.index(kind) if kind in names.IMAGE_EXTENSIONS else -1
    return "." in field, not field.startswith(("image.", "img.", "rgb.", "input.")), order, field
