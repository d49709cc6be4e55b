"""The single schema of Python options, YAML files and overrides. Nothing here imports torch."""
