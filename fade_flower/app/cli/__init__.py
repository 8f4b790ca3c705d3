"""The `fade` command."""
