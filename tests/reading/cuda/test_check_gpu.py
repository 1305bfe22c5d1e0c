"""scripts/check_gpu.py: rehearsed everywhere, and its checks for real where there is a GPU."""

import json
import os
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import torch

from shardkit.imaging.native import kernel

SCRIPTS = Path(__file__).parents[3] / "scripts"
# What the bundle does not carry, and neither torchvision nor timm brings.
ABSENT = ["braceexpand", "matplotlib", "ray", "turbojpeg", "typer", "webdataset"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the GPU path needs Linux")


def run(*command, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, *command]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def check(folder, tmp_path, *arguments, **variables):
    done = run(folder / "check_gpu.py", "--json", tmp_path / "gpu.json", *arguments, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((tmp_path / "gpu.json").read_text())


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """Made without a network, by a compiler that saves time and notes what it was asked."""
    scratch = tmp_path_factory.mktemp("bundle")
    for name in ("psutil", "setuptools", "tqdm"):
        package = metadata.distribution(name)
        with zipfile.ZipFile(scratch / f"{name}-{package.version}-py3-none-any.whl", "w") as wheel:
            for file in package.files:
                if file.suffix != ".pyc" and ".." not in file.parts:
                    wheel.write(file.locate(), file)
    compiler = scratch / "cc"
    compiler.write_text(f'#!/bin/sh\necho "$@" >>"{scratch}/cc.log"\nexec cc "$@" -O1\n')
    compiler.chmod(0o755)
    offline = {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": scratch}
    done = run(SCRIPTS / "bundle_gpu_check.py", scratch / "made", CC=compiler, **offline)
    assert done.returncode == 0, done.stderr
    return (scratch / "made").rename(scratch / "moved")


@pytest.mark.slow
def test_the_bundle_has_its_own_libjpeg_and_the_projects_flags_and_gpu_sources(bundle):
    built = bundle / "shardkit/imaging/_kernel.abi3.so"
    assert f"=> {built.parent}/libjpeg" in subprocess.check_output(["ldd", built], text=True)
    assert "-ffp-contract=off" in (bundle.parent / "cc.log").read_text()
    sources = [*SCRIPTS.parent.glob("shardkit/**/*.h"), *SCRIPTS.parent.glob("shardkit/**/*.cu")]
    assert sources and all((bundle / path.relative_to(SCRIPTS.parent)).exists() for path in sources)
    assert (bundle / "psutil").is_dir() and (bundle / "tqdm").is_dir()


@pytest.mark.slow
def test_the_rehearsal_runs_every_part_and_every_loader_from_the_bundle(bundle, tmp_path):
    hide = f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    report = check(bundle, tmp_path, "--rehearse", PYTHONPATH=tmp_path, PATH="")
    assert Path(report["machine"]["C kernel"]).is_relative_to(bundle)
    assert report["verdict"] == "passed"
    assert list(report["parts"])[:3] == ["pixels", "kernels", "speed"]
    assert {part["status"] for part in report["parts"].values()} == {"passed"}
    assert {result["check"] for result in report["results"]} == set(report["parts"])

    timed = [result["figures"] for result in report["results"] if result["check"] == "kernels"]
    assert len(timed) == 3
    for figures in timed:
        assert set(figures) == {name for name, _ in kernel.GPU_KERNELS} | {"all"}
        assert figures["all"] > 0
    figures = {result["name"]: result["figures"] for result in report["results"]}
    for loader in ("shardkit", "shardkit on the CPU", "DALI", "torchvision"):
        assert figures[f"{loader}, alone"]["images_per_s"] > 0
        assert figures[f"{loader}, feeding ResNet-50"]["with_resnet50"] > 0
    assert "twice DALI" in figures


def test_a_folder_that_exists_is_left_alone(tmp_path):
    done = run(SCRIPTS / "bundle_gpu_check.py", tmp_path)
    assert done.returncode == 2 and "exists" in done.stderr and not any(tmp_path.iterdir())


@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", ["pixels", "races", "memory"])
def test_on_a_real_gpu(tmp_path, name):
    results = check(SCRIPTS, tmp_path, "--only", name)["results"]
    assert {result["verdict"] for result in results} == {"ok"}
