"""Backbones as lists of named layers, and the heads that sit at their cuts."""
