import subprocess
import sys

from sources.helpers import images, jpeg, read_splits, write_files

from shardkit.sources import kinds

NEW_KIND = """
from dataclasses import dataclass

from shardkit.sources.base import Detected, Item, Part, Source, digest
from shardkit.sources.containers import ROW_BITS, open_splits
from shardkit.sources.volumes.folder import path_of


@dataclass
class HexPart(Part):
    path: str
    number: int
    size: int
    count = None

    def __post_init__(self):
        self.identity = digest([self.number])

    def read(self, start=0):
        with open(self.path) as file:
            for row, line in list(enumerate(file))[start:]:
                yield Item(self.number << ROW_BITS | row, str(row), bytes.fromhex(line))


def open_files(found, options):
    def open_split(files):
        return Source([HexPart(path_of(f), n, f.size) for n, f in enumerate(files)], "")

    return Detected("hex", "an image a line", open_splits(found, open_split))
"""


def test_a_kind_is_a_module_and_a_line_in_the_table(tmp_path, monkeypatch):
    code = write_files(tmp_path / "code", {"hex_lines.py": NEW_KIND})
    monkeypatch.setattr(kinds, "__path__", [*kinds.__path__, str(code)])
    monkeypatch.setitem(kinds.KINDS, "hex", kinds.Kind("hex_lines", (".hex",), b"ffd8"))
    files = {"train.hex": f"{jpeg(0).hex()}\n{jpeg(1).hex()}", "val.hex": jpeg(2).hex()}
    splits = read_splits(write_files(tmp_path / "data", files))
    assert [item.image for item in splits["train"].items] == [jpeg(0), jpeg(1)]
    assert [item.image for item in splits["val"].items] == [jpeg(2)]
    unnamed = write_files(tmp_path, {"unnamed": files["val.hex"]}) / "unnamed"
    assert read_splits(unnamed)[""].kind == "hex"


def test_a_folder_imports_no_other_kind(tmp_path):
    code = """
import sys
from shardkit.sources import base, open_source
open_source(sys.argv[1], base.SourceOptions())
print(*(name for name in sys.modules if name.startswith("shardkit.sources.kinds.")))
"""
    command = [sys.executable, "-c", code, write_files(tmp_path, images("a/1.jpg", "b/1.jpg"))]
    output = subprocess.check_output(command, text=True, timeout=60)
    assert output.split() == ["shardkit.sources.kinds.folder"]
