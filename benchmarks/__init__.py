"""Speed against the ceiling. docs/speed.md has the method and the figures."""
