"""A short run of scripts/fuzz/soak.py."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.lengthy

SCRIPT = Path(__file__).parents[1] / "scripts/fuzz/soak.py"


def test_packing_and_reading_under_random_faults():
    command = [sys.executable, SCRIPT, "--seed=3", "--rounds=2"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    assert "rounds, disk" in done.stdout and "rounds, http" in done.stdout
    assert "replace, " in done.stdout
    assert int(re.search(r"(\d+)  samples checked", done.stdout)[1]) >= 100
