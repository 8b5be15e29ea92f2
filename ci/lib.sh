# shellcheck shell=bash
# Sourced by the other scripts: where things are, and how missing ones are installed.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
VENV=${AMPCHECK_VENV:-$ROOT/.venv}
[[ $VENV == /* ]] || VENV=$PWD/$VENV

# The scripts and the ranks change folder, where a relative entry would not be found.
if [[ -n ${PYTHONPATH:-} ]]; then
    IFS=: read -ra folders <<<"$PYTHONPATH"
    PYTHONPATH=
    for folder in "${folders[@]}"; do
        [[ $folder == /* ]] || folder=$PWD/$folder
        PYTHONPATH+=${PYTHONPATH:+:}$folder
    done
fi

# Container images often set this. Every rank would then compile what it imports, for every case.
unset PYTHONDONTWRITEBYTECODE

say() { printf 'ci: %s\n' "$*" >&2; }
die() { say "$@"; exit 2; }
have() { command -v "$1" >/dev/null; }

# install_system_package WHAT DEBIAN_PACKAGE FEDORA_PACKAGE
# Installs it where that needs no password. Otherwise names the command, and fails.
install_system_package() {
    local what=$1 install sudo=()
    if have apt-get; then install=(apt-get install -y --no-install-recommends "$2")
    elif have dnf; then install=(dnf install -y "$3")
    elif have yum; then install=(yum install -y "$3")
    else
        say "$what is missing. Install it: the package is $2 on Debian and $3 on Fedora."
        return 1
    fi
    [[ $(id -u) == 0 ]] || sudo=(sudo -n)
    if "${sudo[@]}" true 2>/dev/null; then
        say "$what is missing: running ${install[*]}"
        # One dead package source fails the update, though the package may come from another.
        if have apt-get; then "${sudo[@]}" apt-get update -qq >&2 || true; fi
        "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive "${install[@]}" >/dev/null && return
    fi
    say "$what is missing, and could not be installed. Run: sudo ${install[*]}"
    return 1
}

# CPU ranks compile their half-precision kernels.
ensure_compiler() {
    local compiler
    read -ra compiler <<<"${CXX:-g++}"
    if ! have "${compiler[0]}"; then
        [[ -z ${CXX:-} ]] || die "CXX=$CXX is not a command. Correct it, or unset it to use g++."
        install_system_package "g++" g++ gcc-c++ || return
    fi
    "${compiler[@]}" -E -x c++ - <<<'#include <ffi.h>' &>/dev/null ||
        install_system_package "libffi's header ffi.h" libffi-dev libffi-devel
}

# It only saves time, so it is installed where the machine is made for the job: in CI, or as root.
offer_tcmalloc() {
    [[ -n ${CI:-} || $(id -u) == 0 ]] && have grep || return 0
    grep -qsF libtcmalloc_minimal.so.4 /etc/ld.so.cache ||
        install_system_package "tcmalloc (optional)" libtcmalloc-minimal4 gperftools-libs || true
}

# Makes sure that the environment is complete and current, and puts it on PATH.
use_venv() {
    "$ROOT/ci/setup.sh"
    PATH=$VENV/bin:$PATH
}

# For scripts that run after the tests: they install only where nothing has been installed yet.
run_tool() {
    [[ -x $VENV/bin/codecovcli ]] || "$ROOT/ci/setup.sh"
    "$VENV/bin/python" "$ROOT/tools/$1" "${@:2}"
}
