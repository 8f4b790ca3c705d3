"""The ClientApp. The same one runs on a simulated node and on a device."""

from fade_flower import shipped_client_app

app = shipped_client_app()
