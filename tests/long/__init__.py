"""Runs too long for `make test`. Start one from tests/, as in `python -m long.soak`."""
