"""The base of all strategies, and those that FADE and FedAvg come in."""
