"""A kernel that was built wrongly is not used, and one that was not built says why."""

import os
import shutil
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import SimpleNamespace

import pytest

from shardkit.imaging import known_answers, native
from shardkit.imaging.native import kernel

ROOT = Path(__file__).parents[2]


@pytest.fixture
def best():
    yield kernel.set_simd(2)
    kernel.set_simd(2)


def test_every_instruction_set_knows_the_answers(best):
    for level in range(best + 1):
        kernel.set_simd(level)
        assert known_answers.answer_of(kernel) == known_answers.ANSWER


@pytest.mark.parametrize("first_wrong", range(len(native.INSTRUCTION_SETS)))
def test_the_best_set_that_is_right_is_used(monkeypatch, first_wrong):
    def set_simd(wanted):
        built.level = min(wanted, len(native.INSTRUCTION_SETS) - 1)
        return built.level

    def crc32(data):
        return kernel.crc32(data) ^ (built.level >= first_wrong)

    built = SimpleNamespace(**vars(kernel) | {"set_simd": set_simd, "crc32": crc32})
    monkeypatch.setitem(sys.modules, "shardkit.imaging._kernel", built)
    used, concern = native._load()
    assert (used is built and built.level == first_wrong - 1) if first_wrong else used is None
    assert f"wrong results with {native.INSTRUCTION_SETS[first_wrong]}" in concern
    assert f"so {['Pillow', *native.INSTRUCTION_SETS][first_wrong]} does its work" in concern


def test_a_kernel_of_another_version_is_not_used(monkeypatch):
    stale = SimpleNamespace(set_simd=lambda level: 0, crc32=kernel.crc32, Queue=lambda: None)
    monkeypatch.setitem(sys.modules, "shardkit.imaging._kernel", stale)
    used, concern = native._load()
    assert used is None and "built from another version" in concern


def build_and_read(folder, flags):
    """What a user of a kernel built with these flags is told."""
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "shardkit", folder / "shardkit", ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    # An earlier build's kernel, which Python would import in preference to the new one.
    (folder / f"shardkit/imaging/_kernel{EXTENSION_SUFFIXES[0]}").touch()
    environment = {**os.environ, "CFLAGS": flags, "PYTHONPATH": str(folder)}
    run = {"cwd": folder, "env": environment, "capture_output": True, "text": True, "check": True}
    setup = "import setuptools; setuptools.setup()"
    subprocess.run([sys.executable, "-c", setup, "build_ext", "--inplace"], **run)
    assert not (folder / f"shardkit/imaging/_kernel{EXTENSION_SUFFIXES[0]}").exists()
    warn = "from shardkit.imaging import native; native.warn_if_slow()"
    # Without site, so that an editable install does not lend its kernel.
    environment["PYTHONPATH"] = os.pathsep.join([str(folder), *sys.path])
    return subprocess.run([sys.executable, "-S", "-c", warn], **run).stderr


def test_a_failed_build_says_its_cause(tmp_path):
    (tmp_path / "pthread.h").write_text("#error some other header\n")
    told = build_and_read(tmp_path, f"-I{tmp_path}")
    assert "its build failed" in told and "#error some other header" in told
