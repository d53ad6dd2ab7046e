"""Resampling by tables: to values, to labels, or by taking cells."""
