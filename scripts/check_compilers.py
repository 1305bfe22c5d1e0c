"""Build the C kernel with each of many compilers, and see that all give the same bytes.

    python scripts/check_compilers.py [--into FOLDER] [gcc=9 gcc=11.2 clang ...]

It needs Linux on x86-64, micromamba, and shardkit's own dependencies. The compilers and libraries
come from conda-forge, and take some 500 MB each in FOLDER.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COMPILERS = ["gcc=9", "gcc=10", "gcc=11.2", "gcc=12", "gcc=13", "gcc=14", "clang"]


def install(folder: Path, *packages: str) -> Path:
    if not folder.exists():
        create = ["micromamba", "create", "-qy", "-c", "conda-forge", "-p", str(folder)]
        subprocess.run([*create, *packages], check=True)
    return folder


def compiler_in(folder: Path, name: str) -> Path:
    folder /= name.replace("=", "-")
    if name.startswith("gcc"):
        package = name.replace("gcc", "gcc_impl_linux-64")
        return install(folder, package) / "bin" / "x86_64-conda-linux-gnu-gcc"
    return install(folder, name, "gcc_impl_linux-64") / "bin" / "clang"


def digests(compiler: Path, libraries: Path) -> list[str]:
    """One for each instruction set. A warning, as of a kernel that is not used, is a failure."""
    with tempfile.TemporaryDirectory() as copy:
        ignored = shutil.ignore_patterns("*.so")
        shutil.copytree(ROOT / "shardkit", Path(copy, "shardkit"), ignore=ignored)
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, copy)
        environment = os.environ | {
            "CC": str(compiler),
            "LDSHARED": f"{compiler} -shared -L{libraries}/lib -Wl,-rpath,{libraries}/lib",
            "CPPFLAGS": f"-I{libraries}/include",
            "PYTHONPATH": copy,
        }
        build = ["-c", "import setuptools; setuptools.setup()", "build_ext", "--inplace"]
        for arguments in (build, [str(ROOT / "scripts/kernel_work.py")]):
            command = [sys.executable, *arguments]
            done = subprocess.run(
                command, cwd=copy, env=environment, capture_output=True, text=True
            )
            log = Path(copy, "shardkit/imaging/_kernel.log")
            if done.returncode or log.exists():
                return [f"FAILED: {log.read_text() if log.exists() else done.stderr[-400:]}"]
        return done.stdout.split()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("compilers", nargs="*", default=COMPILERS)
    parser.add_argument("--into", type=Path, default=ROOT / "build" / "compilers")
    options = parser.parse_args()
    folder = options.into.resolve()
    libraries = install(folder / "libraries", "libjpeg-turbo", "zlib")
    found = set()
    for name in options.compilers:
        results = digests(compiler_in(folder, name), libraries)
        print(f"{name:10}", *results, flush=True)
        found.update(results)
    same = len(found) == 1 and not found.pop().startswith("FAILED")
    print("All give the same bytes." if same else "They do not all give the same bytes.")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
