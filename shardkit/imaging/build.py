"""Builds the C kernel, for setuptools. A build that fails leaves its cause for native.py to show.

The kernel is optional, so the install succeeds all the same, and pip hides the compiler's output.
"""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from setuptools import Extension
from setuptools.command.build_ext import build_ext


class BuildKernel(build_ext):
    cause = ""

    def run(self) -> None:
        super().run()
        built = Path(self.get_ext_fullpath(self.extensions[0].name))
        log = built.with_name("_kernel.log")
        # What earlier builds left. Python would prefer a kernel that is named for its version.
        for path in built.parent.glob("_kernel.*"):
            if path.suffix in (".so", ".log") and (path != built or self.cause):
                path.unlink()
        if self.cause:
            log.parent.mkdir(parents=True, exist_ok=True)
            log.write_text(f"its build failed: {self.cause}")

    def build_extension(self, extension: Extension) -> None:
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            try:
                with _errors_to(output):
                    super().build_extension(extension)
            except Exception as error:
                output.seek(0)
                first = re.search(r".*(error:|cannot find|undefined reference).*", output.read())
                if extension is self.extensions[0]:
                    self.cause = first[0].strip() if first else str(error)
                raise
            finally:
                output.seek(0)
                sys.stderr.write(output.read())


@contextlib.contextmanager
def _errors_to(file: IO[str]) -> Iterator[None]:
    """Child processes' too."""
    original = os.dup(2)
    os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)
