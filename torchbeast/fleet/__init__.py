"""The learner's side of its servers: finds, dials, watches and restarts them."""
