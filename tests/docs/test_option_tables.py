"""The manual's tables of options say what the declarations say."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

from shardkit import Reader

ROOT = Path(__file__).parents[2]
SCRIPT = runpy.run_path(ROOT / "scripts/options_table.py")


@pytest.mark.parametrize("page", SCRIPT["PAGES"], ids=lambda page: page.name)
def test_tables_are_current(page):
    text = page.read_text("utf-8")
    assert SCRIPT["with_tables"](text) == text, "run scripts/options_table.py"
    marked = len(SCRIPT["MARKED"].findall(text))
    assert marked == text.count("<!-- options of"), "a mark is mistyped"
    assert marked == len(re.findall(r"\| (Flag|Argument) \| Default \|", text)), "marks are missing"


def test_the_readers_table_has_every_argument_once():
    _, *rows = SCRIPT["reader_rows"]()
    names = [name.strip("`") for row in rows for name in row[0].split(", ")]
    assert sorted(names) == sorted(inspect.signature(Reader).parameters)


def test_a_table_has_a_commands_own_defaults_and_leaves_out_what_it_is_told_to():
    marks = "<!-- options of bench-io, without --json --plot -->\n<!-- end of options -->\n"
    table = SCRIPT["with_tables"](marks)
    assert "| `--ranks N` | 1 |" in table and "| `--recipe NAME` | none |" in table
    assert "`--json" not in table and "`--plot" not in table
