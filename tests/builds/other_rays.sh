#!/usr/bin/env bash
# The tests that start Ray, on the oldest version that shardkit allows and on the newest release.
# Usage: tests/builds/other_rays.sh [REQUIREMENT...]
set -euo pipefail
cd "$(dirname "$0")/../.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# With the `default` extra, as on a cluster: it gives Ray more servers to start.
oldest=$(sed -n 's/^ *"ray>=\([0-9.]*\)".*/\1/p' pyproject.toml)
[ $# -gt 0 ] || set -- "ray[default]==$oldest" "ray[default]"

packages='import sysconfig; print(sysconfig.get_path("purelib"))'
for requirement; do
    # An environment in which that Ray hides the calling Python's, and all else is borrowed.
    python -m venv --clear --without-pip "$scratch"
    { python -c "$packages"; pwd; } >"$("$scratch/bin/python" -c "$packages")/borrowed.pth"
    "$scratch/bin/python" -m pip install --quiet --upgrade "$requirement"
    "$scratch/bin/python" -c 'import ray; print("Ray", ray.__version__)'

    # First the proof that it contacts nothing: some of the others run with the network in reach.
    "$scratch/bin/python" -m pytest --quiet tests/packing/test_ray.py -k loopback
    "$scratch/bin/python" -m pytest --quiet -m ray -k "not loopback"
done
