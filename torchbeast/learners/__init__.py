"""Where each of several learners runs, and which part of the run is its own. Imports no torch."""
