"""Sampling a volume by a grid of coordinates."""
