"""Workers have the driver's build, or the pack refuses."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packing.offline import confined, offline
from packing.support import class_folder, contents

from shardkit import ShardkitError, pack
from shardkit.imaging import native
from shardkit.workers.build import PACKAGE, run_on_build, this_build


@pytest.mark.parametrize("name", ["shardkit's code", "the C kernel", "turbojpeg", "Pillow"])
def test_a_task_runs_on_the_same_build_only(name):
    assert run_on_build(this_build(), lambda: 7) == 7
    with pytest.raises(ShardkitError, match=f"{name} is .* there and other on the driver"):
        run_on_build(this_build() | {name: "other"}, lambda: 7)


@pytest.mark.ray
@pytest.mark.slow
def test_a_cluster_with_no_cpus_yet_a_checkout_and_another_build(tmp_path):
    source, checkout = class_folder(tmp_path / "source", 6), tmp_path / "checkout"
    unbuilt = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(PACKAGE, checkout / "shardkit", ignore=unbuilt)
    with open(checkout / "shardkit/text.py", "a") as file:
        file.write("# edited\n")
    script = [sys.executable, Path(__file__).with_name("late_node.py"), tmp_path]
    env = os.environ | confined(tmp_path) | {"PYTHONPATH": str(PACKAGE.parent)}
    done = subprocess.run(offline(script), env=env, capture_output=True, text=True, timeout=250)
    assert done.returncode == 0, done.stderr
    first, refusal = json.loads(done.stdout.splitlines()[-1])
    assert "has no CPUs yet" in first
    pack(source, tmp_path / "local", size=32, workers=0)
    assert contents(tmp_path / "beside") == contents(tmp_path / "local")
    assert "another build" in refusal and "shardkit's code is" in refusal
    assert ("kernel is built there and missing on the driver" in refusal) == bool(native.kernel)
    assert "Traceback" not in refusal and not (tmp_path / "other").exists()
