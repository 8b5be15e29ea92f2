#!/usr/bin/env bash
# Usage: ci/lint.sh [ruff] [mypy] [imports] [shellcheck] [actionlint] [codecov]
# Runs the named linters, or all of them, and fails if any has a complaint.
# shellcheck source=ci/lib.sh
source "$(dirname "$0")/lib.sh"

# The makers of these two publish no Python package.
ensure_program() {
    have "$1" && return
    if have micromamba; then
        say "$1 is missing: installing it from conda-forge"
        micromamba create -qy -p "$VENV/linters" -c conda-forge actionlint shellcheck >&2
    elif [[ $1 == shellcheck ]]; then
        install_system_package shellcheck shellcheck ShellCheck
    elif have go; then
        say "actionlint is missing: building it with Go"
        GOBIN=$VENV/linters/bin go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
    else
        say "actionlint is missing. Run: conda install -c conda-forge actionlint"
        return 1
    fi
}

lint() {
    case $1 in
    ruff) ruff check && ruff format --check ;;
    mypy) mypy ;;
    imports) lint-imports ;;
    shellcheck) ensure_program shellcheck && shellcheck -x ci/*.sh .ci/run ;;
    actionlint) ensure_program actionlint && actionlint .github/workflows/*.yml ;;
    codecov) check-jsonschema --schemafile tools/codecov.schema.yml codecov.yml ;;
    *) die "there is no linter $1. Choose from: ${LINTERS[*]}" ;;
    esac
}

LINTERS=(ruff mypy imports shellcheck actionlint codecov)
use_venv
PATH=$PATH:$VENV/linters/bin
cd "$ROOT" || exit
(($#)) || set -- "${LINTERS[@]}"
failed=()
for linter in "$@"; do
    say "$linter"
    lint "$linter" || failed+=("$linter")
done
if ((${#failed[@]})); then
    say "failed: ${failed[*]}"
    exit 1
fi
