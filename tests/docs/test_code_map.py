"""The files and folders that the contributors' pages name are there."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_paths_exist(page):
    paths = re.findall(r"`([\w.]+/[\w./]*)`", (ROOT / page).read_text())
    missing = [p for p in paths if not ((ROOT / p).exists() or (ROOT / "shardkit" / p).exists())]
    assert paths and not missing
