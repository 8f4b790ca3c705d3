"""A run's summary records which data it had, so that a change is noticed.

Under differential privacy, a plain hash would tell whether a client's examples were among the data.
It is then sealed with a key that stays in the user's home, and never enters a run folder.
"""

import hmac
import secrets
from collections.abc import Mapping
from typing import Any

from filelock import FileLock

from fade_flower.core.files import private_folder, state_home, write_whole
from fade_flower.federation.settings import Settings

FINGERPRINT, SEAL = "data_fingerprint", "data_seal"


def shareable(fingerprint: str, settings: Settings) -> str:
    return "" if settings.is_private else fingerprint


def fingerprint_facts(fingerprint: str, settings: Settings) -> dict[str, Any]:
    """Return the summary's record. A salt keeps two runs on the same data from showing that."""
    facts: dict[str, Any] = {FINGERPRINT: shareable(fingerprint, settings)}
    if settings.is_private and fingerprint:
        salt = secrets.token_hex(16)
        facts[SEAL] = {"salt": salt, "key": _sealed(salt), "data": _sealed(salt + fingerprint)}
    return facts


def is_same_data(summary: Mapping[str, Any], fingerprint: str, settings: Settings) -> bool | None:
    """Return None if a private run has no seal, or one that was made with another key."""
    if not (settings.is_private and fingerprint):
        return bool(summary[FINGERPRINT] == fingerprint)
    if not (seal := summary.get(SEAL)) or seal["key"] != _sealed(seal["salt"]):
        return None
    return bool(seal["data"] == _sealed(seal["salt"] + fingerprint))


def unchecked_text(noun: str) -> str:
    return (
        f"It is not known whether the {noun} are those that this private run began with. Only "
        "the account that began it can tell, and only for a run of this version or a later one."
    )


def _sealed(text: str) -> str:
    file = private_folder(state_home() / "fade-flower") / "seal-key"
    with FileLock(file.with_suffix(".lock")):
        if not file.exists():
            write_whole(file, secrets.token_bytes(32), private=True)
    return hmac.digest(file.read_bytes(), text.encode(), "sha256").hex()
