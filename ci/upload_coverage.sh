#!/usr/bin/env bash
# Usage: ci/upload_coverage.sh [options] [coverage.xml]
# Uploads coverage.xml, and the junit.xml beside it, to Codecov. See --help.
# shellcheck source=ci/lib.sh
source "$(dirname "$0")/lib.sh"

run_tool upload_coverage.py "$@"
