"""Layers, which are operators with their shapes and options, and the files that list them."""
