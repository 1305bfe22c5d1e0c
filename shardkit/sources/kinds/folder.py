"""Images in folders, on disk or in an archive. `rules.folders` says what the folders mean."""

import contextlib
import functools
import itertools
import operator
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import cast

from shardkit.errors import ShardkitError, warn
from shardkit.format.classes import ClassTable
from shardkit.format.record import NO_LABEL
from shardkit.sources import imageless, names
from shardkit.sources.annotations.files import FileAnnotations
from shardkit.sources.base import (
    Detected,
    Part,
    Skip,
    Source,
    SourceOptions,
    Unreadable,
    digest,
    digest_many,
    fingerprint_of,
    spread,
    stamp_of,
)
from shardkit.sources.containers import TarPart
from shardkit.sources.dataset_cards import refuse_declared_splits
from shardkit.sources.files import FileSample, FileSplit, Sidecars, left_out, skip_parts
from shardkit.sources.kinds import NO_PICKLES, Found, files_of_kind, kind_by_name
from shardkit.sources.label_files import (
    LabelFile,
    find_label_file,
    read_label_file,
    read_metadata,
)
from shardkit.sources.rules import array_files
from shardkit.sources.rules.folders import (
    FolderLayout,
    is_metadata,
    may_hold_labels,
)
from shardkit.sources.rules.rows import RowKey
from shardkit.sources.rules.sanity import warn_of_overlap
from shardkit.sources.rules.twins import refuse_twins
from shardkit.sources.split_tables import SplitTables
from shardkit.sources.text import decoded
from shardkit.sources.volumes import Member, Members, Tree
from shardkit.sources.volumes.listing import HashIndex
from shardkit.sources.volumes.nested import mount
from shardkit.sources.volumes.tar import TarVolume

_PICKLED_CIFAR = re.compile(r"(.*/)?(data_batch_\d+|test_batch|cifar-100-python/(train|test))")
_COMPARED = 16  # the pairs of files that are read to see if two splits overlap


def open_files(found: Found, options: SourceOptions) -> Detected:
    return open_tree(found, options, None)


def open_tree(found: Found, options: SourceOptions, holder: str | None) -> Detected:
    """`holder` describes the archive that the tree came from, and is None for a folder."""
    tree, location = found.tree, found.location
    main = _main_member(tree, options)
    if not (main or any(map(names.is_sample, tree.members.names()))):
        if batches := files_of_kind(tree.members, "cifar"):
            from shardkit.sources.kinds import cifar  # a kind is imported when it is opened

            return cifar.open_files(replace(found, files=batches), options)
        raise _no_images(tree, location, holder)
    annotations, archives = None, {}
    if options.overlays or options.boxes or options.labels:  # the last may hold boxes
        annotations = FileAnnotations(options, tree, found.box_classes)
        found, options = replace(found, tree=annotations.tree), annotations.options
    folders = _Folders(found, options, in_archive=holder is not None, main=main)
    if annotations and (stated := annotations.stated_splits(folders.layout.splits().values())):
        # Their folders are neither splits nor classes.
        plain = replace(options, kind="classes", label_column="none")
        splits = {
            name: _Folders(replace(found, tree=tree), plain, in_archive=False).splits()[""]
            for name, tree in stated.items()
        }
        folders.found.append("images in the splits of YOLO's config")
    else:
        splits = folders.splits()
    if annotations:
        annotations.attach(splits)
        archives = annotations.archives
    description = " and ".join(dict.fromkeys(folders.found)) + (f" in {holder}" if holder else "")
    description = description.replace("images", ".npy files") if main else description
    kind = options.kind or ("archive" if holder else "folder")
    return Detected(
        kind, description, {name: each.cut() for name, each in splits.items()}, archives
    )


