"""What a module costs, and the cuts that fit a budget."""
