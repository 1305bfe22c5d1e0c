#!/usr/bin/env bash
# Fuzzes the CPU decoder, or the GPU decoder built for the host, under sanitizers.
# Needs clang with libFuzzer, on x86-64.
# Usage: scripts/fuzz/kernel.sh [SECONDS] [cpu|gpu]. A finding is saved in the current folder.
set -euo pipefail
kernel=$(dirname "$0")/../../shardkit/imaging/kernel
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

clang -g -O1 -ffp-contract=off -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
    -fno-strict-aliasing -DPIECE_BITS=256 -DLEAST_PAIRED=700 \
    "$(dirname "$0")/${2:-cpu}.c" $(ls "$kernel"/*.c | grep -v module.c) \
    -ljpeg -lz -lm -o "$scratch/fuzzer"

mkdir "$scratch/corpus"
root=$(dirname "$0")/../..
PYTHONPATH=$root:$root/scripts/bench:$root/tests python - "$scratch/corpus" <<'PYTHON'
import io, itertools, random, sys
import numpy
from PIL import Image
from shardkit.format.png import bare_png
from support.jpeg_writer import write_jpeg
from synthetic import photograph

layouts = [{}, {"restart_marker_rows": 1}, {"progressive": True}]
layouts += [{"restart_marker_blocks": mcus} for mcus in (1, 2, 4)]
kinds = [("PNG", {})] + [
    ("JPEG", {**layout, "subsampling": subsampling, "optimize": optimize})
    for layout, subsampling, optimize in itertools.product(layouts, range(3), (False, True))
]
samplings = [[(1, 2), (1, 1), (1, 1)], [(4, 2), (1, 1), (1, 1)], [(1, 1), (3, 1), (1, 1)], [(2, 2), (2, 1), (1, 2)]]
files = []
for size in [(1, 1), (17, 9), (70, 50), (40, 90)]:
    for mode, (format, options) in itertools.product(["RGB", "L"], kinds):
        image = Image.open(io.BytesIO(photograph(*size, len(files)))).convert(mode)
        image.save(encoded := io.BytesIO(), format, **options)
        files.append((size, encoded.getvalue()))
    files += [(size, bare_png(numpy.asarray(image.convert("RGB")) ^ numpy.uint8([0, 85, 170])))] * 8
    for sampling, interval in itertools.product(samplings, (0, 2)):
        files.append((size, write_jpeg(*size, sampling, len(files), interval, fill=interval)))
for number, ((width, height), data) in enumerate(files):
    with open(f"{sys.argv[1]}/{number}", "wb") as file:
        file.write(bytes([width - 1, height - 1]) + random.Random(number).randbytes(14) + data)
PYTHON
"$scratch/fuzzer" "$scratch/corpus" -max_total_time="${1:-600}" -timeout=10 -malloc_limit_mb=64 -verbosity=0 -print_final_stats=1
