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

# The newest Python of another version, from PATH, pyenv or uv. Ray has no wheels beyond these.
another_python() {
    local report='import ensurepip, sys; print(sys.version_info.minor, sys.executable)' python
    local own=$(python -c 'import sys; print(sys.version_info.minor)')
    for python in python3.1{1..4} "${PYENV_ROOT:-$HOME/.pyenv}"/versions/*/bin/python3.1{1..4} \
        "${UV_PYTHON_INSTALL_DIR:-$HOME/.local/share/uv/python}"/*/bin/python3.1{1..4}; do
        "$python" -c "$report" 2>/dev/null || true
    done | grep -v "^$own " | sort -n | tail -1 | cut -d' ' -f2-
}

# With nothing on PATH but the environment's own commands, so with no compiler.
run_readme() {
    local alone=(timeout 600 env -u PYTHONPATH -u LD_LIBRARY_PATH "PATH=$scratch/$1/bin" python)
    echo "The README from the wheel alone, on $("${alone[@]}" --version)"
    "${alone[@]}" -m pip --quiet install --no-compile --only-binary :all: dist/*.whl
    "${alone[@]}" "$checkout/tests/builds/readme.py"
    "${alone[@]}" "$checkout/tests/builds/pack_and_read.py" --kernel --workers 2
}

if [ "$(uname)" != Linux ]; then
    echo "From a wheel, built from the source distribution"
    python -m build --outdir dist "$checkout" >build.log 2>&1 || { cat build.log; exit 1; }
    pip install --no-compile dist/*.whl
    check --kernel --workers 2
else
    other=$(another_python) || { echo "This needs a second Python, 3.11 to 3.14." >&2 && exit 1; }
    "$other" -m venv other
    PYTHON=python "$checkout/scripts/build_wheel.sh" dist
    run_readme other
    run_readme venv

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
