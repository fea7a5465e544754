"""The settings of a run: their fields, presets and flags, and each learner's share. No torch."""
