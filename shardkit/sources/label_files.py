"""Labels that are kept apart from the images: a table, or ImageNet's development kit."""

import io
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from shardkit.errors import ShardkitError, warn
from shardkit.format.tar import MAX_NAME_BYTES
from shardkit.sources import names
from shardkit.sources.base import Skip, SourceOptions
from shardkit.sources.containers import require
from shardkit.sources.rules import rows
from shardkit.sources.rules.columns import Exists, simplify
from shardkit.sources.rules.rows import Images, RowKey
from shardkit.sources.rules.splits import COLUMN_NAMES
from shardkit.sources.spool import Spool, SpooledFields
from shardkit.sources.tables import read_table
from shardkit.sources.text import Text
from shardkit.sources.volumes import Member, Members, Tree
from shardkit.sources.volumes.folder import FolderVolume, file_member, list_folder, path_of
from shardkit.sources.volumes.nested import archive_at
from shardkit.text import fold

_TABLES = ("LOC_val_solution.csv", "val_annotations.txt")  # Kaggle's ImageNet; Tiny ImageNet
_DEVKITS = ("ILSVRC2012_devkit_t12.tar.gz", "ILSVRC2012_devkit_t12")
_GROUND_TRUTH = "validation_ground_truth.txt"
_VALIDATION_IMAGE = re.compile(r"ILSVRC\d{4}_val_(\d{8})\.\w+")
_LEVELS_UP = 4  # from Kaggle's ILSVRC/Data/CLS-LOC/val to its table

_RowFields = tuple[int, str, Mapping[str, bytes]]  # with the row's line and path


@dataclass
class LabelFile:
    title: str
    labels: dict[RowKey, str | None]  # None if the table only lists images, or describes them
    classes: list[str] | None = None
    fields: dict[RowKey, Mapping[str, bytes]] = field(default_factory=dict)
    labels_from: str = ""
    captions_from: str = ""
    skips: list[Skip] = field(default_factory=list)  # of rows that can name no file
    members: list[Member] = field(default_factory=list)  # the source's files that it was read from
    named_for: str | None = None  # the split in its name

    def rows_of(self, splits: Mapping[str, Images], location: str) -> dict[str, list]:
        """Each image's key in `labels`, or None."""
        return rows.match(self.labels, splits, self.title, location, self.named_for)

    def unmatched(self, matched: Iterable[RowKey | None]) -> list[Skip]:
        reason = f"{names.base_name(self.title)} lists it, but there is no such image"
        left = self.labels.keys() - set(matched)
        return self.skips + [Skip(path, reason, error=False) for _, path in left]


class _Metadata(LabelFile):
    """Its paths start at its own folder, so only whole paths match."""

    def rows_of(self, splits: Mapping[str, Images], location: str) -> dict[str, list]:
        by_path = {key[1]: key for key in self.labels}
        rows.refuse_two_splits(self.labels, list(by_path.values()), self.title)
        return {split: [*map(by_path.get, images)] for split, (_, images) in splits.items()}


class _Devkit(LabelFile):
    """`labels` is by line number, which is the number in an image's name, or its sorted place."""

    def rows_of(self, splits: Mapping[str, Images], location: str) -> dict[str, list]:
        return {split: self._lines(images, split) for split, (_, images) in splits.items()}

    def unmatched(self, matched: Iterable[RowKey | None]) -> list[Skip]:
        return []

    def _lines(self, images: Sequence[str], split: str) -> list[RowKey | None]:
        matches = [_VALIDATION_IMAGE.fullmatch(names.base_name(image)) for image in images]
        if not any(matches) and len(images) == len(self.labels) and split in ("", "val"):
            return list(self.labels)
        keys = (match and ("", str(int(match[1]))) for match in matches)
        return [key if key in self.labels else None for key in keys]


def read_metadata(
    tree: Tree, tables: Members, prefix: str, root: str, location: str, options: SourceOptions
) -> LabelFile | None:
    """Those in or above a split's folder that have a `file_name` for images beside them."""
    joined = None
    for member in tables:
        folder = member.name[: member.name.rfind("/") + 1]
        if not (folder.startswith(root) or prefix.startswith(folder)):
            continue
        text = text_of(member, location, options.encoding)
        if re.search("file.?name", text.start, re.IGNORECASE):
            # In a split's folder, a column such as `original_split` only describes the images.
            described = root and not (options.split_column or has_column(text, COLUMN_NAMES))
            own = replace(options, split_column="none") if described else options
            file = label_table(text.checked(), own, among(tree), folder, keep_all=True)
            joined = joined or _Metadata(**vars(file))
            joined.labels |= file.labels
            joined.fields |= file.fields
            joined.members.append(member)
    return joined


def find_label_file(
    tree: Tree, images: Sequence[Member], location: str, encoding: str | None
) -> LabelFile | None:
    """The labels that a well-known dataset ships for its folder of validation images."""
    official = any(_VALIDATION_IMAGE.fullmatch(names.base_name(m.name)) for m in images[:100])
    if official or names.split_in(images[0].name.rpartition("/")[0]) == "val":
        for member in tree.members:
            if (name := names.base_name(member.name)) in _TABLES:
                options = SourceOptions(label_column="2" if name == _TABLES[1] else None)
                text = text_of(member, location, encoding).checked()
                return label_table(text, options, among(tree))
    if not official:
        return None
    if any(member.name.endswith(_GROUND_TRUTH) for member in tree.members):
        return _devkit(tree, location)
    source = Path(location).absolute()
    for folder in (source, *source.parents[:_LEVELS_UP]):
        for name in (*_DEVKITS, _TABLES[0]):
            if os.path.exists(folder / name):
                return read_label_file(str(folder / name), SourceOptions(encoding=encoding), tree)
    warn(
        f"{location} holds ImageNet's validation images, but their labels were not found. Pass "
        f"--labels with {_DEVKITS[0]} or {_TABLES[0]}."
    )
    return None


