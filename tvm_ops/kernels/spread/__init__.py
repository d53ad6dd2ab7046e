"""The gradient of an adaptive average, by spreading each window over its cells."""
