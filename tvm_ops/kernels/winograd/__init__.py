"""Winograd's algorithm. Read algorithm.py, tiling.py and gather.py, and then schedules/winograd.py."""
