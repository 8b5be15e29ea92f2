name: CI

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ci-${{ github.event.pull_request.number || github.sha }}
  cancel-in-progress: true

jobs:
  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v6
        with: {persist-credentials: false}
      - uses: ./.github/actions/setup
      - run: ci/lint.sh

  cpu:
    uses: ./.github/workflows/suite.yml
    with: {device: cpu, shards: "[1, 2]", gate: true}
    secrets:
      CODECOV_TOKEN: ${{ secrets.CODECOV_TOKEN }}

  gpu:
    # Never for a fork: a self-hosted runner would run a stranger's code.
    if: >-
      vars.GPU_RUNNER != '' && (github.event_name == 'push'
      || github.event.pull_request.head.repo.full_name == github.repository)
    uses: ./.github/workflows/suite.yml
    with:
      device: gpu
      runner: ${{ vars.GPU_RUNNER }}
      select: amp
    secrets:
      CODECOV_TOKEN: ${{ secrets.CODECOV_TOKEN }}

  history:
    needs: [cpu, gpu]
    if: ${{ !cancelled() && github.event_name == 'push' }}
    permissions:
      contents: write
    uses: ./.github/workflows/history.yml

  # The check to require. GitHub counts a skipped job as a pass, so this one always runs.
  all-green:
    needs: [lint, cpu, gpu]
    if: always()
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions: {}
    steps:
      - env:
          RESULTS: ${{ needs.lint.result }} ${{ needs.cpu.result }} ${{ needs.gpu.result }}
        run: '[[ $RESULTS =~ ^success\ success\ (success|skipped)$ ]]'
