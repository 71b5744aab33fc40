"""The CLI commands, one module per group. `cli.app.COMMANDS` maps each command to its module."""
