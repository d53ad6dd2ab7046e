"""Resampling a volume, and its gradient."""
