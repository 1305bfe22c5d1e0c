"""Which column of a table is the image, the label, the caption and the split."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from shardkit.errors import ShardkitError, UsageError, warn
from shardkit.sources.base import SourceOptions, spread
from shardkit.sources.cells import Cells
from shardkit.sources.names import is_image, is_url, split_named
from shardkit.sources.rules import splits
from shardkit.sources.rules.pairs import mentions_a_mask
from shardkit.text import are_numbers, as_integer, fold, is_number

# In order of trust. Two names of the same rank in one table are ambiguous.
IMAGE_NAMES = (
    ("path", "filepath", "imagepath", "imgpath", "filename", "file", "imagefile", "fname"),
    ("image", "img", "jpg", "png", "webp", "imagename", "photo", "picture", "imagebytes"),
    ("imageid", "imgid", "id", "name"),
)
LABEL_NAMES = (
    ("label", "labels", "finelabel", "predictionstring"),
    ("class", "cls", "target", "category", "y", "labelid", "classid", "classindex", "classidx"),
    ("classname", "labelname", "categoryname", "categoryid", "wnid", "synset", "species", "breed"),
)
CAPTION_NAMES = (("caption", "txt"), ("text", "prompt"))

ENOUGH = 10  # the rows that it takes for values that all differ to mean something
_PROBES = 100  # the values of a column that are looked for as files
_LIKE_A_NUMBER = re.compile(r"[-(]?([1-9]\d{0,2}([,.\xa0\u202f]\d{3})+|0|[1-9]\d*)([.,]\d+)?[-)]?")
_WORD = re.compile(r"[\u3040-\u9fff]{1,2}|[^\s\u3040-\u9fff]+")  # Chinese has no spaces

Exists = Callable[[str], bool]


class Roles(NamedTuple):
    image: str
    label: str | None
    caption: str | None
    split: str | None


def assign(
    table: Mapping[str, Cells], headed: bool, title: str, options: SourceOptions, exists: Exists
) -> Roles:
    image = _image_column(table, headed, title, options.image_column, exists)
    others = [column for column in table if column != image]
    label = choose(others, options.label_column, LABEL_NAMES, "--label-column", title)
    others = [column for column in others if column != label]
    split = split_column(others, table.__getitem__, options, title)
    if headed:
        caption = caption_column(others)
        unused = [column for column in others if column != split]
        masks = [column for column in unused if mentions_a_mask(column)]
        if masks and not options.masks and _mostly(is_image, table[masks[0]]):
            warn(
                f"Column {masks[0]!r} of {title} may name masks, and only its text is kept. To "
                f"pack them, give the table as SOURCE with --masks {masks[0]}."
            )
        annotated = options.overlays or options.boxes
        if not (label or options.label_column or caption or annotated) and unused:
            warn(
                f"{title} has no column with a label's usual name, so the images get no labels. "
                f"--label-column can name one of: {', '.join(unused)}; or none."
            )
        return Roles(image, label, caption, split)

    others = [column for column in others if table[column]]
    # Neither a label nor a caption, though they may make no splits.
    of_splits = [column for column in others if all(map(split_named, table[column]))]
    if options.classes and not options.label_column and (image, others) == ("1", ["2"]):
        return Roles(image, "2", None, None)
    caption = next((column for column in others if are_sentences(table[column])), None)
    others = [column for column in others if column not in (split, caption, *of_splits)]
    if others and not options.label_column:
        label = _unnamed_label(table, image, others, title)
    split = split or (of_splits[0] if of_splits and not options.split_column else None)
    return Roles(image, label, caption, split)


def split_column(
    columns: Sequence[str],
    cells_of: Callable[[str], Cells | Counter[str]],
    options: SourceOptions,
    title: str,
) -> str | None:
    if options.split_column:
        return choose(columns, options.split_column, (), "--split-column", title)
    return splits.find_column(columns, cells_of)


def of_numbers(
    table: Mapping[str, Cells], decimal_commas: bool, title: str, stored: Mapping[str, bool]
) -> list[str]:
    """A column is numbers as a whole, or else text. One that is `stored` stays what it is."""

    def odd_cell(name: str) -> str:
        odd = (cell for cell in table[name] if not are_numbers([cell, "0"], decimal_commas))
        return next(odd, next(iter(table[name])))

    numeric = []
    for name, cells in table.items():
        if stored.get(name) and not are_numbers(itertools.chain(cells, "0"), decimal_commas):
            raise ShardkitError(
                f"Column {name!r} is numbers in the dataset, and {title} has "
                f"{odd_cell(name)[:60]!r} in it. Write that as a plain number, or for text pack "
                "all rows with --overwrite."
            )
        if stored[name] if name in stored else are_numbers(cells, decimal_commas):
            numeric.append(name)
            continue
        like_numbers = _mostly(lambda cell: bool(_LIKE_A_NUMBER.fullmatch(cell)), cells)
        is_id = like_numbers and odd_cell(name).lstrip("+").isdigit()
        if like_numbers and not is_id and name not in stored:
            warn(
                f"Column {name!r} of {title} is kept as text, because of values such as "
                f"{odd_cell(name)[:60]!r}. For numbers, write each one plainly, as in -1234.5."
            )
    return numeric


def found_share(cells: Cells, exists: Exists) -> float:
    """How many of a column's values name a file, from 0 to 1."""
    probes = _probes(cells, _PROBES)
    return sum(map(exists, probes)) / max(1, len(probes))


