name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    uses: ./.github/workflows/suite.yml
    with: {device: cpu, tier: full, shards: "[1, 2, 3, 4]", fault-score: true}

  gpu:
    if: vars.GPU_RUNNER != ''
    uses: ./.github/workflows/suite.yml
    with:
      device: gpu
      runner: ${{ vars.GPU_RUNNER }}
      tier: full
      # The job is strict, so it leaves the layout of 16 ranks to the CPU job.
      select: amp and not dp4-tp2-pp2

  paddlenlp:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - uses: actions/setup-python@v6
        with: {python-version: "3.11", cache: pip}
      - run: ci/paddlenlp.sh
      - if: failure()
        uses: actions/upload-artifact@v6
        with: {name: paddlenlp-logs, path: "**/amp-results/runs/", overwrite: true}

  history:
    needs: [cpu, gpu]
    if: ${{ !cancelled() }}
    permissions:
      contents: write
    uses: ./.github/workflows/history.yml
