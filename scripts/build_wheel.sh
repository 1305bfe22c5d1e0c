#!/usr/bin/env bash
# Builds the source distribution, and from it the Linux wheel for this kind of processor, with
# libjpeg-turbo inside. It serves every Python from 3.11.  Usage: scripts/build_wheel.sh [FOLDER]
# It needs what scripts/install.sh installs. The wheel's name says the oldest glibc that it runs on.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
folder=${1:-$checkout/dist}
fail() { echo "$*" >&2 && exit 1; }
[ "$(uname)" = Linux ] || fail "This script is for Linux. Elsewhere, run cibuildwheel."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"${PYTHON:-python3}" -m venv "$scratch/tools"
export PATH="$scratch/tools/bin:$PATH"
pip --quiet install abi3audit auditwheel build patchelf

log=$scratch/build.log
export LDSHARED="${CC:-cc} -shared -s"  # Python's own command may name folders of this machine
pyproject-build --outdir "$scratch/built" "$checkout" >"$log" 2>&1 || fail "$(cat "$log")"

# The build succeeds without them, as they are optional.
contents=$(python -m zipfile --list "$scratch"/built/*.whl)
for extension in shardkit/{imaging/_kernel,storage/_pieces}.abi3.so; do
    [[ $contents = *"$extension"* ]] ||
        fail "$(grep -E 'error:|failed:|cannot find' "$log")"$'\n'"The wheel lacks $extension."
done

auditwheel repair --wheel-dir "$scratch/repaired" "$scratch"/built/*.whl
abi3audit --strict --summary "$scratch"/repaired/*-cp311-abi3-*.whl
mkdir -p "$folder"
cp -v "$scratch"/built/*.tar.gz "$scratch"/repaired/*.whl "$folder"
