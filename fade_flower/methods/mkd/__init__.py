"""FedMKD's learning, without labels: BYOL on the clients, and distillation on the server."""
