"""How work travels between the server and the nodes that host its clients."""
