"""The `mrc` command."""
