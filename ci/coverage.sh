#!/usr/bin/env bash
# Usage: ci/coverage.sh [pytest arguments]
# Runs the tests under coverage.py, in every worker and rank. Writes junit.xml, coverage.xml,
# htmlcov/ and paddle-coverage.{json,md}, also when tests fail, and exits as pytest did.
# If a worker's data is missing, it writes no coverage report and exits with 2.
# shellcheck source=ci/lib.sh
source "$(dirname "$0")/lib.sh"

use_venv
cd "$ROOT" || exit
# An earlier run's reports must not be mistaken for this run's.
rm -rf .coverage coverage.xml junit.xml htmlcov paddle-coverage.{json,md}
data_dir=$(mktemp -d)
trap 'rm -rf "$data_dir"' EXIT

status=0
# The legacy family is the one that Codecov reads tests' file names from.
AMPCHECK_ROOT=$ROOT COVERAGE_FILE=$data_dir/.coverage \
    python -m coverage run -m pytest -p coverage_guard --junitxml=junit.xml \
    -o junit_family=legacy "$@" || status=$?
python tools/coverage_report.py "$data_dir" || ((status > 1)) || status=2
exit "$status"
