"""What computes are written with."""
