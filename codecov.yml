# ci/lint.sh validates this file, and ci/coverage_gate.sh applies its statuses without Codecov.
coverage:
  precision: 1
  round: down
  range: 80..95
  status:
    project:
      default:
        target: 90%
      no-drop:
        target: auto
        threshold: 1%
    patch:
      default:
        # Lower than the project's: lines for GPUs alone never run on a fork's pull request.
        target: 80%

# A commit with no GPU run keeps the coverage of the last one that had.
flags:
  cpu:
    carryforward: true
    paths: [src/ampcheck/]
  gpu:
    carryforward: true
    paths: [src/ampcheck/]

component_management:
  individual_components:
    - component_id: checks
      paths: [src/ampcheck/checks/**]
    - component_id: training
      paths: [src/ampcheck/train/**, src/ampcheck/models/**, src/ampcheck/data/**]
    - component_id: launch
      paths: [src/ampcheck/launch/**]
    - component_id: cpu_half
      paths: [src/ampcheck/cpu_half/**]
    - component_id: logs
      paths: [src/ampcheck/logs/**]
    - component_id: report
      paths: [src/ampcheck/report/**]
    - component_id: cli
      paths: [src/ampcheck/cli/**]

comment:
  layout: condensed_header, diff, flags, components, condensed_files
  behavior: default
  require_changes: false
  show_carryforward_flags: true
