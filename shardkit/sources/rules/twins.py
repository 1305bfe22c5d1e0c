"""Folders that look like classes, but hold versions of the same pictures, as `HR` and `LR` do.

The same file names alone do not tell, as many classes count their files from 0.
"""

import itertools
import re
from collections.abc import Mapping

from shardkit.errors import ShardkitError
from shardkit.sources import names
from shardkit.sources.volumes import Members

INPUT_WORDS = "lr|lq|low|nois[ey]|blur(?:red|ry)?|hazy|rainy?|degraded|inputs?|source|rgb"
TARGET_WORDS = "hr|hq|high|clean|clear|sharp|norain|gt|ground_?truth|targets?|outputs?|depths?"

_INPUT, _TARGET = (
    re.compile(
        rf"(?i:(.*[^a-z]|train|val|test)?({words})([^a-z].*|res)?)|(train|val|test)?_?{letter}"
    )
    for words, letter in ((INPUT_WORDS, "A"), (TARGET_WORDS, "B"))
)
# `low_risk` and `high-grade` are classes.
_GRADED = re.compile(r"(?i)(low|high)[-_ ]+(?!res|light|quality|dose|train|val|test|im)[a-z]")
_OWN_WORD = re.compile(rf"x\d$|(?<![a-z])({INPUT_WORDS}|{TARGET_WORDS})(?![a-z])")
_MOST_FOLDERS, _FEW = 5, 8


def refuse_twins(folders: Mapping[str, str], images: Members, where: str, flag: str) -> None:
    """`folders` has the class of each prefix, and `flag` would confirm them."""
    if not 2 <= len(folders) <= _MOST_FOLDERS:
        return
    inputs, targets = (
        sorted(prefix for prefix, name in folders.items() if words.fullmatch(name))
        for words in (_INPUT, _TARGET)
    )
    are_named = bool(inputs and targets) and {*inputs, *targets} == folders.keys()
    are_named &= not any(map(_GRADED.search, folders.values()))
    first, second = (inputs[0], targets[-1]) if are_named else sorted(folders)[:2]
    if first == second or not (are_named or _have_own_names(images, first)):
        return
    own, other = (_stems(images, prefix) for prefix in (first, second))
    if own and 10 * len(own & other) >= 9 * max(len(own), len(other)):
        name = re.sub(r"^[^a-z]*|[^a-z0-9_]", "", folders[second].lower())[:32] or "twin"
        raise ShardkitError(
            f"The folders {folders[first]!r} and {folders[second]!r} of {where} have the same file "
            "names, so they may hold pairs and not classes. Pack one with the other as its twins, "
            f"as in {where}/{folders[first]} --paired {name}={where}/{folders[second]}. If they "
            f"are classes, pass {flag}."
        )


def _have_own_names(images: Members, prefix: str) -> bool:
    """Whether its first files are named by more than a count, which another class would share."""
    inside = (name for name in images.names() if name.startswith(prefix))
    stems = [names.base_name(name).rpartition(".")[0] for name in itertools.islice(inside, _FEW)]
    return len(stems) == _FEW and len({re.sub(r"\d+", "", stem) for stem in stems}) == _FEW


def _stems(images: Members, prefix: str) -> set[str]:
    inside = (names.base_name(name) for name in images.names() if name.startswith(prefix))
    return {_OWN_WORD.sub("", name.rpartition(".")[0].lower()).strip("-_ ") for name in inside}
