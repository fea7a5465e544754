"""Links, local server processes and the inference loop."""
