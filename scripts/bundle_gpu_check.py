"""Make a folder from which check_gpu.py runs on a machine with no network and no compiler.

    python scripts/bundle_gpu_check.py FOLDER     # here
    python FOLDER/check_gpu.py --json gpu.json    # there, after copying FOLDER

Here it needs pip and what scripts/install.sh needs. The other machine needs Python 3.11 or later
with torch, torchvision, timm and cuda-bindings. Both run Linux on the same kind of processor, and
its glibc should be no older than this one's.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The dependencies that the check imports, but for NumPy and Pillow, which torchvision brings.
CARRIED = ("psutil", "tqdm")
# Each file's place in the folder. Python looks for modules beside the script first.
SCRIPTS = {
    "scripts/check_gpu.py": ".",
    "scripts/bench/repeat.py": "bench",
    "scripts/bench/synthetic.py": "bench",
    "scripts/bench/gpu/*.py": "bench/gpu",
    "tests/support/simulated_gpu.py": "support",
    "LICENSE": ".",
    "NOTICE": ".",
}


def install(source: Path, folder: Path) -> None:
    """An ordinary install, so that pyproject.toml alone says how the kernel is built."""
    # A copy, as setuptools leaves objects beside the source and would use them again.
    built = shutil.ignore_patterns("*.so", "_kernel.log", "__pycache__")
    shutil.copytree(ROOT / "shardkit", source / "shardkit", ignore=built)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    carried = [need for need in needs if need.startswith(CARRIED)]
    pip = [sys.executable, "-m", "pip", "--quiet"]
    options = ["--no-deps", "--no-compile", "--root-user-action=ignore", "--target", folder]
    # The kernel looks for libraries beside itself, even before LD_LIBRARY_PATH.
    flags = f"{os.environ.get('LDFLAGS', '')} -Wl,--disable-new-dtags,-rpath,$ORIGIN"
    command = [*pip, "install", *options, source, *carried]
    if subprocess.run(command, env=os.environ | {"LDFLAGS": flags}).returncode:
        sys.exit("pip could not install shardkit.")
    shutil.rmtree(folder / "bin")  # commands that name this machine's Python


def add_libjpeg(imaging: Path) -> None:
    if (log := imaging / "_kernel.log").exists():  # the kernel is optional, so pip succeeded
        sys.exit(
            f"There is no C kernel, as {log.read_text()}\nIt needs a C compiler and the headers of "
            "libjpeg-turbo and zlib: `apt install gcc libjpeg-dev zlib1g-dev`."
        )
    kernel = imaging / "_kernel.abi3.so"
    libraries = subprocess.run(["ldd", kernel], capture_output=True, text=True, check=True).stdout
    for name, path in re.findall(r"(libjpeg\S*) => (.*)", libraries):
        if path == "not found":
            sys.exit(f"The kernel needs {name}. Add its folder to LD_LIBRARY_PATH.")
        shutil.copy(path.rpartition(" (")[0], imaging / name)


def add_scripts(folder: Path) -> None:
    for pattern, place in SCRIPTS.items():
        (folder / place).mkdir(parents=True, exist_ok=True)
        for file in ROOT.glob(pattern):
            shutil.copy(file, folder / place)
        if place != ".":  # or an installed package of that name would be preferred
            (folder / place / "__init__.py").touch()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="to be made")
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("The GPU path needs Linux, so the kernel must be built on Linux.")
    if options.folder.exists():
        parser.error(f"{options.folder} exists. Remove it, or name another folder.")
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "bundle")
        install(Path(scratch, "source"), draft)
        add_libjpeg(draft / "shardkit" / "imaging")
        add_scripts(draft)
        try:
            shutil.copytree(draft, options.folder)
        except OSError as error:
            sys.exit(f"Cannot write {options.folder}: {error}")
    size = sum(file.stat().st_size for file in options.folder.rglob("*") if file.is_file())
    print(f"{options.folder}: {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
