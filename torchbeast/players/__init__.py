"""Who plays against a run: its own snapshots, other runs, and a random player."""
