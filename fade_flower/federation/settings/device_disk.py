"""A device's limits on its disk: the space of `cache-size`, and the wear of `daily-writes`."""

from fade_flower.core.options.budgets import parse_limit, size_text

OUTBOX_FOLDER = "outbox"
CACHE_SIZE = "2GiB"
# An ordinary SD card of 32 GB, at about 500 cycles, takes this for over four years.
DAILY_WRITES, UNLIMITED = "10GB", "unlimited"


def daily_bytes(text: str) -> int | None:
    """Return None if there is no limit. Raises ValueError."""
    try:
        return None if text.strip().lower() == UNLIMITED else parse_limit(text)
    except ValueError as error:
        raise ValueError(f"{error}, or {UNLIMITED}") from None


def too_little_room(needed: int, room: int) -> str:
    return (
        f"within its budget it reads {size_text(needed)} of weights from its disk, but its cache "
        f"has room for {size_text(room)}. Raise cache-size or memory-budget, or give its "
        "state-dir more room, on a disk and not in memory"
    )
