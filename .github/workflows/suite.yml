# One tier on one kind of device: the shards, then one report for them all.
name: Suite

on:
  workflow_call:
    inputs:
      device: {type: string, required: true}
      runner: {type: string, default: ubuntu-latest}
      tier: {type: string, default: pr}
      shards:
        description: The list from 1 to the number of machines, as JSON
        type: string
        default: "[1]"
      select:
        description: A -k expression for pytest; empty for every test
        type: string
        default: ""
      gate:
        description: Whether to apply the targets of codecov.yml
        type: boolean
        default: false
      fault-score: {type: boolean, default: false}
    secrets:
      CODECOV_TOKEN: {required: false}

permissions:
  contents: read

defaults:
  run:
    shell: bash # so that a pipe fails with its first command

env:
  DEVICE: ${{ inputs.device }}

jobs:
  test:
    runs-on: ${{ inputs.runner }}
    timeout-minutes: ${{ inputs.tier == 'full' && 180 || 45 }}
    strategy:
      fail-fast: false
      matrix:
        shard: ${{ fromJSON(inputs.shards) }}
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - uses: ./.github/actions/setup
      - run: ci/browser.sh
        if: inputs.select == ''
      - name: Test
        env:
          AMPCHECK_REQUIRE_BROWSER: "1"
          SELECT: ${{ inputs.select }}
          SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
          TIER: ${{ inputs.tier }}
        run: >-
          ci/coverage.sh -n auto -k "$SELECT" --amp-strict
          --amp-device "$DEVICE" --amp-tier "$TIER" --amp-shard "$SHARD"
      - name: Keep the results, and the logs of failed ranks
        if: always()
        uses: actions/upload-artifact@v6
        with:
          name: shard-${{ inputs.device }}-${{ matrix.shard }}
          path: |
            .coverage
            junit.xml
            amp-results/runs/
          include-hidden-files: true
          if-no-files-found: error
          overwrite: true
          retention-days: 14

  faults:
    if: inputs.fault-score
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - uses: ./.github/actions/setup
      - run: >-
          "${AMPCHECK_VENV:-.venv}/bin/python" tools/fault_score.py --json fault-score.json
      - if: always()
        uses: actions/upload-artifact@v6
        with: {name: fault-score, path: fault-score.json, overwrite: true}

  report:
    needs: [test, faults]
    if: ${{ !cancelled() }}
    # The shards' kind of machine, since the report reads the source of the Paddle that they ran.
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: true, fetch-depth: 2}
      - uses: ./.github/actions/setup
      - run: ci/history.sh fetch
      - uses: actions/download-artifact@v7
        with:
          pattern: shard-${{ inputs.device }}-*
          path: shards
      - if: inputs.fault-score
        uses: actions/download-artifact@v7
        with: {pattern: fault-score, merge-multiple: true}
      - run: ci/report.sh shards
      - name: Coverage gate
        if: ${{ !cancelled() && inputs.gate }}
        # A pull request is checked out as a merge, whose first parent is the base.
        run: >-
          ci/coverage_gate.sh coverage.xml --base HEAD^ --no-measure --keep
          | tee -a "$GITHUB_STEP_SUMMARY"
      - name: Upload to Codecov
        # The full tier covers more than a pull request can, and would raise its base.
        if: ${{ !cancelled() && inputs.tier == 'pr' }}
        # The gate above decides. Codecov can be down, and a private repository's fork has no token.
        continue-on-error: true
        env:
          CODECOV_TOKEN: ${{ secrets.CODECOV_TOKEN }}
        run: |
          ci/upload_coverage.sh --flag "$DEVICE" ||
            { echo "::warning::Coverage did not reach Codecov: see this step's log"; exit 1; }
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with:
          name: report-${{ inputs.device }}
          path: |
            amp-results/report.html
            amp-results/summary.md
            coverage.xml
            htmlcov/
            junit.xml
            paddle-coverage.*
          overwrite: true
      - if: ${{ !cancelled() && github.event_name != 'pull_request' }}
        uses: actions/upload-artifact@v6
        with:
          name: history-${{ inputs.device }}
          path: amp-history/
          overwrite: true
          retention-days: 1
