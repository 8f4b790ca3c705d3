"""The ServerApp. The settings choose what it does."""

from fade_flower import shipped_server_app

app = shipped_server_app()
