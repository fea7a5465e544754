"""Faults by the hundred in one run. scripts/drill starts it."""
