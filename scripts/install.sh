#!/usr/bin/env bash
# Installs this checkout, with its C kernel, into .venv.  Usage: scripts/install.sh [EXTRA,...]
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

has_build_tools() {
    local include
    include=$("$python" -c 'import ensurepip, sysconfig; print(sysconfig.get_path("include"))') &&
        printf '#include <%s.h>\n' Python stdio jpeglib zlib | cc -E -I"$include" - >/dev/null
}

if ! has_build_tools 2>/dev/null; then
    as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    if command -v apt-get >/dev/null; then
        "${as_root[@]}" apt-get update
        "${as_root[@]}" apt-get install -y gcc libjpeg-dev zlib1g-dev python3-dev python3-venv
    elif command -v dnf >/dev/null; then
        "${as_root[@]}" dnf install -y gcc libjpeg-turbo-devel zlib-devel python3-devel
    elif command -v brew >/dev/null; then
        brew install jpeg-turbo
        export CFLAGS="-I$(brew --prefix)/include" LDFLAGS="-L$(brew --prefix)/lib"
    fi
fi

[ -x .venv/bin/python ] || "$python" -m venv .venv
[ -x .venv/bin/uv ] || .venv/bin/python -m pip install --quiet uv

# uv takes a fraction of pip's time. It reads no pip.conf, so it is told where pip would look, and
# to choose among those places as pip does.
constraints=tests/constraints.txt
while IFS="=" read -r key value; do
    value=${value//\'/} value=${value//\\n/ }
    case $key in
        *.index-url) export UV_INDEX_URL=${UV_INDEX_URL:-$value} ;;
        *.extra-index-url) export UV_EXTRA_INDEX_URL=${UV_EXTRA_INDEX_URL:-$value} ;;
        *.find-links) export UV_FIND_LINKS=${UV_FIND_LINKS:-$(echo $value | tr " " ,)} ;;
        *.constraint) constraints+=" $value" ;;
        *.cert) export SSL_CERT_FILE=${SSL_CERT_FILE:-$value} ;;
    esac
done < <(.venv/bin/python -m pip config list)
UV_CONSTRAINT=$constraints .venv/bin/uv pip install --quiet --python .venv/bin/python \
    --index-strategy unsafe-best-match --reinstall-package shardkit --editable ".${1:+[$1]}"
