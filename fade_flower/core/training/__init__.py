"""PGD, and a client's local update."""
