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

  releases:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        paddle: ["3.2.0", "3.2.1", "3.2.2", "3.3.0", "3.3.1"]
    env:
      PADDLE_WHEEL: paddlepaddle==${{ matrix.paddle }}
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - uses: ./.github/actions/setup
      - run: ci/test.sh tests/auto_parallel -n auto --amp-strict --amp-device cpu
      - if: failure()
        uses: actions/upload-artifact@v6
        with: {name: "paddle-${{ matrix.paddle }}", path: amp-results/runs/, overwrite: true}

  explore:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - uses: ./.github/actions/setup
      - run: .venv/bin/ampcheck explore --minutes 30 --device cpu --seed "$GITHUB_RUN_NUMBER"
      - if: failure()
        uses: actions/upload-artifact@v6
        with: {name: explore, path: amp-results/runs/, overwrite: true}

  jitter:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - uses: ./.github/actions/setup
      - run: ci/test.sh tests/auto_parallel -n auto --amp-strict --amp-device cpu --amp-jitter "$GITHUB_RUN_NUMBER"
      - if: failure()
        uses: actions/upload-artifact@v6
        with: {name: jitter, path: amp-results/runs/, overwrite: true}

  slow-unit-tests:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - uses: ./.github/actions/setup
      - run: ci/test.sh tests/unit -m nightly
      - if: failure()
        uses: actions/upload-artifact@v6
        with: {name: slow-unit-tests, path: amp-results/runs/, overwrite: true}

  trainers:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        project: [paddleformers, paddlenlp, paddlescience]
    env:
      PROJECT: ${{ matrix.project }}
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - uses: actions/setup-python@v6
        with: {python-version: "3.11", cache: pip}
      - run: ci/example.sh "$PROJECT"
      - if: failure()
        uses: actions/upload-artifact@v6
        with: {name: "${{ matrix.project }}-logs", path: "**/amp-results/runs/", overwrite: true}

  history:
    needs: [cpu, gpu]
    if: ${{ !cancelled() }}
    permissions:
      contents: write
    uses: ./.github/workflows/history.yml
