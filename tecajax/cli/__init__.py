"""The `tecajax` command: flags to calls."""
