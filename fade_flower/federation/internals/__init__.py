"""Every name that we take from outside Flower's public API. They tie us to one minor version.

They are grouped by the process that needs them, since some take 50 MiB to import. `strategy` and
`client_app` use none.
"""
