"""nnU-Net 2's models: their plans, their networks, and the steps around them."""
