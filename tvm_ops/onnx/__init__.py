"""Reads an ONNX file into graph/."""
