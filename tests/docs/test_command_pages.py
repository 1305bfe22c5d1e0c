"""The commands in docs/diagnosing.md and docs/other-readers.md."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.in_process import shardkit_command
from support.pictures import encode, picture

from shardkit import Dataset, pack

DOCS = Path(__file__).parents[2] / "docs"
RECIPE = "from shardkit import augment\ntrain_transform = [augment.RandomInvert()]\n"


def commands(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)
    return [shlex.split(line)[1:] for block in blocks for line in block.splitlines()]


def documented_keys(command):
    (row,) = re.findall(rf"^\| `{command}` \|(.*)", (DOCS / "diagnosing.md").read_text(), re.M)
    return set(re.findall(r"`(\w+)`", row))


@pytest.fixture(autouse=True)
def packed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(4):
        (folder := tmp_path / "images/train" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.jpg").write_bytes(encode(picture(48, 40, number)))
    pack("images/train", "out/train", workers=0)


@pytest.mark.parametrize("command", commands("diagnosing.md"), ids=" ".join)
def test_diagnosing(command):
    if command[0] == "bench-io":  # it forks, so it gets a process of its own
        Path("train.py").write_text(RECIPE)
        brief = [sys.executable, "-m", "shardkit", *command, "--seconds=0.05", "--json"]
        result = json.loads(subprocess.run(brief, capture_output=True, check=True).stdout)
        keys = {*result, *result["results"][0], *result["results"][0]["verdict"]}
    else:
        keys = set(shardkit_command(*command, "--json").json)
    assert documented_keys(command[0]) <= keys
    assert all(Path(word).exists() for word in command if word.endswith(".png"))


def test_other_readers():
    for name in ("cc12m/0.tar", "imagenet-wds/train-0.tar"):
        Path(name).parent.mkdir()
        shutil.copy("out/train/shard-000000.tar", name)
    for command in commands("other-readers.md"):
        assert shardkit_command(*command).code == 0, command
    assert len(Dataset("cc12m")) == len(Dataset("indexed/train")) == 4
    assert Path("out/train/wids.json").exists()