def read_label_file(path: str, options: SourceOptions, tree: Tree) -> LabelFile:
    if path.endswith((_GROUND_TRUTH, "meta.mat")) and os.path.exists(path):
        path = os.path.dirname(os.path.abspath(path))
    if os.path.isdir(path):
        return _devkit(list_folder(path), path.rstrip("/"))
    if names.is_archive(path):
        return _devkit(archive_at(file_member(path)).list(), path)
    return label_table(Text.of_file(path, options.encoding), options, among(tree))


def text_of(member: Member, location: str, encoding: str | None) -> Text:
    on_disk = type(member.volume) is FolderVolume  # and not a bucket
    content = Path(path_of(member)) if on_disk else member.read()
    return Text(content, f"{location}/{member.name}", encoding)


def has_column(text: Text, wanted: Collection[str]) -> bool:
    """By the first line, which is a header or a JSON object."""
    cells = re.split(r"[,;|\t:\r]", text.start.partition("\n")[0])
    return any(simplify(cell) in wanted for cell in cells)


def among(tree: Tree) -> Exists:
    """Judges by base names: it only has to tell a column of files from other columns."""
    known = {fold(names.base_name(m.name)) for m in tree.members if names.is_image(m.name)}
    known |= {base.rpartition(".")[0] for base in known}
    parents = {member.name.rpartition("/")[0] for member in tree.members}
    folders = {piece for parent in parents for piece in fold(parent).split("/")}

    def exists(path: str) -> bool:
        *above, base = fold(path).split("/")
        # In `7 cat/a.jpg`, the number is a column and not the start of a folder's name.
        plausible = all(" " not in folder or folder in folders for folder in above[:1])
        return base in known and plausible and not names.is_url(path)

    return exists


def label_table(
    text: Text, options: SourceOptions, exists: Exists, folder: str = "", keep_all: bool = False
) -> LabelFile:
    """Paths start at `folder`. Beside labels, further columns are kept only with `keep_all`."""
    table = read_table(text, options, exists)
    file = LabelFile(text.title, {})
    if options.split_column != "none":
        file.named_for = names.split_in(names.base_name(text.title))
    file.labels_from, file.captions_from = table.labels_from, table.captions_from
    spool = Spool()
    # Joined at the end, as joining each in turn would spool a long caption over and over.
    later: dict[RowKey, list[_RowFields]] = {}
    for row in table.rows:
        if not row.path or len(row.path) > MAX_NAME_BYTES:  # its tails would fill memory
            where = f"{names.base_name(text.title)}, line {row.line}"
            file.skips.append(Skip(where, "the row names no file", error=False))
            continue
        key = row.split, folder + row.path.removeprefix("./")
        if file.labels.setdefault(key, row.label) != row.label:
            raise ShardkitError(
                f"{text.title}, line {row.line}: {row.path} already has another label. Keep one."
            )
        if row.label is not None and not keep_all:
            row.fields.pop("json", None)
        if isinstance(known := file.fields.get(key, {}), SpooledFields):
            later.setdefault(key, []).append((row.line, row.path, spool.keep(row.fields)))
        elif row.fields:
            joined = _join(known, [(row.line, row.path, row.fields)], text.title)
            file.fields[key] = spool.keep(joined)
    for key, more in later.items():
        file.fields[key] = spool.keep(_join(file.fields[key], more, text.title))
    return file


def _join(known: Mapping[str, bytes], more: list[_RowFields], title: str) -> dict[str, bytes]:
    """An image may have several rows, with a caption in each."""
    kept = dict(known)
    for line, path, fields in more:
        for name, data in fields.items():
            if name == "txt" and kept.get(name, data) != data:
                kept[name] += b"\n" + data
            elif kept.setdefault(name, data) != data:
                raise ShardkitError(
                    f"{title}, line {line}: {path} already has a row with other "
                    "values. Keep one, or pack the table itself for a sample a row."
                )
    return kept


def _devkit(tree: Tree, title: str) -> LabelFile:
    """The kit's ids are not labels: meta.mat maps them to the classes, which are then sorted."""
    truth, meta = (
        next((member for member in tree.members if member.name.endswith(ending)), None)
        for ending in (_GROUND_TRUTH, "meta.mat")
    )
    if not truth or not meta:
        raise ShardkitError(
            f"{title} is not ImageNet's development kit, which has meta.mat and "
            f"ILSVRC2012_{_GROUND_TRUTH}. Give --labels the whole kit, or a table of labels."
        )
    loadmat = require("scipy.io", "imagenet", title).loadmat
    matrix, ids = meta.read(), Text(truth.read(), title).lines().read().split()
    try:
        synsets = loadmat(io.BytesIO(matrix), squeeze_me=True)["synsets"].reshape(-1)
        fields = synsets.dtype.names
        leaves = [s for s in synsets if "num_children" not in fields or not s["num_children"]]
        classes = {int(synset[0]): str(synset[1]) for synset in leaves}
        labels: dict = {("", str(line)): classes[int(id)] for line, id in enumerate(ids, 1)}
    except Exception as error:  # SciPy raises all kinds on a damaged file
        raise ShardkitError(
            f"The development kit {title} is damaged ({error!r}). Download it again."
        ) from None
    return _Devkit(title, labels, sorted(classes.values()), labels_from=names.base_name(title))
