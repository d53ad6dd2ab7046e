"""Whole models, from an ONNX file or from an exported library. See docs/models.md."""
