"""Winograd's algorithm."""
