#!/usr/bin/env bash
# Makes .venv and installs all that the tests need. Quick when nothing has changed.
# shellcheck source=ci/lib.sh
source "$(dirname "$0")/lib.sh"

# Prints the best Python: one that already has Paddle, then one that Paddle has wheels for.
find_python() {
    local condition python candidates=(python3 python python3.{13,12,11,10})
    [[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
    for condition in 'getattr(find_spec("paddle"), "origin", None)' 'version < (3, 14)' True; do
        for python in "${candidates[@]}"; do
            if "$python" -c "from importlib.util import find_spec
from sys import exit, version_info as version
exit(not (version >= (3, 10) and $condition))" &>/dev/null; then
                printf '%s\n' "$python"
                return
            fi
        done
    done
    return 1
}

make_venv() {
    local python version
    [[ -n ${PYTHON:-} ]] || have python3 || have python ||
        install_system_package Python python3 python3 || exit 2
    python=$(find_python) ||
        die "found no Python 3.10 or later${PYTHON:+ at PYTHON=$PYTHON}." \
            "Install one, and name it: PYTHON=python3.12 ci/test.sh"
    if ! "$python" -c 'import ensurepip, venv' 2>/dev/null; then
        version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
        install_system_package "Python's venv module" "python$version-venv" "python$version" ||
            exit 2
    fi
    say "making $VENV with $python"
    "$python" -m venv --without-pip "$VENV" ||
        die "cannot make $VENV. Set AMPCHECK_VENV to a folder that you can write."
}

# Two runs in one checkout take turns.
exec 9<"$ROOT/ci/setup.sh"
if have flock; then flock 9; fi

# Only CPU ranks need the compiler.
ensure_compiler || nvidia-smi &>/dev/null || exit 2
if [[ ! -e $VENV/pyvenv.cfg ]]; then
    offer_tcmalloc
    make_venv
fi
[[ -x $VENV/bin/python ]] || die "the Python that made $VENV is gone. Remove that folder."
"$VENV/bin/python" "$ROOT/ci/fill_venv.py"
