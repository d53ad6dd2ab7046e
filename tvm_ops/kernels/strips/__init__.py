"""Depthwise and narrowly grouped convolutions, a strip of a row at a time, on the source where it lies."""
