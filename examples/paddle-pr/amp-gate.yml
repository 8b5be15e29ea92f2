# Copy this to .github/workflows/ in Paddle's repository, and set the repository variables
# AMPCHECK_REPOSITORY (OWNER/NAME) and AMPCHECK_REF (a tag or a commit).
name: AMP gate

on:
  pull_request:
    paths: ["python/paddle/**.py"]
  # Builds the line map on the default branch, whose cache every pull request can read.
  schedule: [{cron: "17 1 * * *"}]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: amp-gate-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      # A pull request is checked out as a merge, whose first parent is the base.
      - uses: actions/checkout@v6
        with: {path: Paddle, fetch-depth: 2, persist-credentials: false}
      - uses: actions/checkout@v6
        with:
          repository: ${{ vars.AMPCHECK_REPOSITORY }}
          ref: ${{ vars.AMPCHECK_REF }}
          path: ampcheck
          persist-credentials: false
      - uses: actions/setup-python@v6
        with: {python-version: "3.11"}
      - name: Install
        # The nearer this Paddle is to the base, the more changes apply. PADDLE_REQUIREMENT can
        # name a nightly wheel.
        env:
          PADDLE: ${{ vars.PADDLE_REQUIREMENT || 'paddlepaddle' }}
        run: |
          sudo apt-get update && sudo apt-get install -y libffi-dev
          pip install "$PADDLE" "./ampcheck[paddle-support]"
          python -VV >versions.txt
          pip freeze | grep -iE '^(paddle|numpy)' >>versions.txt
      - id: cache
        uses: actions/cache@v5
        with:
          path: ~/.cache/ampcheck
          key: amp-gate-${{ hashFiles('versions.txt', 'ampcheck/src/**', 'ampcheck/known_bugs/**', 'ampcheck/tests/auto_parallel/**') }}
      - name: Build the line map
        if: github.event_name != 'pull_request' && steps.cache.outputs.cache-hit != 'true'
        run: ampcheck pr Paddle --base HEAD --map-only
      - name: Gate
        if: github.event_name == 'pull_request'
        # A change with compiled code exits with 2. To test those too, run this step after the
        # build, with --wheel and --base-wheel.
        run: ampcheck pr Paddle --base HEAD^ --allow-untested
      - if: ${{ !cancelled() && hashFiles('amp-results/comment.md') != '' }}
        run: cat amp-results/comment.md >>"$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with: {name: amp-gate, path: amp-results/}
