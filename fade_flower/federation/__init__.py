"""The strategies, the server, the node and the messages between them."""
