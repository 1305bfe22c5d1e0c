#!/usr/bin/env bash
# Installs everything that the tests need, and runs them all.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh test
export PATH="$PWD/.venv/bin:$PATH"

tests/builds/sanitizers.sh &
tests/builds/installs.sh
wait $!
pytest --numprocesses 2 --dist loadfile --quiet
