"""Starting a run: in this process, on Ray, or for a fleet."""
