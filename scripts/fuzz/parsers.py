"""Fuzz one parser, guided by coverage. Needs Linux, the test libraries and `pip install atheris`.

    python scripts/fuzz/parsers.py PARSER [-max_total_time=600] [FILE]

These forge a packed dataset, and read it: index, manifest, state, tar.
These change a file's bytes: annotations, array-member, arrays, classes, columns, config, recordio,
shard-table, source-tar, table, tfrecord, zip.

Other flags are libFuzzer's too. An input fails if it takes 20 s or 512 MiB of address space. It is
then saved in the current folder, and naming that file runs it again.
"""

import importlib
import os
import pkgutil
import resource
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import atheris

TESTS = Path(__file__).resolve().parents[2] / "tests"
SPARE_BYTES = 512 << 20
FOLDER = "SHARDKIT_FUZZ_FOLDER"


def fuzz(folder: Path, parser: str, flags: list[str]) -> None:
    sys.path.insert(0, str(TESTS))
    with atheris.instrument_imports(include=["shardkit"]):
        from support import file_targets, fuzz_targets

        from shardkit.sources import kinds

        for kind in pkgutil.iter_modules(kinds.__path__):  # or they load unseen
            importlib.import_module(f"shardkit.sources.kinds.{kind.name}")
    from support.servers import Front, files

    if parser in ("index", "manifest", "state", "tar"):
        run = getattr(fuzz_targets.Targets(folder, Front(files(folder)).url), parser)
        own = [f"-max_len={fuzz_targets.CHOICE_BYTES}", "-len_control=0"]
    elif parser in file_targets.TARGETS:
        target = file_targets.FileTarget(parser, folder / "files")
        run, own = target.run, ["-max_len=16384"]
        (corpus := folder / "corpus").mkdir()
        for number, data in enumerate(target.corpus):
            (corpus / str(number)).write_bytes(data)
            run(data)  # loads its libraries before memory is limited
        own += [str(corpus)] * all(flag.startswith("-") for flag in flags)
    else:
        sys.exit(__doc__)
    threading.stack_size(1 << 20)  # or a URL's threads would take most of the limit
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_BYTES,) * 2)
    atheris.Setup([sys.argv[0], "-timeout=20", "-print_final_stats=1", *own, *flags], run)
    atheris.Fuzz()


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if FOLDER in os.environ:
        fuzz(Path(os.environ[FOLDER]), sys.argv[1], sys.argv[2:])
    # In a child, as libFuzzer exits without cleaning up. Each malloc arena would reserve 64 MiB.
    with tempfile.TemporaryDirectory(prefix="shardkit-") as folder:
        environment = {**os.environ, FOLDER: folder, "MALLOC_ARENA_MAX": "2"}
        sys.exit(subprocess.call([sys.executable, *sys.argv], env=environment))


if __name__ == "__main__":
    main()
