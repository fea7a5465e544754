"""Makes, describes and steps groups of envs, and serves them. Never imports torch."""
