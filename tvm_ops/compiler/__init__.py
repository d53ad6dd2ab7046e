"""Turns a problem and a plan into machine code."""
