"""Arrays, threads, the module cache, loading and calling. Nothing here imports TVM."""
