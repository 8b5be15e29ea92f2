#!/usr/bin/env bash
# Usage: ci/test.sh [pytest arguments]
# Installs what is missing, then runs pytest in the repository's root.
# shellcheck source=ci/lib.sh
source "$(dirname "$0")/lib.sh"

use_venv
cd "$ROOT" || exit
exec python -m pytest "$@"
