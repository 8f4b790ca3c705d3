"""The ServerApp and the ClientApp of a run, which the settings and a run folder drive."""
