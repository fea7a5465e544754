"""Makes, describes and steps envs. It imports neither torch nor anything of the network."""
