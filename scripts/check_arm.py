"""Build the C kernel for Arm, and see under qemu that it gives the same bytes as this machine's.

scripts/arm/install.sh
python scripts/check_arm.py [--compiler "clang --target=aarch64-linux-gnu"]
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

import kernel_work
from arm import emulation

from shardkit.imaging.native import kernel


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--compiler", default=emulation.COMPILER)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        built = emulation.build(Path(folder), options.compiler)
        with emulation.recording() as calls:
            kernel_work.digest()
        if not {"crc32", "submit", "resize_jpeg", "run_programs"} <= {name for name, _ in calls}:
            sys.exit("Some of the kernel's work was not recorded.")
        expected = emulation.replay(
            calls, [sys.executable], Path(kernel.__file__), kernel.set_simd(2)
        )
        failed = False
        for title, level in (("portable C", emulation.PORTABLE), ("NEON", emulation.NEON)):
            found = emulation.replay(calls, emulation.arm_python(), built, level)
            results = zip(calls, found, expected, strict=True)
            wrong = Counter(name for (name, _), theirs, ours in results if theirs != ours)
            told = f"{dict(wrong)} give other" if wrong else "all give the same"
            print(f"Arm, {title}: of {len(calls)} calls, {told} bytes.")
            failed |= bool(wrong)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
