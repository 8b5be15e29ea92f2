# Each hook calls ci/lint.sh, so it uses the versions and settings that CI uses.
repos:
  - repo: local
    hooks:
      - &linter
        id: ruff
        name: ruff
        entry: ci/lint.sh ruff
        files: \.py$|^pyproject\.toml$
        language: system
        pass_filenames: false
      - <<: *linter
        id: mypy
        name: mypy
        entry: ci/lint.sh mypy
        files: ^(ci|src|tools)/.*\.py$|^pyproject\.toml$
      - <<: *linter
        id: imports
        name: imports
        entry: ci/lint.sh imports
        files: ^src/.*\.py$|^pyproject\.toml$
      - <<: *linter
        id: shellcheck
        name: shellcheck
        entry: ci/lint.sh shellcheck
        files: \.sh$|^\.ci/run$
      - <<: *linter
        id: actionlint
        name: actionlint
        entry: ci/lint.sh actionlint
        files: ^\.github/
      - <<: *linter
        id: codecov
        name: codecov.yml
        entry: ci/lint.sh codecov
        files: codecov
