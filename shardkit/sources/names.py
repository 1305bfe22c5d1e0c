"""What a file's or a folder's name says about it."""

import re
import unicodedata
from collections.abc import Iterable

from shardkit.format.manifest import EVALUATION, TRAINING

IMAGE_EXTENSIONS = (
    *("jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "webp", "avif", "gif", "bmp"),
    *("tif", "tiff", "ppm", "pgm", "pbm", "pnm", "jp2", "j2k", "qoi"),
)
# Pictures that are not read, and so are missing from the dataset.
UNREAD_PICTURES = frozenset({
    *("heic", "heif", "hif", "heics", "avifs", "jxl", "jxr", "wdp", "hdp", "bpg", "flif"),
    *("jpf", "jpx", "j2c", "jpc", "jif", "jfi", "pjpeg", "pjp", "dib", "tga", "pcx", "dds", "psd"),
    *("exr", "hdr", "pfm", "pam", "ras", "sgi", "xcf", "dcm", "dicom", "fits", "svs", "ndpi"),
    *("dng", "cr2", "cr3", "crw", "nef", "nrw", "arw", "sr2", "srf", "raf", "orf", "rw2", "rwl"),
    *("pef", "srw", "x3f", "3fr", "fff", "iiq", "erf", "kdc", "dcr", "mrw", "mos", "gpr", "raw"),
})  # fmt: skip
SIDECAR_EXTENSIONS = ("txt", "json", "caption", "xml", "yaml", "yml")
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
ARCHIVE_SUFFIXES = (*TAR_SUFFIXES, ".zip")
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
FEW_PICTURES = 8  # a README may have this many, which make no dataset

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# What may stand beside a split's name in a folder's: training_set, TestImages, val2017.
_FILLER = r"(?:[\W_\d]|set|data|images?|imgs?|split|files)*"
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLITS)})(?:set|data|images?)*(?![a-z])")
_ANY_SPLIT = "|".join([*SPLITS, "trainval", "dev", "eval", "evaluation", "holdout"])
_ANY_SPLIT_WORD = re.compile(rf"(?<![a-z])({_ANY_SPLIT})(?:set|data|images?)*(?![a-z])")
_SPLIT_FOLDER = re.compile(rf"{_FILLER}({_ANY_SPLIT}){_FILLER}")
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")  # as in COCOValSet
_TRAINING_WORD = re.compile(r"(?<![a-z])train(?:ing|val|test|aug)?(?:set|data|images?)*(?![a-z])")
_EVALUATION_WORD = re.compile(
    r"(?<![a-z])(?:mini|public|private)?"
    r"(?:val(?:id|idate|idation)?|test(?:ing|dev|[ab])?|eval(?:uation)?|h[eo]ld[\W_]?out)"
    r"(?:set|data|images?|imgs?|split|list)*(?![a-z])"
)
WORDNET_ID = re.compile(r"n\d{8}")

# A class's tar stands in a tree as one member, `CLASS/` and this, and is listed only when it is
# read. Listing ImageNet's thousand tars first would read its 140 GB twice.
UNOPENED = "\0"

_IMAGE_SUFFIXES = tuple(f".{extension}" for extension in IMAGE_EXTENSIONS)
_CLUTTER = {"__macosx", "lost+found", "thumbs.db", "desktop.ini", "@eadir", "__pycache__"}
_CLUTTER |= {"$recycle.bin", "system volume information"}


def extension(name: str) -> str:
    """What follows the base name's last dot, in lower case."""
    _, dot, tail = name.rpartition(".")
    return tail.lower() if dot and "/" not in tail else ""


def base_name(name: str) -> str:
    return name.rpartition("/")[2]


def is_image(name: str) -> bool:
    return name[-5:].lower().endswith(_IMAGE_SUFFIXES)


def is_url(name: str) -> bool:
    return bool(re.match(r"(https?|ftp|s3|gs)://", name, re.IGNORECASE))


def is_sample(name: str) -> bool:
    return is_image(name) or name.endswith(UNOPENED)


def is_clutter(component: str) -> bool:
    """Hidden, or left behind by an operating system: never a sample, a class or a skip."""
    return component.startswith(".") or component.lower() in _CLUTTER


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_SUFFIXES)


def is_image_archive(name: str) -> bool:
    return is_archive(name) and "devkit" not in name.lower()


def archive_stem(name: str) -> str:
    suffix = next((suffix for suffix in ARCHIVE_SUFFIXES if name.lower().endswith(suffix)), "")
    return name[: len(name) - len(suffix)]


def split_in(path: str) -> str | None:
    """The split that a path mentions last, as in `data/imagenet-train-0001.tar`."""
    words = _SPLIT_WORD.findall(path.lower())
    return SPLITS[words[-1]] if words else None


def any_split_in(name: str) -> str | None:
    """As `split_in`, or else one of the rarer splits, such as dev."""
    rare = _ANY_SPLIT_WORD.findall(name.lower())
    return split_in(name) or (rare[-1] if rare else None)


def without_split(name: str) -> str:
    return _SPLIT_WORD.sub("", name.lower())


def split_named(folder: str) -> str | None:
    """The split, if a folder's name says nothing else."""
    match = _SPLIT_FOLDER.fullmatch(unicodedata.normalize("NFKC", folder).lower())
    return SPLITS.get(match[1], match[1]) if match else None


def purpose_of(name: str) -> str | None:
    """TRAINING or EVALUATION, if a split's, a folder's or a file's name tells."""
    name = unicodedata.normalize("NFKC", name)
    words = f"{name} {_WORD_START.sub(' ', name)}".lower()
    if _TRAINING_WORD.search(words):
        return TRAINING
    is_rare = split_named(name) == "dev" or name.lower() in ("query", "gallery")
    return EVALUATION if is_rare or _EVALUATION_WORD.search(words) else None


def split_order(splits: Iterable[str]) -> list[str]:
    """The first gives the others its classes."""
    return sorted(splits, key=lambda s: (s != "train", split_in(s) != "train", s != "val", s))


def folder_order(name: str) -> str:
    """A sort key for ImageFolder's order: by class, then by folder, then by file."""
    folder, _, base = name.rpartition("/")
    return f"{folder.replace('/', chr(0), 1)}\0\0{base}"
