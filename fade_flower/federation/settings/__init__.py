"""Every setting of a run: its type, its default, and how people may write it."""

from fade_flower.federation.settings.schema import Settings

__all__ = ["Settings"]
