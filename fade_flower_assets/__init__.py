"""Files that Flower's bundle cannot carry, and so must live outside `fade_flower`."""