def _image_column(
    table: Mapping[str, Cells], headed: bool, title: str, asked: str | None, exists: Exists
) -> str:
    """The column that names the most files. Names that end like images go before bare ones."""
    columns = list(table)
    if asked:
        return choose(columns, asked, IMAGE_NAMES, "--image-column", title) or asked
    found = {name: found_share(cells, exists) * len(cells) for name, cells in table.items()}
    endings = [name for name, cells in table.items() if _mostly(is_image, cells)]
    existing = [name for name in endings if found[name]]
    if not existing:
        # A label such as 1 may name a file by chance, but it does not name most of them.
        rows = max(map(len, table.values()))
        named = [name for name in columns if any(simplify(name) in rank for rank in IMAGE_NAMES)]
        existing = [name for name in columns if 2 * found[name] > rows]
        existing = existing or [name for name in named if found[name]]
    if not existing and any(_mostly(is_url, table[name]) for name in endings or columns):
        raise urls_error(title)
    best = max((found[name] for name in existing), default=0)
    candidates = [name for name in existing if 2 * found[name] > best] or endings
    if len(candidates) == 1:
        return candidates[0]
    if column := choose(candidates or columns, None, IMAGE_NAMES, "--image-column", title):
        return column
    if not headed and not candidates:
        return max(columns, key=found.__getitem__)
    raise ShardkitError(
        f"Cannot tell which column of {title} names the images. Pass --image-column with one of: "
        f"{', '.join(candidates or columns)}."
    )


def urls_error(title: str) -> ShardkitError:
    return ShardkitError(
        f"{title} lists URLs, not files. Download the images first, for "
        "example with img2dataset, and pack the result."
    )


def _unnamed_label(
    table: Mapping[str, Cells], image: str, others: Sequence[str], title: str
) -> str | None:
    """Labels repeat. Ids, row numbers, measurements and further paths are no labels."""
    repeating = [name for name in others if len(table[name]) < table[name].total()]
    candidates = [
        name
        for name in others
        if not are_ids(table[name])
        and not _mostly(lambda cell: is_image(cell) or is_url(cell), table[name])
        and not (_counts_rows(table[name]) and (repeating or int(name) < int(image)))
    ]
    if not candidates:
        if ids := [
            name for name in others if not _counts_rows(table[name]) or int(name) > int(image)
        ]:
            warn(
                f"Column {ids[0]} of {title} looks like ids or paths, so the images get no labels. "
                f"Pass --label-column {ids[0]} if it holds labels, or else --label-column none."
            )
        return None
    for likely in (
        lambda cells: not any(is_number(cell) and as_integer(cell) is None for cell in cells),
        lambda cells: len(cells) > 1,
    ):
        candidates = [name for name in candidates if likely(table[name])] or candidates
    first = candidates[0]
    # A number and a name for the same class are counted alike, and come in the same order.
    if all(table[name].values() == table[first].values() for name in candidates):
        return first
    # So are the column and the word in names such as Bengal_1 and pug/7.jpg.
    words = Counter(re.sub(r"[\W\d_]*(\.\w+)?$", "", path, count=1) for path in table[image])
    if [name for name in candidates if table[name].values() == [*words.values()]] == [first]:
        return first
    raise ShardkitError(
        f"Cannot tell which column of {title} holds the labels. Choose with --label-column: "
        f"{', '.join(candidates)} or none."
    )


