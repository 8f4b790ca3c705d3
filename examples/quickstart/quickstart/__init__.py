"""The Flower app that `docs/tutorials/own-app.md` builds. That page shows how to run it."""
