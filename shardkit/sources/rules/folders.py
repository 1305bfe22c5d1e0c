"""Which folders are wrappers, splits, parts and classes. One rule for disk and archive.

A prefix is a folder's name with its slash, or "".
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from shardkit.errors import ShardkitError, warn
from shardkit.sources import names

_KAGGLE_IMAGENET = re.compile(r"(.*/)?Data/CLS-LOC/")
_IMAGE_FOLDERS = {"images", "imgs", "jpegimages"}
_NOT_CLASSES = {*_IMAGE_FOLDERS, "image", "img", "jpg", "png", "data", "dataset", "unlabeled"}
_COMPANIONS = re.compile(r"(annotation|mask|label|trimap|thumbnail|depth)s?|segmentation\w*|gt")
_LABEL_FILE = re.compile(r"label|anno|train|test|(?<![a-z])val|setid|caption|metadata|truth")
_PURPOSES = re.compile(  # of images beside train/ and test/
    r"(seg_)?pred\w*|infer\w*|extra|additional|unlabell?ed|unknown|query|gallery|(ex|s)amples?|demo"
    r"|all|raw|new|public|private|aug\w*|(in|out)puts?|results?"
)
_PART = re.compile(
    r"(.*[^a-z])?(part|shard|chunk|batch|fold|volume|archive|download|images?|imgs?|photos|data"
    r"|train|val|test)[-_. ]*(?=\(?\d+\)?$)"
)


def are_parts(folders: Collection[str]) -> bool:
    """Named alike but for a number, with a word that does not name a class: `images_001`."""
    stems = {match and match.group() for match in (_PART.match(name.lower()) for name in folders)}
    return len(folders) > 1 and len(stems) == 1 and None not in stems


def _alike_but_for_split(folders: Iterable[str]) -> dict[str, str]:
    """`cars_train` and `cars_test` are splits. `bullet_train` and `test_tube` are not."""
    alike = defaultdict(list)
    for name in filter(names.split_in, folders):
        alike[names.without_split(name)].append(name)
    groups = (group for group in alike.values() if len({*map(names.split_in, group)}) > 1)
    return {name: str(names.split_in(name)) for group in groups for name in group}


def _is_no_class(folder: str) -> bool:
    name = folder.lower()
    return name in _NOT_CLASSES or any(each.fullmatch(name) for each in (_PURPOSES, _COMPANIONS))


def is_metadata(name: str) -> bool:
    """A table that describes the images beside and below it, by Hugging Face's convention."""
    return names.base_name(name).lower() in ("metadata.csv", "metadata.jsonl")


def may_hold_labels(name: str) -> bool:
    base = names.base_name(name).lower()
    if "submission" in base:
        return False
    if base.endswith((*names.TABLE_SUFFIXES, ".parquet", ".xlsx", ".cls")):
        return True
    return base.endswith((".txt", ".json", ".mat", ".lst")) and bool(_LABEL_FILE.search(base))


