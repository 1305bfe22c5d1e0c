"""A reader through the real NVRTC and cuda.bindings, down to a stand-in for libcuda."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.pictures import write_dataset

compiler = pytest.importorskip("shardkit.imaging.cuda.compiler")

PROGRAM = """
import ctypes, sys, pytest, torch
from support.simulated_gpu import simulate
from shardkit import RandomResizedCrop, Reader, ShardkitError, augment

libcuda = ctypes.CDLL(sys.argv[2])
options = {"crop": RandomResizedCrop(16, flip=True), "shuffle": True, "seed": 0}
options["augment"] = augment.RandAugment()
expected = list(Reader(sys.argv[1], 8, device="cpu", **options))
with simulate(count=2, real_launches=True) as cuda:
    with Reader(sys.argv[1], 8, device="cuda:1", decoder="gpu", **options) as reader:
        found = list(reader)
        cuda.synchronize()
        assert all(torch.equal(a.images, b.images) for a, b in zip(found, expected, strict=True))
        assert reader.stats()["cpu_images"] == 0
        assert list((ctypes.c_int * 2).in_dll(libcuda, "retained")) == [0, 1]
        assert ctypes.c_void_p.in_dll(libcuda, "last_stream").value in cuda.side_streams

        ctypes.c_int.in_dll(libcuda, "launches_left").value = 0
        with pytest.raises(ShardkitError, match="cuda:1: CUDA reports CUDA_ERROR_LAUNCH_FAILED"):
            list(reader), list(reader)
    assert not cuda.pinned
"""


def test_the_kernels_are_compiled_loaded_and_launched(tmp_path):
    library, here = tmp_path / "libcuda.so.1", Path(__file__).parent
    kernels = Path(compiler.__file__).with_name("kernels")
    flags = ["-shared", "-fPIC", "-ffp-contract=off", "-Wl,-soname,libcuda.so.1", f"-I{kernels}"]
    subprocess.run(["c++", *flags, here / "stand_in_driver.cpp", "-o", library], check=True)
    paths = os.pathsep.join(map(str, [here.parents[1], *sys.path]))
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": paths}
    command = [sys.executable, "-c", PROGRAM, write_dataset(tmp_path / "data", [43]), library]
    subprocess.run(command, env=environment, check=True, timeout=200)
    assert len(list(tmp_path.glob("shardkit/kernels/*"))) == 1
