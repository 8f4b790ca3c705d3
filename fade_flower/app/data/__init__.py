"""Datasets, their split over clients, and batches."""
