"""What only the server runs: the rounds, who is there, and collecting and checking replies."""
