"""Pooling over small windows with channels last, a strip of a row at a time, on cells where they lie."""
