"""A device's `cache-size`: how much of its disk frozen weights may take."""

import re

from fade_flower.settings.budgets import parse_size

CACHE_SIZE = "2GiB"


def cache_bytes(text: str) -> int:
    """Raises ValueError."""
    is_zero = re.fullmatch(r"0+(\.0+)?\s*([kmgt]i?)?b?", text.strip(), re.IGNORECASE)
    return 0 if is_zero else parse_size(text).size
