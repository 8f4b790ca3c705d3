"""Differential privacy, which is a transform, and secure aggregation, which is a collector."""
