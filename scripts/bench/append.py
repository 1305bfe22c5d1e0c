"""What `pack --append` costs on a folder that has grown by 1%, beside packing it anew.

    python scripts/bench/append.py IMAGES [--files 5000]

IMAGES is any folder of images, which are repeated as links. The new ones are made up, as an append
leaves out copies. Everything runs in this process, and the figures are its CPU time.
"""

import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import argument_parser
from repeat import repeat_images
from synthetic import write_class_folder

from shardkit import pack
from shardkit.packing.sifting import FINGERPRINTS_NAME


def seconds(source: Path, dest: Path, **options: Any) -> float:
    started = time.process_time()
    pack(source, dest, workers=0, **options)
    return time.process_time() - started


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--files", type=int, default=5000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source, dest, bare = (Path(scratch, name) for name in ("source", "dest", "bare"))
        repeat_images(args.images, source, args.files)
        times = {"the first pack": seconds(source, dest)}
        shutil.copytree(dest, bare, ignore=lambda *_: [FINGERPRINTS_NAME])
        write_class_folder(source / "new", classes=1, per_class=args.files // 100)
        times["an append"] = seconds(source, dest, append=True)
        times["one without fingerprints"] = seconds(source, bare, append=True)
    for name, taken in times.items():
        print(f"{name:<26}{taken:>6.1f} s{taken / times['the first pack']:>6.0%}")


if __name__ == "__main__":
    main()
