"""Compiles the kernels with NVRTC, and keeps the result on disk."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from shardkit.errors import ShardkitError
from shardkit.storage.cache import cache_folder
from shardkit.storage.permissions import private_folder

_IMAGING = Path(__file__).parents[1]
_KERNELS = _IMAGING / "cuda" / "kernels"
_ENTRY = b'#include "kernels.cu"\n'
_DIGEST_SIZE = hashlib.sha256().digest_size


def device_code(capability: int) -> bytes:
    """What the driver loads on a device of this compute capability, such as 90."""
    options = [architecture_option(capability)]
    sources = sorted([*_IMAGING.glob("kernel/*.h"), *_KERNELS.iterdir()])
    inputs = options, checked(nvrtc.nvrtcVersion()), [source.read_bytes() for source in sources]
    name = hashlib.sha256(repr(inputs).encode() + Path(__file__).read_bytes()).hexdigest()
    with contextlib.suppress(OSError):
        path = cache_folder() / "kernels" / name
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_SIZE:]).digest() == stored[:_DIGEST_SIZE]:
            return stored[_DIGEST_SIZE:]
    code, _ = compile_source(_ENTRY, options)
    with contextlib.suppress(OSError):  # a read-only home costs a compilation at each start
        path = private_folder(cache_folder() / "kernels") / name
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, path)  # all ranks may be writing it
    return code


def architecture_option(capability: int) -> str:
    """Machine code if NVRTC knows the device; else PTX, which a newer device's driver compiles."""
    (known,) = checked(nvrtc.nvrtcGetSupportedArchs())
    if capability in known:
        return f"--gpu-architecture=sm_{capability}"
    if capability < min(known):
        major, minor = checked(nvrtc.nvrtcVersion())
        raise ShardkitError(
            f"this GPU is sm_{capability}, and NVRTC {major}.{minor} starts at sm_{min(known)}: "
            "use a build of PyTorch for CUDA 12"
        )
    return f"--gpu-architecture=compute_{max(each for each in known if each < capability)}"


def compile_source(source: bytes, options: list[str]) -> tuple[bytes, str]:
    """Machine code or PTX, as the options ask, and the compiler's log."""
    options = [*options, "--fmad=false", f"--include-path={_KERNELS}"]  # see weights.h
    (program,) = checked(nvrtc.nvrtcCreateProgram(source, b"shardkit.cu", 0, [], []))

    def output(size: Any, get: Any) -> bytes:
        buffer = bytearray(*checked(size(program)))
        if buffer:
            checked(get(program, buffer))
        return bytes(buffer)

    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(os.fsencode, options)])
        log = output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        text = log.rstrip(b"\0").decode(errors="replace")
        if failed:
            raise ShardkitError(f"NVRTC cannot compile the kernels ({failed.name}): {text}")
        machine_code = output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return machine_code or output(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), text
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def checked(answer: tuple[Any, ...]) -> tuple[Any, ...]:
    """The results of a call to cuda.bindings, which puts a status before them."""
    if answer[0]:
        raise ShardkitError(f"CUDA reports {answer[0].name}")
    return answer[1:]
