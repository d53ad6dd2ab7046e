"""The running mean of overlapping windows."""
