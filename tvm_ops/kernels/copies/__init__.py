"""Kernels that only move values: between layouts, along the channels, and through strides or padding."""
