"""The name under which a device's key is registered. The SuperLink vouches for it."""

import re


def name_of(client: int) -> str:
    return f"client-{client}"


def client_named(name: str) -> int | None:
    match = re.fullmatch(r"client-([0-9]{1,6})", name)
    return int(match[1]) if match else None
