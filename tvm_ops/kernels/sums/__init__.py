"""Sums over a volume."""
