"""What works on a run after training: plots, videos, exported programs and `load`."""
