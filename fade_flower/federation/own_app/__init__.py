"""The strategy and the ClientApp for a Flower app of a user's own. They need no launcher."""
