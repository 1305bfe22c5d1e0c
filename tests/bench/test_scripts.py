"""The benchmarks in scripts/bench use internals, so a rename can break them unseen."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from packing.support import class_folder

from shardkit import pack

FOLDER = Path(__file__).parents[2] / "scripts/bench"
# In one process, so that torch is imported once.
ASK_EACH_FOR_HELP = """
import runpy, sys
folder, *scripts = sys.argv[1:]
sys.path.insert(0, folder)
for script in scripts:
    sys.argv = [script, "--help"]
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        assert not stop.code, script
"""

# Those that can be made small and need no root: the arguments, and the report's last line.
SMALL_RUNS = {
    "any_order": (
        "{images} --samples 64 --batch-size 4 --workers 1 --rounds 1 --seconds 0.1",
        r".* [\d.]+ by CPU",
    ),
    "append": ("{images} --files 100", r"one without fingerprints .* \d+%"),
    "captions": ("--counts 3 --cases tar-before", r"tar-before, 3 captions: peak [1-9]\d* MB"),
    "first_batch": ("--dataset {packed} --repeats 1", r"this tree .* times the second"),
    "gpu_work": ("{packed} --batch 4", r"all( +[1-9][\d,]*){3}"),
    "manifest": ("--shards 2 --runs 1", r"16,001 samples: .* MB afterwards"),
    "pairs": (
        "{images} --pictures 1 --samples 4 --cases tiles --cores 1 --rounds 1 --seconds 0.1 "
        "--loaders",
        r"tiles +shardkit +[1-9].*",
    ),
    "reader": (
        "{images} --samples 512 --size 64 --cores 1 --rounds 1 --seconds 0.1 --loaders",
        r"shardkit +[1-9].* 1\.00",
    ),
    "restart": ("{images} --mcus 3 --rounds 1", r"this, 3( +[\d,.]+){6}"),
    "resume": ("--samples 200000 --ranks 2", r"3 changes: .* order [0-9a-f]{16}"),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    images = class_folder(folder / "images", 6)
    pack(images, folder / "packed", workers=0)
    return {"images": images, "packed": folder / "packed"}


@pytest.mark.parametrize("name", SMALL_RUNS)
def test_a_small_run_reaches_its_report(inputs, tmp_path, name):
    arguments, last_line = SMALL_RUNS[name]
    command = [sys.executable, FOLDER / f"{name}.py"]
    command += [word.format(**inputs) for word in arguments.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert re.fullmatch(last_line, done.stdout.splitlines()[-1]), done.stdout


def test_every_script_starts_and_shows_how_to_run_it(tmp_path):
    scripts = [path for path in FOLDER.glob("*.py") if '"__main__"' in path.read_text()]
    command = [sys.executable, "-c", ASK_EACH_FOR_HELP, FOLDER, *scripts]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    assert scripts
    for script in scripts:
        assert f"python scripts/bench/{script.name}" in done.stdout
