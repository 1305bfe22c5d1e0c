"""Makes recorded calls of a kernel, and prints a checksum of what each one gave.

    python -IS replay.py KERNEL.so CALLS LEVEL [MAPS]

MAPS gets the addresses of the loaded files. It imports next to nothing, so that it runs in
a bare Python under an emulator.
"""

import marshal
import posix
import sys
import zlib
from importlib.machinery import ExtensionFileLoader, ModuleSpec


def thawed(value: object, buffers: list[bytearray]) -> object:
    """A list holds the contents of an array, which the call may write."""
    if isinstance(value, list):
        buffers.append(bytearray(value[0]))
        return buffers[-1]
    return tuple(thawed(each, buffers) for each in value) if isinstance(value, tuple) else value


def submit(*arguments: object) -> object:
    queue = kernel.Queue()
    job = queue.submit(*arguments)
    queue.work(False)
    return job.failure()


path, calls, level, *maps = sys.argv[1:]
sys.setdlopenflags(posix.RTLD_LAZY)  # the build may lack what no call reaches
loader = ExtensionFileLoader("_kernel", path)
loader.exec_module(kernel := loader.create_module(ModuleSpec("_kernel", loader, origin=path)))
if kernel.set_simd(int(level)) != int(level):
    sys.exit(f"The kernel has no instruction set {level}.")
if maps:
    with open("/proc/self/maps") as original, open(maps[0], "w") as copy:
        copy.write(original.read())
with open(calls, "rb") as file:
    for name, frozen in marshal.loads(file.read()):
        buffers: list[bytearray] = []
        function, arguments = getattr(kernel, name, submit), thawed(frozen, buffers)
        posix.sched_yield()  # count.c reports at this system call
        result = function(*arguments)
        posix.sched_yield()
        print(zlib.crc32(repr(result).encode()), *map(zlib.crc32, buffers))
