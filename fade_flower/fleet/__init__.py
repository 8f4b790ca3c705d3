"""Real devices: their keys, the approval of code, and their processes."""