def _main_member(tree: Tree, options: SourceOptions) -> str:
    """Empty, unless the samples are `.npy` files. A few pictures may lie among those."""
    arrays = tree.members.named(array_files.is_npy)
    if not imageless.is_asked(options):
        images = filter(names.is_sample, tree.members.names()) if arrays else ()
        few = list(itertools.islice(images, names.FEW_PICTURES + 1))
        too_many = len(few) > min(names.FEW_PICTURES, len(arrays) // 10)
        if too_many or array_files.lie_beside(few, arrays.names()):
            return ""
        if not (options.kind or options.main_member or array_files.are_samples([*arrays.names()])):
            return ""
    elif not arrays:
        raise ShardkitError("--image-column none packs .npy files, and the source has none.")
    return imageless.main_member(array_files.sizes_by_member(arrays), options) if arrays else ""


@dataclass
class _SplitFolder:
    """A prefix is a folder's name with its slash, or ""."""

    name: str
    folder: str  # the split's own prefix
    prefix: str  # the one below any wrapping folders, where the samples' names start
    images: Members
    others: Members
    skips: list[Skip]
    table: LabelFile | None = None
    rows: list[RowKey | None] = field(default_factory=list)  # each image's, in `table`
    labels: list[int | None] = field(default_factory=list)
    labels_from: str = ""

    def keep(self, kept: Sequence[object], reason: str, error: bool) -> None:
        """Leave out the images for which `kept` holds None."""
        if None in kept:
            dropped = self.images.where(each is None for each in kept)
            self.skips += (Skip(name, reason, error) for name in dropped.names())
            wanted = bytes(each is not None for each in kept)
            self.images = self.images.where(wanted)
            self.rows = list(itertools.compress(self.rows, wanted))

    def divided(self) -> list["_SplitFolder"]:
        """By its rows' splits. The first also gets the files that belong to none."""
        parts = [row and row[0] for row in self.rows]
        order = names.split_order({part for part in parts if part})
        if len(order) < 2:
            return [self]
        pieces, sidecars, rest = [], Sidecars(self.others), set(self.others.names())
        for name in reversed(order):
            first = name == order[0]
            wanted = bytes(part == name or (first and not part) for part in parts)
            images, rows = self.images.where(wanted), list(itertools.compress(self.rows, wanted))
            own = {file.name for image in images for file in sidecars.of(image).values()}
            rest -= own
            others = self.others.named((own | rest if first else own).__contains__)
            skips = self.skips if first else []
            pieces.append(
                replace(self, name=name, images=images, others=others, skips=skips, rows=rows)
            )
        if self.table and self.table.members:  # else an image without a row is left out anyway
            pieces[-1].keep(pieces[-1].rows, "the table gives it no split", error=True)
        return pieces


class _Folders:
    def __init__(
        self, found: Found, options: SourceOptions, in_archive: bool, main: str = ""
    ) -> None:
        """With `main`, the files of that member take the images' place."""
        self._main, self._is_sample = main, names.is_sample
        if main:
            self._is_sample = lambda name: (
                array_files.is_npy(name) and array_files.stem_and_member(name)[1] == main
            )
        tree, location, given = found.tree, found.location, found.classes
        self.tree, self.location, self.options, self.classes = tree, location, options, given
        is_sample = bytes(map(self._is_sample, tree.members.names()))
        self._images = tree.members.where(is_sample)
        self._others = tree.members.where(map(operator.not_, is_sample))
        self._metadata = self._others.named(is_metadata).in_name_order()
        files = self._images.folders(), self._others.names()
        known = {*given, *given.as_written} if given else None
        self.layout = FolderLayout(*files, tree.folders, location, options.kind, known, in_archive)
        self._tables = SplitTables(tree, location, options)
        self.found: list[str] = []
        self._unused: set[str] = set()  # the files that are neither images nor read
        self._has_own_table, self._in_archive = False, in_archive

    def splits(self) -> dict[str, FileSplit]:
        splits = [self._list(name, folder) for name, folder in self.layout.splits().items()]
        outside = self._outside(tuple(split.folder for split in splits))
        if self._are_only_groups(splits):
            self.options = replace(self.options, label_column="none")
        if self.options.labels:
            outside += self._match(
                read_label_file(self.options.labels, self.options, self.tree), splits
            )
        elif self.options.kind != "flat":
            for split in splits:
                self._find_table(split)
        if not (splits[0].name or splits[0].table or self.options.split_column == "none"):
            self._find_split_lists(splits[0])
        splits, listed = self._divided_by_table(splits), {}
        for split in splits:
            self._label(split)
            listed[split.name] = self._samples(split)
        read = {m.name for split in splits if split.table for m in split.table.members}
        first = listed[splits[0].name].source
        first.parts = [*first.parts, *skip_parts(s for s in outside if s.name not in read)]
        for each in listed.values():
            each.source.classes = self.classes or None
        self._mention_unused(self._unused - read, splits)
        self._mention_overlap(splits)
        return listed

    def _are_only_groups(self, splits: Sequence[_SplitFolder]) -> bool:
        """Beside annotations, folders that no two splits share are cities or videos. The one that
        is left beside twins is no class either, as in `LR`."""
        options = self.options
        if not (options.overlays or options.boxes) or options.labels or options.classes:
            return False
        folders = [{n[len(s.prefix) :].partition("/")[0] for n in s.images.names()} for s in splits]
        if options.paired and options.kind != "classes" and max(map(len, folders)) == 1:
            return True
        flat = any(self.layout.is_flat(split.prefix) for split in splits)
        return len(splits) > 1 and not flat and folders[0].isdisjoint(folders[1])

    def _list(self, name: str, folder: str) -> _SplitFolder:
        images, others = (_under(folder, files) for files in (self._images, self._others))
        skips = [skip for skip in self.tree.skips if skip.name.startswith(folder)]
        prefix = self.layout.inside(folder) if name else folder
        return _SplitFolder(name, folder, prefix, images.in_folder_order(prefix), others, skips)

    def _outside(self, prefixes: tuple[str, ...]) -> list[Skip]:
        """The files that belong to no split."""
        skips = [skip for skip in self.tree.skips if not skip.name.startswith(prefixes)]
        images = []
        for name in _under(prefixes, self.tree.members, inside=False).names():
            if self.layout.root and "Annotations/CLS-LOC/" in name:
                continue
            if self._is_sample(name):
                images.append(name.removesuffix(names.UNOPENED))
            else:
                skips.append(left_out(name))
                self._unused.add(name)
        reason = "it lies outside the splits' folders: pack its folder by itself"
        return skips + [Skip(name, reason, len(images) > names.FEW_PICTURES) for name in images]

    def _match(self, table: LabelFile, splits: Sequence[_SplitFolder]) -> list[Skip]:
        """Give the table to the splits that it names images of. Returns its other rows."""
        listed = {s.name: (s.prefix, list(s.images.names())) for s in splits}
        rows = table.rows_of(listed, self.location)
        for split in splits:
            if any(rows[split.name]):
                split.table, split.rows = table, rows[split.name]
        if self.options.labels and not any(split.table for split in splits):
            raise ShardkitError(
                f"{table.title} names none of the images in {self.location}. Check --labels, or "
                "name the column of file names with --image-column."
            )
        return table.unmatched(row for found in rows.values() for row in found)

    def _find_split_lists(self, whole: _SplitFolder) -> None:
        """Lists such as meta/train.txt make splits."""
        if not self._in_archive:
            refuse_declared_splits(whole.images, self._others, self.location)
        flat = self.layout.is_flat(whole.prefix)
        if table := self._tables.dividing(whole.images, self._others, labelled=not flat):
            whole.skips += self._match(table, [whole])
            if not whole.table:
                raise self._tables.unreadable(table.members)

    def _divided_by_table(self, splits: Sequence[_SplitFolder]) -> list[_SplitFolder]:
        """A folder whose images a table puts into several splits becomes those."""
        divided: dict[str, _SplitFolder] = {}
        for piece in (piece for split in splits for piece in split.divided()):
            if (other := divided.setdefault(piece.name, piece)) is not piece:
                raise ShardkitError(
                    f"The split column of the table puts images of both {other.folder} and "
                    f"{piece.folder} in {self.location} into {piece.name}. Pack the table itself, "
                    "or pass --split-column none to go by the folders."
                )
        return [divided[name] for name in names.split_order(divided)]

    def _find_table(self, split: _SplitFolder) -> None:
        """Take the source's own table for a split, unless it would overrule class folders."""
        flat = self.layout.is_flat(split.prefix)
        if self._metadata:
            table = read_metadata(
                self.tree, self._metadata, split.prefix, split.folder, self.location, self.options
            )
            if table and (flat or (table.captions_from and not table.labels_from)):
                missing = self._match(table, [split])
                split.skips += (skip for skip in missing if skip.name.startswith(split.folder))
        if split.table or not flat:
            return
        if table := find_label_file(self.tree, split.images, self.location, self.options.encoding):
            self._match(table, [split])
            self._has_own_table = True
        elif table := self._tables.labelling(split.name, self._others):
            rows = table.rows_of(
                {split.name: (split.prefix, [*split.images.names()])}, self.location
            )
            if None not in rows[split.name]:
                split.skips += self._match(table, [split])

    def _label(self, split: _SplitFolder) -> None:
        options = self.options
        table = split.table
        if table and not table.members:  # metadata takes no image away
            name = names.base_name(table.title)
            # The table of one split leaves out the images of the others, as it should.
            part = names.split_in(name) or "trainval" in name
            expected = part and 10 * split.rows.count(None) > len(split.rows)
            if table.labels_from:
                split.keep(split.rows, f"it has no label in {name}", error=not expected)
            else:
                split.keep(split.rows, f"{name} does not list it", error=False)
        if table and table.labels_from:
            self._label_by_table(split, table)
        elif options.label_column != "none" and (
            folders := self.layout.class_folders(split.prefix)
        ):
            self._label_by_folder(split, folders)
        else:
            self.found.append("images without labels")
            split.labels = [None] * len(split.images)

    def _label_by_table(self, split: _SplitFolder, table: LabelFile) -> None:
        self.found.append(f"images labelled by {names.base_name(table.title)}")
        cells = [(row and table.labels[row]) or "" for row in split.rows]
        if not self.classes:  # the table's classes, though these images may lack some
            every = {cell or "" for cell in table.labels.values()}
            self.classes = ClassTable(table.classes or ()).number_column(every, table.title)[0]
        self.classes, numbers = self.classes.number_column(set(cells), table.title)
        split.labels, split.labels_from = [numbers[cell] for cell in cells], table.labels_from

    def _label_by_folder(self, split: _SplitFolder, folders: dict[str, str]) -> None:
        self.found.append("class folders")
        if self.options.kind != "classes" and not self.options.classes:
            where = f"{self.location}/{split.prefix}".rstrip("/")
            refuse_twins(folders, split.images, where, self.layout.confirming_flag(split.prefix))
        if self.options.typed_cells:  # else the dataset's names have the source's bytes
            encoding, what = self.options.encoding, f"The name of {self.location}/"
            folders = {
                prefix: decoded(os.fsencode(name), encoding, what + prefix)
                for prefix, name in folders.items()
            }
        depths = sorted({folder.count("/") for folder in folders}, reverse=True)

        @functools.cache
        def class_of(folder: str) -> str | None:
            above = ("/".join(folder[:-1].split("/")[:depth]) + "/" for depth in depths)
            return next((folders[prefix] for prefix in above if prefix in folders), None)

        found = list(map(class_of, split.images.folders()))
        many = found.count(None) > names.FEW_PICTURES
        split.keep(found, "it lies outside the class folders", error=many)
        used = {name for name in set(found) if name is not None}
        if not self.classes:
            self.classes = ClassTable(sorted(set(folders.values())))
            if empty := sorted(
                name for key, name in folders.items() if not self.layout.has_images(key)
            ):
                warn(
                    f"{len(empty)} of the folders in {self.location}, such as {empty[0]!r}, hold "
                    "no images. They keep their labels; --classes can leave them out."
                )
        where = f"{self.location}/{split.prefix}".rstrip("/")
        if self.options.classes:  # folders may be numbers in that list
            self.classes, numbers = self.classes.number_column(used, where)
        else:
            numbers = self.classes.match(used, where)
        split.labels = [numbers[name] for name in found if name is not None]
        split.labels_from = "the folders' names"

    def _samples(self, split: _SplitFolder) -> FileSplit:
        images, labels, table, cut = split.images, split.labels, split.table, len(split.prefix)
        sidecars = Sidecars(split.others, self.options.typed_cells)
        used = Members(
            f for image in (images if sidecars else ()) for f in sidecars.of(image).values()
        )
        unused = set(split.others.names())
        unused.difference_update(used.names(), (m.name for m in (table.members if table else ())))
        self._unused |= unused
        fields = (
            [row and table.fields.get(row) for row in split.rows] if table and table.fields else []
        )
        unopened = [i for i, name in enumerate(images.names()) if name.endswith(names.UNOPENED)]
        spacing = 2**32 if unopened else 1

        def sample(i: int, image: Member) -> FileSample:
            known = (fields and fields[i]) or {}
            return FileSample(
                i * spacing, image.name[cut:], labels[i], image, sidecars.of(image), known
            )

        unopened.sort(key=lambda i: images[i].place)
        in_tars = [sample(i, images[i]) for i in unopened]
        parts = _class_tar_parts(in_tars, self.options.typed_cells) if unopened else []
        unread = {n.rpartition(".")[0] for n in unused if left_out(n).error}
        stems = unread and unread.intersection(n.rpartition(".")[0] for n in images.names())
        alone = set(filter(array_files.is_npy, unused if self._main else ()))
        skips = [*split.skips, *(left_out(name, stems) for name in unused - alone)]
        skips += (Skip(name, f"its sample has no {self._main}") for name in alone)
        parts += skip_parts(replace(s, name=s.name.removeprefix(split.prefix)) for s in skips)

        files = self.tree.files
        listed = (name[cut:] for name in itertools.chain(images.names(), used.names()))
        sizes = images.sizes(), used.sizes()
        contents = digest([digest_many(listed, *sizes, labels, fields), fingerprint_of(files)])
        edits = digest([digest_many(images.details(), used.details()), stamp_of(files)])
        source = Source(parts, contents, stamp=edits, labels_from=split.labels_from)
        source.main_member = self._main
        if any(names.extension(name) in ("txt", "caption") for name in used.names()):
            source.captions_from = "a text file beside each image"
        elif table:
            source.captions_from = table.captions_from
        if unopened:
            plain = sorted(set(range(len(images))) - set(unopened))
            return FileSplit(source, images.take(plain), lambda i, image: sample(plain[i], image))
        source.label_counts = Counter(NO_LABEL if each is None else each for each in labels)
        return FileSplit(source, images, sample)

    def _mention_unused(self, unused: set[str], splits: Sequence[_SplitFolder]) -> None:
        options = self.options
        if options.overlays or options.boxes:  # those are the labels
            return
        if options.labels or options.kind in ("flat", "classes") or self._has_own_table:
            return
        folders = {folder.partition("/")[0] for folder in set(splits[0].images.folders())}
        tables = sorted(
            name
            for name in unused
            if may_hold_labels(name) and name.removesuffix(".parquet") not in folders
        )
        archives = sorted(filter(names.is_image_archive, unused))
        if archives and options.kind != "folder" and not self._in_archive:
            images = sum(sum(split.images.sizes()) for split in splits)
            if sum(m.size for m in self._others if m.name in archives[:64]) > 10 * images:
                raise ShardkitError(
                    f"{self.location} has images beside the far larger {archives[0]}. Pass --kind "
                    "archive or --kind webdataset to pack that, or --kind folder for the images."
                )
        if tables and options.label_column != "none" and not options.classes:
            more = f" (and {len(tables) - 1:,} more)" if len(tables) > 1 else ""
            settled = (
                self.layout.confirming_flag(splits[0].prefix) if self.classes else "--kind flat"
            )
            warn(
                f"{tables[0]}{more} in {self.location} is not used. If it holds labels, captions "
                f"or a split's list, pack that file or pass it as --labels. If not, pass {settled}."
            )

    def _mention_overlap(self, splits: Sequence[_SplitFolder]) -> None:
        """Files of one name and size in two splits are suspects, and a few are compared."""
        for first, second in itertools.combinations(splits, 2):
            pairs = _namesakes(first.images, second.images)
            for image, twin in spread(pairs, _COMPARED):
                with contextlib.suppress(Unreadable):
                    if image.read() == twin.read():
                        name = image.name[len(first.prefix) :]
                        return warn_of_overlap(name, first.name, second.name, self.location)
        return None


def _under(prefixes: str | tuple[str, ...], files: Members, inside: bool = True) -> Members:
    folders = {folder for folder in set(files.folders()) if folder.startswith(prefixes) == inside}
    return files.where(map(folders.__contains__, files.folders()))


def _namesakes(first: Members, second: Members) -> list[tuple[Member, Member]]:
    """Images with the same base name and size, which can be read without a search."""

    def keys(files: Members) -> Iterator[tuple[str, int]]:
        return zip(map(names.base_name, files.names()), files.sizes(), strict=True)

    sizes, known = set(second.sizes()), HashIndex(keys(second))
    first = first.where(map(sizes.__contains__, first.sizes()))
    pairs = (
        (first[index], second[twins[-1]])
        for index, key in enumerate(keys(first))
        if (twins := known.rows(key)) and names.is_image(key[0])
    )
    return [pair for pair in pairs if not any(file.volume.sequential for file in pair)]


def _class_tar_parts(samples: Sequence[FileSample], arrays: bool) -> list[Part]:
    """A part for each sample of an UNOPENED member."""
    tars = [cast(TarVolume, sample.image.volume) for sample in samples]
    guess = tars[0].guess_count(lambda files: sum(names.is_image(file.name) for file in files))
    rate = (guess or 0) / max(1, tars[0].size)
    return [
        ClassTarPart(tar, round(rate * tar.size) or None, sample, arrays)
        for sample, tar in zip(samples, tars, strict=True)
    ]


@dataclass
class ClassTarPart(TarPart):
    """A tar that holds one class, as ImageNet's training tar has a thousand."""

    sample: FileSample
    arrays: bool  # whether `.npy` files are sidecars

    def __post_init__(self) -> None:
        self.identity, self.size = digest(["tar", self.sample.number]), self.tar.size

    def select(self, tree: Tree) -> tuple[list[FileSample], list[Skip]]:
        first, name, label, member, *_ = self.sample
        moved, stem = Tree(), member.name.split("/")[-2]
        mount(moved, tree, name.removesuffix(names.UNOPENED), stem, is_split=False)
        files = {file.name: file for file in moved.members}
        sidecars = Sidecars(files.values(), self.arrays)
        images = sorted(filter(names.is_image, files), key=names.folder_order)
        samples = [
            FileSample(first + index, image, label, files[image], sidecars.of(files[image]), {})
            for index, image in enumerate(images)
        ]
        used = {file.name for sample in samples for file in sample.members}
        return samples, moved.skips + [left_out(name) for name in files if name not in used]


def _no_images(tree: Tree, location: str, holder: str | None) -> ShardkitError:
    listed = sorted(tree.members.names())
    if pickled := next(filter(_PICKLED_CIFAR.fullmatch, listed), None):
        return ShardkitError(f"{pickled} in {location} {NO_PICKLES}")
    if inside := next((name for name in listed if kind_by_name(name)), None):
        remedy = f"To pack {inside}, {'unpack the archive' if holder else 'leave out --kind'}."
    elif table := next((name for name in listed if name.endswith(names.TABLE_SUFFIXES)), None):
        remedy = f"If {table} lists them, pack that file."
    else:
        remedy = f"Images are files that end in: {', '.join(names.IMAGE_EXTENSIONS)}."
    others = Counter(names.extension(name) or "no extension" for name in listed).most_common(3)
    found = "".join(f", {count:,} files with {extension}" for extension, count in others)
    if unusable := min(tree.skips, key=attrgetter("name"), default=None):
        found += f" ({unusable.name}: {unusable.reason})"
    return ShardkitError(f"{location} holds no images{found.replace(',', ', only', 1)}. {remedy}")
