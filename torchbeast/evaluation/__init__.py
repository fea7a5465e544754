"""Scores an agent on envs of its own, through the same fleet, pool and `act` as training."""
