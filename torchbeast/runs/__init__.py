"""The run directory, checkpoints, metrics and progress."""
