"""A source's own tables that divide its images into splits, or that label one split."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from shardkit.errors import ShardkitError
from shardkit.sources import names
from shardkit.sources.base import SourceOptions
from shardkit.sources.label_files import LabelFile, among, has_column, label_table, text_of
from shardkit.sources.rules.columns import ENOUGH, LABEL_NAMES
from shardkit.sources.rules.rows import RowKey
from shardkit.sources.text import Text, is_remark, trim
from shardkit.sources.volumes import Member, Members, Tree

_SPLIT_TABLE = re.compile(r"(train\w+|data_?)?splits?|list_eval_partition")
_ID_TABLE = "images.txt"  # lines of `id path`
# What numbers mean in lines of `image number`, by the table's name and whether images are ids.
_NUMBERED_SPLITS = {
    ("train_test_split", True): {"1": "train", "0": "test"},
    ("list_eval_partition", False): {"0": "train", "1": "val", "2": "test"},
}
_MOST_TABLES = 16  # more describe single images


@dataclass
class SplitTables:
    tree: Tree
    location: str
    options: SourceOptions

    def dividing(self, images: Members, others: Members, labelled: bool) -> LabelFile | None:
        """As one table with a split column. It leaves `labelled` images their folders' labels."""
        files = [file for file in self._candidates(images, others) if self._lists(file, images)]
        if not files:
            return None
        if len(files) == 1 and has_column(self._text(files[0]), ["split"]):
            table = self._table(files[0], "--split-column none")
            if labelled:
                table = replace(table, labels=dict.fromkeys(table.labels), labels_from="")
            return table if len({split for split, _ in table.labels}) > 1 else None
        for file in files:
            self._text(file).checked()
        rows = [row for file in files for row in self._rows(file, others)]
        paths, exists = {path for _, path in rows}, among(self.tree)
        are_plain = all(split for split, _ in rows) and len(paths) == len(set(rows))
        # A few rows may have lost their images, but rows with labels name none.
        if not are_plain or 10 * sum(map(exists, paths)) < 9 * len(paths):
            raise self.unreadable(files)
        return LabelFile(f"{self.location}/{files[0].name}", dict.fromkeys(rows), members=files)

    def unreadable(self, files: list[Member]) -> ShardkitError:
        return ShardkitError(
            f"{self.location} has its splits in {' and '.join(file.name for file in files[:3])}. "
            "Pack each split with its list of images as --labels, or pass --split-column none to "
            "pack all together."
        )

    def labelling(self, split: str, others: Members) -> LabelFile | None:
        """train.csv for the split train, if it has a column with a label's usual name."""
        options = self.options
        if not split or options.overlays or options.boxes or options.label_column == "none":
            return None
        files = [file for file in others.named(_is_table) if _listed_split(file.name) == split]
        wanted = [name for rank in LABEL_NAMES for name in rank]
        if len(files) != 1 or not has_column(self._text(files[0]), wanted):
            return None
        return self._table(files[0], "--label-column none")

    def _table(self, file: Member, without: str) -> LabelFile:
        try:
            table = label_table(self._text(file).checked(), self.options, among(self.tree))
        except ShardkitError as error:
            raise ShardkitError(f"{error} To pack without this table, pass {without}.") from None
        return replace(table, members=[file])

    def _candidates(self, images: Members, others: Members) -> list[Member]:
        """train.txt beside test.txt, else splits.csv, else any table with a column `split`."""
        files = others.named(lambda name: _is_table(name) or name.endswith((".txt", ".lst")))
        hinted = files.named(lambda n: bool(_listed_split(n) or _SPLIT_TABLE.fullmatch(_stem(n))))
        stems = {name.rpartition(".")[0] for name in images.names()} if hinted else set()
        # train.txt may be train.jpg's caption.
        lists = [f for f in hinted.in_name_order() if f.name.rpartition(".")[0] not in stems]
        named = {_listed_split(file.name) for file in lists} - {None}
        if named >= {"train", "val"}:
            named.discard("trainval")
        if len(named) > 1:
            return [file for file in lists if _listed_split(file.name) in named]
        if found := [file for file in lists if not _listed_split(file.name)]:
            return found
        tables = files.named(_is_table).in_name_order()
        if len(tables) > _MOST_TABLES:
            return []
        return [file for file in tables if self._has_split_column(file)]

    def _has_split_column(self, file: Member) -> bool:
        try:
            return has_column(self._text(file), ["split"])
        except ShardkitError:  # it is no text, and nothing else says that it matters
            return False

    def _lists(self, file: Member, images: Members) -> bool:
        """Whether its lines are about the images or their folders, as a summary's are not."""
        exists, folders = among(self.tree), set("/".join(set(images.folders())).split("/")) - {""}
        lines, naming = list(self._lines(file)), 0
        for line in lines:
            words = [line, *re.split(r"""[,;|"'\s]+""", line)]
            naming += any(exists(word) or word in folders for word in words)
        one_for_each = 0 <= len(lines) - len(images) <= 1 and len(images) >= ENOUGH
        return 2 * naming > len(lines) or one_for_each or bool(self._ids(file, self.tree.members))

    def _rows(self, file: Member, others: Members) -> Iterator[RowKey]:
        """The split is empty where nothing tells it."""
        split, ids = _listed_split(file.name), self._ids(file, others)
        numbered = _NUMBERED_SPLITS.get((_stem(file.name), bool(ids)), {})
        for number, line in enumerate(self._lines(file)):
            if split:
                yield split, line.removeprefix("./")
                continue
            cell = re.split(r"[,;\s]", line)[-1]
            image = line.removesuffix(cell).rstrip(",; \t")
            own = numbered.get(cell) or names.split_named(cell) or ""
            if own or number or cell.isdigit():  # else it is a header
                yield own, ids.get(image, image)

    def _ids(self, file: Member, others: Members) -> dict[str, str]:
        """The images' paths by their ids, from the table beside a table of splits."""
        name = file.name[: file.name.rfind("/") + 1] + _ID_TABLE
        tables = () if _listed_split(file.name) else others.named(name.__eq__)
        rows = (line.split(None, 1) for table in tables for line in self._lines(table))
        return {row[0]: row[1] for row in rows if len(row) > 1 and names.is_image(row[1])}

    def _lines(self, file: Member) -> Iterator[str]:
        lines = map(trim, self._text(file).lines())
        return (line.replace("\\", "/") for line in lines if line and not is_remark(line))

    def _text(self, file: Member) -> Text:
        return text_of(file, self.location, self.options.encoding)


def _is_table(name: str) -> bool:
    return name.lower().endswith(names.TABLE_SUFFIXES)


def _stem(name: str) -> str:
    return names.base_name(name).rpartition(".")[0].lower()


def _listed_split(name: str) -> str | None:
    return names.split_named(re.sub("list|labels?", "", _stem(name)))
