"""The `fade` command, and the launcher behind `fade run` and `fade_flower.run`."""
