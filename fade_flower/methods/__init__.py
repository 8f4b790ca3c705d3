"""The baselines, and what a run can add to a federation: privacy, energy, text and FedMKD."""
