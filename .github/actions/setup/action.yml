name: Set up
description: Python, the caches and .venv. A self-hosted runner keeps its own Python and Paddle.

runs:
  using: composite
  steps:
    - if: runner.environment == 'github-hosted'
      uses: actions/setup-python@v6
      with: {python-version: "3.11"}
    - if: runner.environment == 'github-hosted'
      uses: actions/cache@v5
      with:
        path: |
          ~/.cache/pip
          ~/.cache/ampcheck
        # By job, or the linters' cache, which lacks cpu_half's library, would win the race.
        key: ${{ github.job }}-${{ hashFiles('pyproject.toml', 'src/ampcheck/cpu_half/**') }}
        restore-keys: ${{ github.job }}-
    # actions/checkout deletes ignored files, and a GPU wheel takes gigabytes to fetch again.
    - if: runner.environment == 'self-hosted'
      run: echo "AMPCHECK_VENV=${AMPCHECK_VENV:-$GITHUB_WORKSPACE.venv}" >>"$GITHUB_ENV"
      shell: bash
    - run: ci/setup.sh
      shell: bash
