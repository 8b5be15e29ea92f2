#!/usr/bin/env bash
# Usage: ci/coverage_gate.sh [options] [coverage.xml]
# Checks project and patch coverage against codecov.yml, without Codecov. See --help.
# shellcheck source=ci/lib.sh
source "$(dirname "$0")/lib.sh"

run_tool coverage_gate.py "$@"
