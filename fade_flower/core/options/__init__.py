"""What the core can be told, and how people may write it."""
