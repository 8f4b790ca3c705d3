"""Differential privacy, which is a transform, and masking and encryption, two collectors."""
