"""Agent, Rollout, distributions and the stock networks."""
