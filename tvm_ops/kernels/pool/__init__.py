"""Pooling, one tile at a time."""
