"""V-trace, losses and the update."""
