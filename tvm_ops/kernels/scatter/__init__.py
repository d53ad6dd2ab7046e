"""The gradient of max pooling by scattering."""
