"""Whole scans through a model: resampling, sliding windows, and the files and recipes around them."""
