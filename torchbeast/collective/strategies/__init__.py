"""Ways to take an optimiser step on the sum of all ranks' losses."""
