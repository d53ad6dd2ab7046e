"""What the convolution algorithms share."""
