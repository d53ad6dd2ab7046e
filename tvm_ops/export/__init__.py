"""Bundles and model libraries: kernels in one shared library that needs neither TVM nor a compiler."""
