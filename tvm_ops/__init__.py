"""Fast 3D convolution, deconvolution and pooling for x86 CPUs."""
