"""Training every weight while the weights, their gradients and the layers' inputs lie on disk."""
