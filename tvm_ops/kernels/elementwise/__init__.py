"""Formulas at every cell."""
