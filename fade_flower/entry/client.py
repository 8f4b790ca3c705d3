"""The app of client_app.py. Flower's simulation imports this just before it starts Ray."""

import client_app
from fade_flower.entry.ray_folder import shorten_ray_folder

shorten_ray_folder()

app = client_app.app