def are_ids(cells: Cells | Counter[str]) -> bool:
    return len(cells) == cells.total() >= ENOUGH


def _counts_rows(cells: Cells) -> bool:
    first = as_integer(next(iter(cells)))
    if first is None or len(cells) != cells.total() or (len(cells) == 1 and first > 1):
        return False
    return all(as_integer(cell) == number for number, cell in enumerate(cells, first))


def are_sentences(cells: Cells | Counter[str]) -> bool:
    """The more often values repeat, the more words it takes: "Audi A4 Sedan 2012" is a class."""
    probes = _probes(cells, _PROBES)
    words = [word for cell in probes for word in _WORD.findall(cell)]
    mean = sum(any(map(str.isalpha, word)) for word in words) / max(1, len(probes))
    if 5 * len(cells) > 4 * cells.total():
        return mean >= (2 if len(cells) >= ENOUGH else 4)
    return mean >= 7


def _mostly(test: Callable[[str], bool], cells: Cells) -> bool:
    probes = _probes(cells, 10 * _PROBES)
    return 2 * sum(map(test, probes)) > len(probes)


def _probes(cells: Cells | Counter[str], count: int) -> list[str]:
    places = set(spread(range(len(cells)), count))
    return [cell for place, cell in enumerate(cells) if place in places]


def simplify(name: str) -> str:
    """`File Name`, `file_name` and `FILENAME` are one column."""
    return re.sub(r"[\W_]+", "", fold(name))


def choose(
    columns: Sequence[str],
    asked: str | None,
    usual: Sequence[Collection[str]],
    flag: str,
    title: str,
) -> str | None:
    """The column that `flag` asked for, else the one with a usual name, else None."""
    if asked in columns:
        return asked
    for rank in [[simplify(asked)]] if asked else usual:
        found = [column for column in columns if simplify(column) in rank]
        if len(found) > 1:
            raise ShardkitError(
                f"{title} has both {found[0]!r} and {found[1]!r}. Choose one with {flag}."
            )
        if found:
            return found[0]
    if asked and not (asked.lower() == "none" and flag in ("--label-column", "--split-column")):
        raise UsageError(f"{title} has no {asked!r} for {flag}. It has: {', '.join(columns)}.")
    return None


def caption_column(columns: Sequence[str]) -> str | None:
    by_name = {simplify(column): column for column in columns}
    return next((by_name[name] for rank in CAPTION_NAMES for name in rank if name in by_name), None)


def has_known_name(cells: Sequence[str], options: SourceOptions) -> bool:
    known = {name for rank in (*IMAGE_NAMES, *LABEL_NAMES[:1]) for name in rank}
    known |= {simplify(name) for name in (options.image_column, options.label_column) if name}
    return any(simplify(cell) in known and not cell.isdigit() for cell in cells)


def find_header(
    head: Sequence[tuple[int, list[str]]], options: SourceOptions, exists: Exists
) -> tuple[int, list[str]]:
    """The line where the data starts, and the header's cells, if any. A title may come first."""

    def is_data(cells: list[str]) -> bool:
        return any(is_image(cell) or is_url(cell) or exists(cell) for cell in cells)

    def recurs(row: int) -> bool:
        """A value that comes again in its column is no column's name."""
        cells = head[row][1]
        below = (other for _, other in head[row + 1 :] if is_data(other))
        return any(a and a == b for other in below for a, b in zip(cells, other, strict=False))

    def is_named(row: int) -> bool:
        return has_known_name(head[row][1], options) and not recurs(row)

    # A header such as `image,label` stays one, though a file be called image.jpg.
    first = (row for row, (_, cells) in enumerate(head) if is_data(cells))
    start = next(
        (row for row in first if any(map(is_image, head[row][1])) or not is_named(row)), None
    )
    if named := [row for row in range(len(head))[:start][:20] if is_named(row)]:
        line, cells = max((head[row] for row in named), key=lambda row: len(row[1]))
        return line + 1, cells
    if not start:
        return 1, []
    width = len(head[start][1])
    top = start  # rows of the same shape above it are data too, though their files are missing
    while top and len(head[top - 1][1]) == width > 1:
        top -= 1
    line, cells = head[top]
    if cells == [str(number) for number in range(width)] and top < start:
        return line + 1, []  # pandas numbers columns that have no names
    words = not any(is_number(cell) or re.search(r"\w\.\w{3,4}$", cell) for cell in cells)
    return (line + 1, cells) if top < start and words and not recurs(top) else (line, [])
