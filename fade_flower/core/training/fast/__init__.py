"""All that exists only for speed. Each path gives what the plain update gives, up to rounding."""
