"""Which mask, twin or file of boxes belongs to an image.

The two have the same name but for the extension. A picture's may differ by words, the same for all:
`a_leftImg8bit.png` and `a_gtFine_labelIds.png`. A pair never crosses splits or class folders.
"""

import functools
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from shardkit.errors import ShardkitError
from shardkit.sources import names
from shardkit.sources.rules.twins import INPUT_WORDS, TARGET_WORDS
from shardkit.text import fold

_MASK_WORD = re.compile(
    r"(?<![a-z])(\w*mask|seg(mentation|map)?|annotation|label(id|map)?|gt|trimap|matte)s?(?![a-z])"
)
_IMAGE_PREFIX = re.compile(rf"(img|image|photo|{INPUT_WORDS})s?[-_. ]?")
MASK_PREFIX = re.compile(r"(mask|seg|segmentation|annotation|label|gt)s?[-_. ]?")
TWIN_PREFIX = re.compile(rf"({TARGET_WORDS})[-_. ]?")
# A number tells samples apart, but not a scale, as in `0001x4`.
_LAST_WORD = re.compile(r"(?<=.)[-_. ]+[^\W\d_][^-_. ]*$|(?<=\d)x\d[a-z]?$")
_MOST_WORDS = 3
_DEEPEST = 6  # folders that are compared

Affixes = tuple[str, str]  # before and after the part of a name that the two share
_PLAIN = "", ""


@dataclass(frozen=True)
class Pairs:
    partners: list[int | None]  # for each image, a place among the files
    pattern: str  # of the files' names, if they have words of their own: "*_mask"


def mentions_a_mask(name: str) -> bool:
    return bool(_MASK_WORD.search(name.lower()))


def pair(
    images: Sequence[str], files: Sequence[str], flag: str, prefix: re.Pattern[str] | None = None
) -> Pairs:
    """Both are whole paths. With a `prefix` that files may have, the names may differ by words."""
    words = prefix is not None
    image_folders, file_folders = _folder_sets(images, files)
    stems = [_stem(path) for path in images]
    spellings = [stems, *_without_shared_words(stems, images)] if words else [stems]
    known = {stem for spelling in spellings for stem in spelling}
    by_affixes: dict[Affixes, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for place, path in enumerate(files):
        for affixes, core in _readings(_stem(path), prefix):
            if core in known:
                by_affixes[affixes][core].append(place)
    best = {
        affixes: max(
            (_fits(each, image_folders, cores, file_folders) for each in spellings), key=len
        )
        for affixes, cores in by_affixes.items()
    }
    ranked = sorted(best, key=lambda affixes: (-len(best[affixes]), len("".join(affixes)), affixes))
    if not ranked or not (fits := best[ranked[0]]):
        return Pairs([None] * len(images), "")
    for image, found in fits.items():
        if len(found) > 1:
            found[:] = _spelled_alike(images[image], found, files, words)
        # Such as Cityscapes' colours, instances and labels.
        rivals = [best[other].get(image, []) for other in ranked[1:8] if ranked[0] != _PLAIN]
        if len(choices := sorted({files[each] for each in itertools.chain(found, *rivals)})) > 1:
            raise _ambiguous(images[image], choices, flag)
    _check_shared(images, files, fits, flag)
    partners = [fits[image][0] if image in fits else None for image in range(len(images))]
    before, after = ranked[0]
    example = names.base_name(files[next(iter(fits.values()))[0]]).rpartition(".")[0]
    pattern = f"{example[: len(before)]}*{example[len(example) - len(after) :]}"
    return Pairs(partners, pattern * (ranked[0] != _PLAIN))


def _stem(path: str) -> str:
    """`a.jpg.txt` counts as `a.txt` does."""
    base = fold(names.base_name(path))
    is_known = names.is_image(base) or base.endswith((".txt", ".xml", ".npy"))
    stem = base.rpartition(".")[0] if is_known else base
    return stem.rpartition(".")[0] if names.is_image(stem) else stem


def _readings(stem: str, prefix: re.Pattern[str] | None) -> Iterator[tuple[Affixes, str]]:
    first = prefix.match(stem) if prefix else None
    for before in {"", first[0] if first else ""}:
        core = rest = stem[len(before) :]
        yield (before, ""), core
        for _ in range(_MOST_WORDS if prefix else 0):
            if not (last := _LAST_WORD.search(core)):
                break
            core = core[: last.start()]
            if not names.split_in(last[0]):  # `1_val` is not the mask of `1_train`
                yield (before, rest[len(core) :]), core


def _without_shared_words(stems: list[str], paths: Sequence[str]) -> Iterator[list[str]]:
    """Less a first word such as `img`, or less a last word that a folder's images all have."""
    if all(prefixes := [_IMAGE_PREFIX.match(stem) for stem in stems]):
        yield [stem[match.end() :] for stem, match in zip(stems, prefixes, strict=True) if match]
    endings: dict[str, set[str]] = defaultdict(set)
    for stem, path in zip(stems, paths, strict=True):
        last = _LAST_WORD.search(stem)
        endings[os.path.dirname(path)].add(last[0] if last else "")
    if all(len(each) == 1 and "" not in each for each in endings.values()):
        yield [_LAST_WORD.sub("", stem) for stem in stems]


def _folder_sets(
    images: Sequence[str], files: Sequence[str]
) -> tuple[list[frozenset[str]], list[frozenset[str]]]:
    """The folders above each that can tell images apart. Splits go by their usual names."""
    folders = [[path.rpartition("/")[0] for path in paths] for paths in (images, files)]
    shared = _shared_depth({*folders[0], *folders[1]})

    def sets(own: list[str]) -> dict[str, frozenset[str]]:
        pieces = {folder: folder.split("/") for folder in set(own)}
        start = max(shared, _shared_depth(pieces) - 2)
        return {
            folder: frozenset(
                names.split_in(name) or fold(name) for name in each[start:][-_DEEPEST:]
            )
            for folder, each in pieces.items()
        }

    of_images, of_files = map(sets, folders)
    telling = set().union(*of_images.values())
    if not telling.isdisjoint(names.SPLITS.values()):
        telling.update(names.SPLITS.values())
    of_files = {folder: each & telling for folder, each in of_files.items()}
    return [of_images[each] for each in folders[0]], [of_files[each] for each in folders[1]]


def _shared_depth(folders: Iterable[str]) -> int:
    levels = zip(*(folder.split("/") for folder in folders), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda level: len(set(level)) == 1, levels))


