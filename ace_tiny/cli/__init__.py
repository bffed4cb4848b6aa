"""The `ace-tiny` command: its entry point, the commands that use the model directly, and the options that all share."""
