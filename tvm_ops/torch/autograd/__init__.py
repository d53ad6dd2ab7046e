"""Our operators under PyTorch's autograd."""
