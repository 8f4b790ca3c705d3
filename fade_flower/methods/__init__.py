"""Published methods on the client, written on public names alone."""
