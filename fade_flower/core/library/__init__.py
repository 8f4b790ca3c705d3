"""The core's public functions, which take a user's own model and Dataset."""
