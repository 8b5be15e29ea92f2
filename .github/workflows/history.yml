# The one job that may write to the repository. It installs nothing and runs no test.
name: History

on: workflow_call

permissions: {}

jobs:
  publish:
    if: github.ref == 'refs/heads/main'
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v6
      - uses: actions/download-artifact@v7
        with: {pattern: history-*, path: amp-history, merge-multiple: true}
      - run: ci/history.sh publish
