#!/usr/bin/env bash
# Usage: ci/example.sh PROJECT [pytest arguments]
# Runs the tests in examples/PROJECT in an environment of their own, since they need old libraries.
# shellcheck source=ci/lib.sh
source "$(dirname "$0")/lib.sh"

PROJECT=${1:-}
EXAMPLE=$ROOT/examples/$PROJECT
[[ -f $EXAMPLE/requirements.txt ]] ||
    die "name a folder of examples/ that has a requirements.txt, as in: ci/example.sh paddlenlp"
shift
VENV=${AMPCHECK_EXAMPLE_VENV:-$ROOT/.venv-$PROJECT}
[[ $VENV == /* ]] || VENV=$PWD/$VENV

make_venv() {
    local python=${PYTHON:-python3}
    "$python" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))' ||
        die "$PROJECT's NumPy needs Python 3.10 to 3.12, and $python is not one." \
            "Name one: PYTHON=python3.11 ci/example.sh $PROJECT"
    say "making $VENV with $python"
    "$python" -m venv "$VENV" ||
        die "cannot make $VENV. Set AMPCHECK_EXAMPLE_VENV to a folder that you can write."
}

fill_venv() {
    local key stamp=$VENV/ampcheck-example.stamp
    key=$(cat - "$EXAMPLE/requirements.txt" "$ROOT/pyproject.toml" <<<"$ROOT" | cksum)
    [[ -f $stamp && $(<"$stamp") == "$key" ]] && return
    say "installing $PROJECT and ampcheck into $VENV"
    "$VENV/bin/python" -m pip install -q -r "$EXAMPLE/requirements.txt" -e "$ROOT" >&2 ||
        die "cannot install $EXAMPLE/requirements.txt: see pip's message above."
    printf '%s\n' "$key" >"$stamp"
}

ensure_compiler || exit 2
[[ -x $VENV/bin/pip ]] || make_venv
fill_venv
cd "$EXAMPLE" || exit
exec "$VENV/bin/python" -m pytest "$@"
