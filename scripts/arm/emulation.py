"""Builds the kernel for Arm, records calls of the kernel here, and makes them again under qemu."""

import contextlib
import marshal
import shlex
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from shardkit.imaging.native import kernel

ROOT = Path(__file__).resolve().parents[2]
ARM_ROOT = ROOT / "build" / "arm64"
COMPILER = "aarch64-linux-gnu-gcc"
PORTABLE, NEON = 0, 1

Call = tuple[str, tuple[Any, ...]]


def build(folder: Path, compiler: str = COMPILER) -> Path:
    """As an install does, but without the GPU's stand-in, which is slow to build."""
    if not ARM_ROOT.exists():
        sys.exit("The tools for Arm are missing. Run scripts/arm/install.sh.")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    module = project["tool"]["setuptools"]["ext-modules"][0]
    (headers,) = ARM_ROOT.glob("usr/include/python3.*")
    command = [*shlex.split(compiler), f"--sysroot={ARM_ROOT}", f"-I{headers}"]
    command += ["-fPIC", "-fwrapv", "-Wall", "-Werror", *module["extra-compile-args"]]
    sources = [Path(name) for name in module["sources"] if Path(name).stem != "emulate"]
    objects = [folder / f"{source.stem}.o" for source in sources]
    for source, made in zip(sources, objects, strict=True):
        subprocess.run([*command, "-c", source, "-o", made], cwd=ROOT, check=True)
    libraries = [f"-l{name}" for name in module["libraries"]]
    built = folder / "_kernel.so"
    subprocess.run([*command, "-shared", *objects, *libraries, "-o", built], check=True)
    return built


def _frozen(value: Any) -> Any:
    if isinstance(value, np.ndarray | memoryview | bytearray):
        return [bytes(value.tobytes() if isinstance(value, np.ndarray) else value)]
    if isinstance(value, tuple):
        return tuple(map(_frozen, value))
    return value.item() if isinstance(value, np.generic) else value


@contextlib.contextmanager
def recording() -> Iterator[list[Call]]:
    """The calls that this process makes of the kernel meanwhile. Close any reader in time."""
    calls: list[Call] = []

    def recorded(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            calls.append((function.__name__, _frozen(arguments)))
            return function(*arguments)

        return call

    def new_queue(real: type = kernel.Queue) -> Any:
        queue = real()
        return mock.Mock(wraps=queue, submit=recorded(queue.submit))

    functions = {
        name: recorded(value) for name, value in vars(kernel).items() if type(value) is type(len)
    }
    with mock.patch.multiple(kernel, Queue=new_queue, **functions):
        yield calls


def arm_python(*qemu_options: str) -> list[str]:
    """On the oldest kind of processor that the build is meant for."""
    qemu = ["qemu-aarch64", "-cpu", "cortex-a53", "-L", str(ARM_ROOT), *qemu_options]
    return [*qemu, str(ARM_ROOT / "usr/bin/python3")]


def replay(
    calls: list[Call], python: Sequence[str], built: Path, level: int, *maps: Path
) -> list[str]:
    """What each call gives."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(marshal.dumps(calls))
        file.flush()
        script = Path(__file__).with_name("replay.py")
        command = [*python, "-IS", script, built, file.name, str(level), *maps]
        return subprocess.check_output(command, text=True, timeout=600).splitlines()
