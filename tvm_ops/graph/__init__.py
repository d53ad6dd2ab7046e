"""A network as problems, whatever framework it came from: fusion, layouts, the memory plan and running it."""
