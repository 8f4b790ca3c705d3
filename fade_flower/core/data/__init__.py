"""Labelled samples as the core reads them, and their batches."""
