# Copy this to .github/workflows/ in Paddle's repository, and set the repository variables
# AMPCHECK_REPOSITORY (OWNER/NAME) and AMPCHECK_REF (a tag or a commit).
# For changes with compiled code, also set BUILD_WORKFLOW (the file of the workflow that builds a
# CPU wheel for Python 3.11, on pull requests and on pushes) and WHEEL_ARTIFACT (its artifact).
name: AMP gate

on:
  # No paths filter: a required check must report on every pull request.
  pull_request:
  # Builds the line map on the default branch, whose cache every pull request can read.
  schedule: [{cron: "17 1 * * *"}]
  workflow_dispatch:

permissions:
  actions: read
  contents: read

concurrency:
  group: amp-gate-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 360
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
      # Most changes are laid over the installed Paddle, and need not wait for a build.
      - name: Gate
        id: overlay
        if: github.event_name == 'pull_request'
        env:
          BUILD_WORKFLOW: ${{ vars.BUILD_WORKFLOW }}
        run: |
          ampcheck pr Paddle --base HEAD^ --allow-untested --mutants 10 && status=0 || status=$?
          if [ "$status" != 2 ] || [ -z "$BUILD_WORKFLOW" ]; then exit "$status"; fi
          echo needs_wheels=true >>"$GITHUB_OUTPUT"
      - name: Fetch the wheels of the change and of its base
        if: steps.overlay.outputs.needs_wheels
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          HEAD_COMMIT: ${{ github.event.pull_request.head.sha }}
          BUILD_WORKFLOW: ${{ vars.BUILD_WORKFLOW }}
          WHEEL_ARTIFACT: ${{ vars.WHEEL_ARTIFACT }}
        run: |
          fetch() {
            run=$(gh run list --workflow "$BUILD_WORKFLOW" --event "$2" --commit "$3" \
              --limit 1 --json databaseId --jq '.[].databaseId')
            if [ -z "$run" ]; then echo "::error::$BUILD_WORKFLOW has not built $3."; exit 1; fi
            until [ "$(gh run view "$run" --json status --jq .status)" = completed ]; do sleep 60; done
            gh run download "$run" --name "$WHEEL_ARTIFACT" --dir "wheels/$1"
          }
          fetch base push "$(git -C Paddle rev-parse HEAD^)"
          fetch head pull_request "$HEAD_COMMIT"
      - name: Gate, on the wheels
        if: steps.overlay.outputs.needs_wheels
        run: >-
          ampcheck pr Paddle --base HEAD^ --allow-untested --tier pr
          --wheel wheels/head/*.whl --base-wheel wheels/base/*.whl
      - if: ${{ !cancelled() && hashFiles('amp-results/comment.md') != '' }}
        run: cat amp-results/comment.md >>"$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v6
        with: {name: amp-gate, path: amp-results/}
