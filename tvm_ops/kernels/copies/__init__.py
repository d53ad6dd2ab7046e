"""Strided copies and padding."""
