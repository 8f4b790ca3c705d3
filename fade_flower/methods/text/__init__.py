"""Classifying text with a pretrained encoder: a task, its reader, and its source of models."""
