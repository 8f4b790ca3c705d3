"""What a node runs, be it simulated or a device: training its clients, and evaluating."""
