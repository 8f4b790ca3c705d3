"""The rows, figures and costs behind `run.py`. Nothing here is run directly."""
