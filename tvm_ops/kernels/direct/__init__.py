"""Convolution by its definition."""
