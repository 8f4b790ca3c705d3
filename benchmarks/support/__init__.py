"""Code that the benchmarks import. Nothing here is run directly."""
