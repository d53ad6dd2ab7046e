"""The algorithms, and the choice among them for a problem that was never tuned."""
