import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from PIL import Image
from support.in_process import shardkit_command as run
from support.pictures import write_dataset, write_folder
from support.servers import s3_server

from shardkit.bench.probe import eviction

pytestmark = pytest.mark.lengthy

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from shardkit.cli import main; main()"


def bench(*arguments):
    """In a process of its own, as it forks."""
    command = [sys.executable, "-c", WITHOUT_TORCH, "bench-io", "--seconds=0.4", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def state(root):
    return {path: (path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in root.rglob("*")}


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "data" / "folder", 60)


@pytest.fixture
def packed(tmp_path):
    return write_dataset(tmp_path / "data" / "packed", [20, 30, 10])


def test_both_kinds_as_json_with_a_chart(tmp_path, folder, packed):
    before = state(tmp_path / "data")
    done = bench(packed, folder, "--json", "--target=1e9", "--plot", tmp_path / "chart.png")
    assert done.returncode == 0, done.stderr
    shards, files = json.loads(done.stdout)["results"]
    assert (shards["path"], files["path"]) == (str(packed), str(folder))
    assert {"reader", "scattered", "webdataset"} <= shards["reads"].keys()
    assert 0 < files["latency_ms"]["p50"] <= files["latency_ms"]["p99"]
    for result, paths in ((shards, packed.glob("*.tar")), (files, folder.glob("*/*"))):
        size = sum(path.stat().st_size for path in paths)
        assert (result["images"], result["bytes"]) == (60, pytest.approx(size, rel=0.05))
        per_image = result["mb_per_s"] * 1e6 / result["images_per_s"]
        assert per_image == pytest.approx(size / 60, rel=0.05)
        assert result["verdict"]["feeds_target"] is False
        assert result["timeline"][-1]["process_mb"] > 1
    assert Image.open(tmp_path / "chart.png").size[0] == 1000
    assert state(tmp_path / "data") == before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux evicts single files")
def test_files_that_were_just_written_are_read_from_storage(folder, packed):
    if eviction._file_system(str(folder)) not in ("ext4", "xfs"):
        pytest.skip("needs a disk")
    results = json.loads(bench(folder, packed, "--json").stdout)["results"]
    assert [result["cold"] for result in results] == [True, True]


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a tmpfs")
def test_it_says_when_the_cache_cannot_be_emptied():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        text = bench(write_dataset(Path(memory), [5])).stdout
    assert "could not be emptied" in text and "cold cache" not in text


def test_a_folder_alone_gets_an_estimate_that_is_near_the_truth(tmp_path):
    folder = write_folder(tmp_path / "my pictures", 12, size=(400, 300))
    (folder / "class0" / "broken.jpg").write_bytes(b"x")
    (folder / "manifest.json").write_text("{}")
    (result,) = json.loads(bench(folder, "--json").stdout)["results"]
    truth = run("pack", folder, tmp_path / "out", "--workers=0", "--json").json["bytes"]
    assert result["packed_estimate"]["bytes"] == pytest.approx(truth, rel=0.15)
    assert any(line.startswith("Estimate") for line in result["verdict"]["text"])
    assert result["verdict"]["next_command"] == f"shardkit pack '{folder}' '{folder}-packed'"


def test_epochs_on_several_ranks_as_a_table(tmp_path, folder, packed):
    chart = tmp_path / "chart.svg"
    done = bench(folder, packed, "--epochs=2", "--ranks=4", "--memory=100KB", "--plot", chart)
    assert done.returncode == 0, done.stderr
    for part in ("p99 ms", "last tenth", "does not fit in memory", "only 3 readers", "Next: "):
        assert part in done.stdout
    assert "through each epoch" in chart.read_text()


def test_a_standard_recipe_needs_no_torch_on_a_dataset(folder, packed):
    done = bench(packed, folder, "--recipe=simclr", "--seconds=0.1")
    assert done.returncode == 0, done.stderr
    shards, files = " ".join(done.stdout.split()).split(": a folder of")
    assert "Decoding to a bare crop" in shards and "with the recipe, 2 views" in shards
    assert "a standard one needs torchvision" in files
    done = bench(packed, "--recipe=deit")
    assert done.returncode == 2 and "needs timm" in done.stderr


def test_what_a_recipe_prints_stays_out_of_the_json(tmp_path, packed):
    (tmp_path / "loud.py").write_text(
        "print('hello')\ndef size(image): return print(1) or image.size"
    )
    done = bench(packed, "--json", "--seconds=0.1", "--recipe", f"{tmp_path}/loud.py:size")
    assert "hello" in done.stderr
    assert json.loads(done.stdout)["results"][0]["recipe"]["native"] is False


def test_a_dataset_in_a_bucket(packed):
    with s3_server() as new_bucket:
        bucket = new_bucket()
        url = bucket.upload(packed, "train")
        done = bench(url, "--json", "--storage-options", json.dumps(bucket.options))
    assert done.returncode == 0, done.stderr
    (result,) = json.loads(done.stdout)["results"]
    assert (result["path"], result["cold"]) == (url, False)
    assert result["images_per_s"] > 0 and result["reads"]["webdataset"]["images_per_s"] > 0
    assert bucket.options["secret"] not in done.stdout + done.stderr


def test_a_damaged_dataset_is_named(packed):
    (packed / "shard-000001.tar").unlink()
    done = bench(packed)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "shard-000001.tar" in done.stderr and "shardkit verify" in done.stderr


def test_a_folder_of_broken_images_is_refused(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"<html>")
    done = bench(tmp_path)
    assert done.returncode == 1 and "a.jpg" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "option",
    ["--seconds=0", "--seconds=nan", "--ranks=0", "--epochs=-1", "--target=0", "--memory=64"],
)
def test_wrong_options(folder, option):
    done = run("bench-io", folder, option)
    assert done.code == 2 and option.partition("=")[0] in done.err


def test_mistakes_are_found_before_anything_is_measured(tmp_path, folder, packed):
    (tmp_path / "empty").mkdir()
    write_dataset(tmp_path / "out" / "train", [1])
    for arguments, code, words in [
        ([tmp_path / "nowhere"], 1, "does not exist"),
        ([packed / "index.bin"], 1, "not a folder"),
        ([tmp_path / "empty"], 1, "no images"),
        ([tmp_path / "out"], 1, "out/train"),
        (["--recipe", "fastest"], 2, "choose one of"),
        (["--plot", tmp_path / "nowhere" / "a.png"], 2, "no folder"),
    ]:
        done = run("bench-io", folder, *arguments)
        assert done.code == code and words in done.err and "Measuring" not in done.err
