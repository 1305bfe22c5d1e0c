"""The examples of packing.md, sources.md and object-storage.md, run as they stand."""

import re
import shlex
import shutil
from pathlib import Path

import fsspec.config
import numpy as np
import pytest
from PIL import Image
from support.in_process import shardkit_command
from support.pictures import encode, picture, write_folder
from support.servers import s3_server

from shardkit import Dataset

pytestmark = pytest.mark.filterwarnings("error::shardkit.ShardkitWarning")

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    pattern = rf"(?<!<!-- not run -->\n)^```({language})\n(.*?)^```"
    return re.findall(pattern, (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)


def run_examples(page):
    """Gives what each command printed, and the names that the Python code bound."""
    printed, names = [], {}
    for language, code in blocks(page, "sh|python"):
        if language == "python":
            exec(code, names)
            continue
        for line in code.splitlines():
            outcome = shardkit_command(*shlex.split(line, comments=True)[1:])
            assert outcome.code == 0, (line, outcome.err)
            printed.append(outcome.out)
    return printed, names


def save(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


@pytest.fixture(autouse=True)
def _photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_folder(Path("photos/train"), 6, (440, 400))
    write_folder(Path("photos/val"), 3, (450, 410))


def test_packing():
    save("more-photos/train/class0/new.jpg", picture(440, 400, 9))
    printed, names = run_examples("packing.md")
    assert "nothing was written" in printed[0] and "Added 1 image" in printed[2]
    assert "nothing to repair" in printed[4]
    assert names["result"].samples == 9
    for path, side in ("large/train", 384), ("out/train", 320), ("out/val", 320):
        assert min(Dataset(path)[0].image().shape[:2]) == side


def test_the_table_of_sizes():
    page = (DOCS / "packing.md").read_text().partition("## Choose a size")[2]
    rows = re.findall(r"^\|.*\| (?:none|`(.*)`) \| (\d+|original).* \| .* \|$", page, re.MULTILINE)
    assert len(rows) == 3
    for number, (flags, side) in enumerate(rows):
        assert shardkit_command("pack", "photos", number, *flags.split()).code == 0
        sides = [
            min(Dataset(f"{number}/{split}")[0].image().shape[:2]) for split in ("train", "val")
        ]
        assert sides == [400 if side == "original" else int(side), 410]


def test_the_list_of_bad_files():
    save("pets/cat/0001.jpg", picture(40, 30))
    save("pets/dog/0002.jpg", picture(40, 30, 1))
    Path("pets/cat/0042.jpg").touch()
    Path("pets/cat/notes.pdf").write_text("notes")
    assert shardkit_command("pack", "pets", "out").code == 0
    ((_, shown),) = blocks("packing.md", "json")
    assert Path("out/skipped.jsonl").read_text() == shown


def test_sources():
    for number in 1, 2:
        save(f"images/000{number}.jpg", picture(40, 30, number))
        save(f"JPEGImages/{number}.jpg", picture(40, 30, number))
        save(f"SegmentationClass/{number}.png", np.full((30, 40), 7, np.uint8))
        save(f"xrays/{number}.png", np.full((30, 40), 4095, np.uint16))
    for name in "photos", "images":
        shutil.make_archive(name, "zip", ".", name)
    ((_, table),) = blocks("sources.md", "csv")
    Path("list.csv").write_text(table)
    printed, _ = run_examples("sources.md")
    assert "train" in printed[0] and "val" in printed[0]
    for path in "listed", "labelled":
        assert list(Dataset(path).classes) == ["beagle", "tabby"]
    assert Path("sheet.png").exists() and (Dataset("voc")[0].mask() == 7).all()
    assert Dataset("scaled")[0].image().min() == 255


def test_object_storage(tmp_path, monkeypatch):
    keys = "aws_access_key_id = someone\naws_secret_access_key = s3-secret\n"
    Path("credentials").write_text(f"[default]\n{keys}[research]\n{keys}")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    with s3_server() as make_bucket:
        bucket = make_bucket()
        endpoint = bucket.options["endpoint_url"]
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
        bucket.fs.mkdir("datasets")
        for number in range(2):
            bucket.fs.pipe_file(f"datasets/originals/{number}.jpg", encode(picture(40, 30, number)))
        _, names = run_examples("object-storage.md")
        with names["train"] as train:
            assert [len(labels) for _, labels in train] == [6]
    assert any(path.is_file() for path in Path("cache").rglob("0"))
    assert len(Dataset("out")) == 2
