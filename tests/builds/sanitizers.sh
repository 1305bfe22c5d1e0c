#!/usr/bin/env bash
# The C code's tests, on a build with AddressSanitizer and UndefinedBehaviorSanitizer (GCC, Linux).
set -euo pipefail
cd "$(dirname "$0")/../.."
if [ "$(uname)" != Linux ]; then
    echo "Skipping the sanitizers, which this script sets up on Linux only."
    exit
fi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cp -r shardkit tests pyproject.toml "$scratch"
cd "$scratch"
rm -f shardkit/*/*.so
build() {
    gcc -shared -fPIC -g -O1 -Wall -Werror -ffp-contract=off -fno-strict-aliasing \
        -fsanitize=address,undefined -fno-sanitize-recover=all \
        -I"$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')" "$@"
}
build shardkit/imaging/kernel/*.c -ljpeg -lz -lm -o shardkit/imaging/_kernel.so
build shardkit/storage/pieces.c -o shardkit/storage/_pieces.so

# Python itself is not instrumented, and never frees some of its memory.
export LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so.6)"
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 PYTHONMALLOC=malloc
python -c "from shardkit.imaging import _kernel as k; assert k.__file__.endswith('/_kernel.so')"
python -c "from shardkit.storage import _pieces as p; assert p.__file__.endswith('/_pieces.so')"
timeout 600 python -m pytest --quiet --capture=sys tests/imaging/test_kernel.py tests/imaging/cuda/test_kernels.py \
    tests/imaging/augment/test_run.py tests/imaging/test_planes.py tests/packing/test_kept_jpegs.py \
    tests/reading/test_scattered.py::test_{damage_is_named,many_pieces_straight_from_the_disk_also_after_a_fork,pieces_are_checked}
