"""A Flower app in the shape of Flower's quickstart. `docs/own-app.md` explains it."""
