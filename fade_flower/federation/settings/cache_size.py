"""A device's `cache-size`: how much of its disk frozen weights may take."""

import re

from fade_flower.core.options.budgets import parse_size, size_text

CACHE_SIZE = "2GiB"


def cache_bytes(text: str) -> int:
    """Raises ValueError."""
    is_zero = re.fullmatch(r"0+(\.0+)?\s*([kmgt]i?)?b?", text.strip(), re.IGNORECASE)
    return 0 if is_zero else parse_size(text).size


def too_little_room(needed: int, room: int) -> str:
    return (
        f"within its budget it reads {size_text(needed)} of weights from its disk, but its cache "
        f"has room for {size_text(room)}. Raise cache-size or memory-budget, or free the disk"
    )
