"""The `packlight` command."""
