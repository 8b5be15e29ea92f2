#!/usr/bin/env bash
# Usage: ci/report.sh [FOLDER...]
# Writes amp-results/summary.md and amp-results/report.html, and adds the run to amp-history/.
# The shards in or below the folders are merged first: each has .coverage, junit.xml, amp-results/.
# Fails if a case failed, a shard is missing or no case ran.
# shellcheck source=ci/lib.sh
source "$(dirname "$0")/lib.sh"

use_venv
shards=() options=() status=0
for folder in "$@"; do
    [[ -d $folder ]] || die "there is no folder $folder: did the shards run?"
    shards+=("$(realpath "$folder")")
done
cd "$ROOT" || exit

if ((${#shards[@]})); then
    # An earlier run's reports must not be mistaken for those of these shards.
    rm -rf coverage.xml htmlcov paddle-coverage.{json,md}
    python tools/coverage_report.py "${shards[@]}" || status=$?
fi
[[ ! -f coverage.xml ]] || options+=(--coverage coverage.xml)
[[ ! -f paddle-coverage.json ]] || options+=(--paddle-coverage paddle-coverage.json)
[[ ! -f fault-score.json ]] || options+=(--fault-score fault-score.json)
python -m ampcheck report --check --history amp-history/runs "${options[@]}" "${shards[@]}" ||
    status=$?
if [[ -n ${GITHUB_STEP_SUMMARY:-} && -f amp-results/summary.md ]]; then
    cat amp-results/summary.md >>"$GITHUB_STEP_SUMMARY"
fi
exit "$status"
