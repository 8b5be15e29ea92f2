#!/usr/bin/env bash
# Usage: ci/paddlenlp.sh [pytest arguments]
# Tests PaddleNLP's Llama in an environment of its own, since PaddleNLP needs old libraries.
# shellcheck source=ci/lib.sh
source "$(dirname "$0")/lib.sh"

EXAMPLE=$ROOT/examples/paddlenlp
VENV=${AMPCHECK_PADDLENLP_VENV:-$ROOT/.venv-paddlenlp}
[[ $VENV == /* ]] || VENV=$PWD/$VENV

make_venv() {
    local python=${PYTHON:-python3}
    "$python" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))' ||
        die "PaddleNLP's NumPy needs Python 3.10 to 3.12, and $python is not one." \
            "Name one: PYTHON=python3.11 ci/paddlenlp.sh"
    say "making $VENV with $python"
    "$python" -m venv "$VENV" ||
        die "cannot make $VENV. Set AMPCHECK_PADDLENLP_VENV to a folder that you can write."
}

fill_venv() {
    local key stamp=$VENV/ampcheck-paddlenlp.stamp
    key=$(cat - "$EXAMPLE/requirements.txt" "$ROOT/pyproject.toml" <<<"$ROOT" | cksum)
    [[ -f $stamp && $(<"$stamp") == "$key" ]] && return
    say "installing PaddleNLP and ampcheck into $VENV"
    "$VENV/bin/python" -m pip install -q --no-compile -r "$EXAMPLE/requirements.txt" -e "$ROOT" >&2 ||
        die "cannot install $EXAMPLE/requirements.txt: see pip's message above."
    printf '%s\n' "$key" >"$stamp"
}

ensure_compiler || exit 2
[[ -x $VENV/bin/pip ]] || make_venv
fill_venv
cd "$EXAMPLE" || exit
exec "$VENV/bin/python" -m pytest "$@"
