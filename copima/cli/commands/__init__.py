"""One module per family of commands; each has a register_commands(app) function."""
