"""Sources of rollouts: the pool, with a copy of the agent that answers it."""
