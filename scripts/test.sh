#!/usr/bin/env bash
# Installs everything that the tests need, and runs them.  Usage: scripts/test.sh [--quick | --slow]
# CONTRIBUTING.md says what each flag runs.
set -euo pipefail
cd "$(dirname "$0")/.."
case "$*" in
    "" | --quick | --slow) ;;
    *) echo "Usage: scripts/test.sh [--quick | --slow]" >&2 && exit 2 ;;
esac
[ "$*" = --quick ] && [ -x .venv/bin/pytest ] || [ "${SKIP_INSTALL:-}" ] || scripts/install.sh test
export PATH="$PWD/.venv/bin:$PATH"
unset PYTHONDONTWRITEBYTECODE  # the tests start Python hundreds of times
pytest=(pytest --numprocesses 2 --dist loadfile --quiet)

if [ "$*" = --quick ]; then
    exec "${pytest[@]}" -m "not (fuzz or lengthy or ray or slow)" \
        --ignore=tests/{bench,interop,storage,training,imaging/augment,imaging/cuda,reading/cuda}
fi

tests/builds/sanitizers.sh &
failed=0
[ "$*" = --slow ] || pytest+=(-m "not slow")
"${pytest[@]}" || failed=1
wait $! || { echo "The sanitizers' tests failed." >&2 && failed=1; }
[ $failed = 0 ]

if [ "$*" = --slow ]; then
    tests/builds/installs.sh
    tests/builds/other_rays.sh
    python scripts/fuzz/soak.py --seconds 120
fi
