#!/usr/bin/env bash
# Installs shardkit outside the checkout in each way that users do, and has it pack and read.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
python -m venv venv
pip() { venv/bin/python -m pip --quiet "$@"; }
check() { timeout 300 venv/bin/python "$checkout/tests/builds/pack_and_read.py" "$@"; }

echo "From a wheel, built from the source distribution"
python -m build --outdir dist "$checkout" >build.log 2>&1 || { cat build.log; exit 1; }
pip install --no-compile dist/*.whl
check --kernel --workers 2

if [ "$(uname)" = Linux ]; then
    echo "Its GPU kernels, with the torch and NVRTC of the calling Python"
    packages='import sysconfig; print(sysconfig.get_path("purelib"))'
    borrowed=$(venv/bin/python -c "$packages")/borrowed.pth
    python -c "$packages" >"$borrowed"
    timeout 300 venv/bin/python "$checkout/tests/builds/gpu_path.py"
    rm "$borrowed"
fi

echo "From a git URL"
pip install --force-reinstall --no-deps "git+file://$checkout"
check --kernel

echo "Without a compiler or turbojpeg"
pip uninstall --yes turbojpeg
CC=false pip install --force-reinstall --no-deps --no-cache-dir dist/*.tar.gz
check

if [ "$(uname -m)" = x86_64 ]; then
    echo "The same, with pillow-simd in Pillow's place"
    pip uninstall --yes pillow
    pip install pillow-simd
    venv/bin/python -c "import PIL; assert '.post' in PIL.__version__"
    check
fi
