"""Many runs as one table: which to make, and what they came to."""
