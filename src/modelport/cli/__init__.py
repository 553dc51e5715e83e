"""Turn flags and environment variables into settings.

Each command is a module, with `HELP`, `DESCRIPTION`, `EXAMPLES`, `add_arguments` and `run`.
"""
