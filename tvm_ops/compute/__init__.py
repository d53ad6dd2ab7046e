"""Tensor expressions: what each kernel computes, apart from its loops."""
