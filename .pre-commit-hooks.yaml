- id: closeranks-check
  name: closeranks check
  description: Fail on a new read of global process groups.
  entry: closeranks check
  language: python
  types: [python]
  require_serial: true
