"""The model that a run's settings name, and the weights that it takes from files."""
