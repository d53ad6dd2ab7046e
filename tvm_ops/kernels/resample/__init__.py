"""The kernels of predict/: resampling by tables, the range of a row, and the mean of sliding windows."""
