# Codecov's published schema admits `treshold:` and `target: banana`, and Codecov then falls back
# to its defaults. This one refuses every key that it does not list: add one when you first use it.
type: object
additionalProperties: false
properties:
  codecov:
    type: object
    additionalProperties: false
    properties:
      branch: {type: string}
      strict_yaml_branch: {type: string}
      require_ci_to_pass: &boolean {type: boolean, description: true or false}
      notify:
        type: object
        additionalProperties: false
        properties:
          after_n_builds: &count {type: integer, minimum: 0}
          wait_for_ci: *boolean

  coverage:
    type: object
    additionalProperties: false
    properties:
      precision: *count
      round: {enum: [down, up, nearest]}
      range:
        type: string
        pattern: '^\d+\.\.\.?\d+$'
        description: a range such as 80..95
      status:
        type: object
        additionalProperties: false
        properties:
          project: &statuses
            type: object
            additionalProperties:
              type: object
              additionalProperties: false
              properties: &status
                target:
                  type: [string, number]
                  pattern: '^(auto|(100|\d\d?(\.\d+)?)%?)$'
                  minimum: 0
                  maximum: 100
                  description: auto or a percentage
                threshold:
                  type: [string, number]
                  pattern: '^(100|\d\d?(\.\d+)?)%?$'
                  minimum: 0
                  maximum: 100
                  description: a percentage
                informational: *boolean
                only_pulls: *boolean
                if_ci_failed: {enum: [success, failure, error, ignore]}
                branches: &names {type: array, items: {type: string}}
                flags: *names
                paths: *names
          patch: *statuses

  flags:
    type: object
    propertyNames: {pattern: '^[\w.-]{1,45}$'}
    additionalProperties:
      type: object
      additionalProperties: false
      properties:
        carryforward: *boolean
        paths: *names

  component_management:
    type: object
    additionalProperties: false
    properties:
      default_rules:
        type: object
        additionalProperties: false
        properties: &rules
          paths: *names
          statuses:
            type: array
            items:
              type: object
              additionalProperties: false
              properties:
                <<: *status
                type: {enum: [project, patch]}
      individual_components:
        type: array
        items:
          type: object
          additionalProperties: false
          required: [component_id]
          properties:
            <<: *rules
            component_id: {type: string}
            name: {type: string}

  comment:
    type: [object, boolean]
    additionalProperties: false
    properties:
      layout:
        type: string
        pattern: '^( *((condensed_)?(header|files|footer)|diff|flags|components|reach) *(,|$))+$'
        description: >-
          a list of header, diff, flags, components, reach, files and footer, with commas
      behavior: {enum: [default, once, new]}
      require_changes: *boolean
      require_base: *boolean
      require_head: *boolean
      hide_project_coverage: *boolean
      show_carryforward_flags: *boolean
      after_n_builds: *count

  github_checks:
    type: [object, boolean]
    additionalProperties: false
    properties:
      annotations: *boolean

  ignore: *names