class FolderLayout:
    def __init__(
        self,
        images: Iterable[str],
        others: Iterable[str],
        folders: Collection[str],
        location: str,
        kind: str | None,
        classes: Collection[str] | None,
        in_archive: bool,
    ) -> None:
        """`images` has the prefix of each image, and `others` the names of the other files."""
        self._location, self._kind, self._in_archive = location, kind, in_archive
        self._classes = classes or ()
        counts, self._others = Counter(images), list(others)
        # How many images lie in each folder of a prefix, with "" for those that lie loose.
        self._images: dict[str, Counter[str]] = defaultdict(Counter)
        for folder, count in counts.items():
            prefix = ""
            for name in folder.split("/"):
                self._images[prefix][name] += count
                prefix += name + "/"
        self._empty = folders
        kaggle = next(filter(None, map(_KAGGLE_IMAGENET.match, counts)), None)
        self.root = kaggle.group() if kaggle else ""
        while not kaggle and (only := self._only_folder(self.root)) and self._is_wrapper(only):
            self.root += only + "/"

    def splits(self) -> dict[str, str]:
        """Each split's prefix, or the root's under the name ""."""
        return self._splits_at(self.root) or {"": self.root}

    def inside(self, prefix: str) -> str:
        """A split's or a part's prefix below what only wraps it, as in `val/images`."""
        while (name := self._only_folder(prefix)) and name not in self._classes:
            filler = name.lower() in (*_NOT_CLASSES, "unknown") or names.split_in(name)
            if not (filler or name in prefix.split("/") or self._holds_classes(f"{prefix}{name}/")):
                break
            prefix += name + "/"
        return prefix

    def class_folders(self, prefix: str) -> dict[str, str]:
        """The class of each prefix that is one, those without images included. Empty if flat."""
        counts = self._images[prefix]
        folders = self._folders(prefix)
        if not folders or self._kind == "flat":
            return {}
        if self._kind != "classes" and not set(folders) <= set(self._classes):
            if self._are_described_parts(prefix):
                return {}
            if are_parts(folders):
                return self._classes_of_parts(prefix)
        loose = counts[""]
        if 2 * loose > counts.total() and self._kind != "classes":
            raise ShardkitError(
                f"{self._location} has {loose:,} images outside any folder and "
                f"{counts.total() - loose:,} in folders such as {folders[0]!r}. Pass --kind flat "
                "to pack all without labels, or --kind classes to pack the folders as classes."
            )
        if self._kind != "classes":
            self._refuse_splits_inside(prefix)
            if indexed := self._classes_under_letters(prefix):
                return indexed
        if self._kind != "classes" and not self._classes:
            self._check_classes(prefix)
        below = (name[len(prefix) :] for name in self._all_folders if name.startswith(prefix))
        every = {name.partition("/")[0] for name in below} - {""} | set(folders)
        return {f"{prefix}{name}/": name for name in every}

    def confirming_flag(self, prefix: str) -> str:
        """The flag that says the folders at `prefix` are classes. `--kind` speaks of the top."""
        top = prefix == self.root and prefix.count("/") <= self._in_archive
        return "--kind classes" if top else "--classes with their names"

    def has_images(self, prefix: str) -> bool:
        return bool(self._images.get(prefix))

    def is_flat(self, prefix: str) -> bool:
        return not self._folders(prefix)

    @functools.cached_property
    def _all_folders(self) -> set[str]:
        return {name.rpartition("/")[0] for name in self._others} | set(self._empty)

    def _splits_at(self, root: str) -> dict[str, str]:
        """Empty if the folders are classes, of which "train" may be one."""
        folders = self._folders(root)
        named = {name: split for name in folders if (split := names.split_named(name))}
        named |= _alike_but_for_split(folders)
        words = set(map(names.any_split_in, folders))
        if named and None not in words and (len(words) > 1 or not self._are_flat(root, named)):
            named = {name: name for name in folders} | named  # `test_a` beside `train`
        classes = {name for split in named for name in self._folders(f"{root}{split}/")}
        if named and len(classes) > 1:  # `holdout/`, with the classes of `train/`
            for name in folders:
                if name not in named and set(inner := self._folders(f"{root}{name}/")) <= classes:
                    named |= {name: name} if len(inner) > 1 else {}
        if len(named) == len(folders):
            is_split = (len(named) > 1 or bool(classes)) and not are_parts(folders)
        else:
            is_split = len(named) > 1 and bool(classes or {"train", "val"} <= {*named.values()})
        if not is_split or self._kind == "classes":
            return {}
        if len(set(named.values())) < len(named):  # both val/ and validation/
            named = {name: name for name in named}
        prefixes = {split: f"{root}{name}/" for name, split in named.items()}
        return {split: prefixes[split] for split in names.split_order(prefixes)}

    def _is_wrapper(self, name: str) -> bool:
        root, inside = self.root, f"{self.root}{name}/"
        holds_images = "" in self._images[inside]
        if name in self._classes or (holds_images and "" in self._images[root]):
            return False
        if self._kind == "classes":
            return self._in_archive and not holds_images and not root
        if name.lower() in _NOT_CLASSES or self._splits_at(inside):
            return True
        if names.split_named(name) and (self._in_archive or self.is_flat(inside)):
            return True
        if self._in_archive:
            alone = {folder.partition("/")[0] for folder in self._all_folders} <= {name, ""}
            return not holds_images or (alone and not root)
        if names.split_named(name):  # a lone train/ of classes is a split
            return False
        return not holds_images or name == names.base_name(self._location.rstrip("/"))

    def _are_described_parts(self, prefix: str) -> bool:
        """Numbered folders with a file of the same number beside each: 00000/, 00000.parquet."""
        folders = self._folders(prefix)
        if not all(map(str.isdigit, folders)):
            return False
        others = set(self._others)
        return all(f"{prefix}{name}.parquet" in others for name in folders)

    def _classes_of_parts(self, prefix: str) -> dict[str, str]:
        parts = self._folders(prefix)
        warn(
            f"The folders of {self._where(prefix)}, such as {parts[0]!r}, are taken for parts of "
            "one dataset. Pass --kind flat for no labels, or if they are classes, "
            f"{self.confirming_flag(prefix)}."
        )
        insides = [self.inside(f"{prefix}{part}/") for part in parts]
        if split := next((inside for inside in insides if self._splits_at(inside)), None):
            raise ShardkitError(
                f"{self._where(split)} holds splits, but is one part of several. Join the parts in "
                "one folder, or pass a list of the images as --labels."
            )
        return {f"{inside}{name}/": name for inside in insides for name in self._folders(inside)}

    def _classes_under_letters(self, prefix: str) -> dict[str, str]:
        """Where letters only sort words, a class is a path: `abbey` or `arena/hockey` in `a`."""
        letters = self._folders(prefix)
        if len(letters) < 2 or any(len(each) > 1 or each in self._classes for each in letters):
            return {}
        classes = {}
        for folder, counts in self._images.items():
            if "" in counts and folder.startswith(prefix) and folder != prefix:
                letter, _, name = (path := folder[len(prefix) : -1]).partition("/")
                if not (name.startswith(letter) and re.fullmatch(r"[^\W\d_]{2}\D*", name)):
                    return {}
                listed = (each for each in (f"/{path}", path) if each in self._classes)
                classes[folder] = next(listed, name)
        return classes

    def _refuse_splits_inside(self, prefix: str) -> None:
        for name in self._folders(prefix):
            inner = self._folders(f"{prefix}{name}/")
            splits = names.split_order(filter(names.split_named, inner))
            if len({*map(names.split_named, splits)}) > 1:
                where = self._where(prefix)
                raise ShardkitError(
                    f"{where}/{name} holds the splits {' and '.join(splits)}, which would be "
                    "packed together. Pack that folder, or if such folders are classes, each "
                    f"split by a quoted pattern such as '{where}/*/{splits[0]}/**'. --kind classes "
                    "joins them."
                )

    def _check_classes(self, prefix: str) -> None:
        """Refuse folders that do not look like classes."""
        folders, where = self._folders(prefix), self._where(prefix)
        if len(folders) < 2:
            return
        inner = {name: set(self._folders(f"{prefix}{name}/")) for name in folders}
        flag = self.confirming_flag(prefix)
        remedy = f"Pack that folder, or if the folders are classes, pass {flag}."
        for name in folders:
            if len(inner[name]) > 1 and inner[name] >= set(folders) - {name}:
                raise ShardkitError(f"{where} holds its folders again in {name!r}. {remedy}")
        main = next((name for name in folders if name.lower() in _IMAGE_FOLDERS), None)
        if main and any(_COMPANIONS.fullmatch(name.lower()) for name in folders):
            raise ShardkitError(f"{where} has its images in {main!r}, which is no class. {remedy}")

        splits = sorted({*filter(names.split_named, folders), *_alike_but_for_split(folders)})
        shared = set.intersection(*inner.values())
        hint = ""
        if self._are_like_the_other_classes(prefix, splits):
            splits = []
        if main:
            hint = f"{main!r} is among them"
        elif len(splits) > 1 or (splits and len(inner[splits[0]]) > 1 and not all(inner.values())):
            hint = f"{splits[0]!r} may be a split"
        elif len(shared) > 1:
            hint = f"each holds the same folders, such as {min(shared)!r}"
        elif all(len(name) == 1 and {i[0] for i in inner[name]} == {name} for name in folders):
            hint = "they only sort other folders by their first letter"
        if hint:
            raise ShardkitError(
                f"The folders of {where} may not be classes, as {hint}. Pass {flag} "
                "if they are, or else pack one folder or give the labels with --labels."
            )

    def _are_like_the_other_classes(self, prefix: str, splits: Collection[str]) -> bool:
        """Beside `car`, a train is a vehicle, unless it has most images or folders of its own."""
        counts, others = self._images[prefix], set(self._folders(prefix)) - set(splits)
        if not others or not self._are_flat(prefix, splits):
            return False
        return len(others) > 4 * len(splits) or (
            {name.lower() for name in splits} <= {"train", "test"}
            and all(counts[name] <= 2 * max(map(counts.__getitem__, others)) for name in splits)
            and not any(map(_is_no_class, others))
        )

    def _are_flat(self, prefix: str, folders: Iterable[str]) -> bool:
        return all(self.is_flat(f"{prefix}{name}/") for name in folders)

    def _holds_classes(self, prefix: str) -> bool:
        return len(self._folders(prefix)) > 1 and "" not in self._images[prefix]

    def _only_folder(self, prefix: str) -> str | None:
        """The one folder with images. Beside folders of its own, a stray picture does not count."""
        folders, counts = self._folders(prefix), self._images[prefix]
        if len(folders) != 1 or counts[""] >= counts[folders[0]] or (counts[""] and prefix):
            return None
        return folders[0]

    def _folders(self, prefix: str) -> list[str]:
        """Those with images."""
        return sorted(self._images.get(prefix, Counter()).keys() - {""})

    def _where(self, prefix: str) -> str:
        return f"{self._location}/{prefix}".rstrip("/")
