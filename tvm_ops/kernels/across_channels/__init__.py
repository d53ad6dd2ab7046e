"""Operators that reduce over the channels at each position."""
