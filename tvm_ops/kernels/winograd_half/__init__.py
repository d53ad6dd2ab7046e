"""Winograd's algorithm with its products on 16-bit integers. The transforms stay in float32."""
