"""The README's commands and first loop, run by installs.sh on a wheel, with no torch (Linux)."""

import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from shardkit.imaging import native

README = (Path(__file__).parents[2] / "README.md").read_text()

assert not any(map(shutil.which, ("cc", "gcc", "clang")))
assert native.kernel and Path(native.kernel.__file__).is_relative_to(sys.prefix)
(notice,) = [file for file in importlib.metadata.files("shardkit") if file.name == "NOTICE"]
assert "based in part on the work of the Independent JPEG Group" in notice.read_text()

with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    for i in range(280):
        path = Path("imagenet", "train" if i < 264 else "val", f"class{i % 4}", f"{i}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = np.random.default_rng(i).integers(0, 256, (3, 4, 3), np.uint8)
        Image.fromarray(coarse).resize((400, 300)).save(path)

    commands = re.findall(r"^shardkit .*", "".join(re.findall(r"(?s)```sh(.*?)```", README)), re.M)
    assert commands
    for command in commands:
        done = subprocess.run(shlex.split(command, comments=True), capture_output=True, text=True)
        assert done.returncode == 0 and "C kernel" not in done.stderr, (command, done.stderr)

    loop = re.search(r"(?s)```python(.*?)```", README)[1]
    loop = loop.replace('device="cuda"', "device=None").replace(", 90)", ", 2)")
    exec(loop, names := {})
    images = names["images"]
    assert isinstance(images, np.ndarray) and images.shape[1:] == (3, 224, 224) and images.std() > 0

# Pillow and turbojpeg bring libjpegs of their own.
mapped = re.findall(r"/.*/lib(?:turbo)?jpeg[^/\n]*$", Path("/proc/self/maps").read_text(), re.M)
libraries = set(map(Path, mapped))
assert any(path.parent.name == "shardkit.libs" for path in libraries), libraries
assert all(path.is_relative_to(Path(sys.prefix).resolve()) for path in libraries), libraries
print(f"Ran {len(commands)} commands and the loop, with", *sorted(path.name for path in libraries))