def _fits(
    stems: list[str],
    image_folders: list[frozenset[str]],
    cores: dict[str, list[int]],
    file_folders: list[frozenset[str]],
) -> dict[int, list[int]]:
    """A folder of images takes its files from the folder that is most like it, and no other."""
    index: dict[frozenset[str], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for core, places in cores.items():
        for place in places:
            index[file_folders[place]][core].append(place)

    @functools.cache
    def nearest(folders: frozenset[str]) -> list[dict[str, list[int]]]:
        for size in range(len(folders), -1, -1):
            subsets = map(frozenset, itertools.combinations(sorted(folders), size))
            if found := [index[subset] for subset in subsets if subset in index]:
                return found
        return []

    return {
        image: found
        for image, (stem, folders) in enumerate(zip(stems, image_folders, strict=True))
        if (found := [place for each in nearest(folders) for place in each.get(stem, ())])
    }


def _spelled_alike(image: str, found: list[int], files: Sequence[str], words: bool) -> list[int]:
    """Letter case tells namesakes apart, and so does the extension where it is the image's own."""
    base = names.base_name(image)
    for start in [base, base.rpartition(".")[0]][words:]:
        if alike := [each for each in found if names.base_name(files[each]).startswith(start)]:
            return alike
    return found


def _check_shared(
    images: Sequence[str], files: Sequence[str], fits: dict[int, list[int]], flag: str
) -> None:
    uses = Counter(found[0] for found in fits.values())
    owners: dict[int, str] = {}
    for image, (place, *_) in fits.items():
        other = owners.setdefault(place, images[image]) if uses[place] > 1 else images[image]
        if other != images[image]:
            raise ShardkitError(
                f"{files[place]} fits both {other} and {images[image]}. Rename one, pack their "
                f"folders apart, or sort the files of {flag} into folders as the images are."
            )


def _ambiguous(image: str, choices: list[str], flag: str) -> ShardkitError:
    bases = [names.base_name(path) for path in choices]
    ending = re.search(r"[-_.][^-_.]*(\.[^.]*)?$", bases[-1])
    example = f", such as 'FOLDER/**/*{ending[0]}'" if ending and len(set(bases)) > 1 else ""
    return ShardkitError(
        f"{image} fits {len(choices):,} files: {', '.join(choices[:4])}. Give {flag} a narrower "
        f"folder, or a quoted pattern{example}."
    )
