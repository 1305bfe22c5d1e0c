"""When `.npy` files are a sample each, rather than stacks of images and their labels."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from shardkit.sources import names
from shardkit.sources.volumes import Member

LABEL_WORDS = {"y", "label", "labels", "target", "targets", "class", "classes"}

_NAMED = re.compile(r"(.*[^/])\.([a-z][\w-]*)\.npy", re.IGNORECASE)


def stem_and_member(name: str) -> tuple[str, str]:
    """`a.latent.npy` is the `latent.npy` of `a`, and `a.npy` its `npy`."""
    named = _NAMED.fullmatch(name)
    if named and not names.is_image(f".{named[2]}"):
        return named[1], f"{named[2].lower()}.npy"
    return name[: -len(".npy")], "npy"


def is_npy(name: str) -> bool:
    return name[-4:].lower() == ".npy"


def are_samples(files: Sequence[str]) -> bool:
    """Many files are, unless a few of them are labels. Few must be numbered, and nothing more."""
    bases = [names.base_name(name).lower() for name in files]
    of_labels = sum(not LABEL_WORDS.isdisjoint(re.findall("[a-z]+", base)) for base in bases)
    if len(bases) > names.FEW_PICTURES:
        return not 0 < of_labels <= names.FEW_PICTURES
    numbered = all(re.search(r"\d", base) and not names.any_split_in(base) for base in bases)
    return len(bases) > 1 and numbered and not of_labels


def lie_beside(images: Iterable[str], files: Iterable[str]) -> bool:
    """Whether any of the files belongs to one of the images."""
    stems = {stem for name in images for stem in (name, name.rpartition(".")[0])}
    return any(stem_and_member(name)[0] in stems for name in files)


def sizes_by_member(files: Iterable[Member]) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for file in files:
        sizes[stem_and_member(file.name)[1]] += file.size
    return sizes
