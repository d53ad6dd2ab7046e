"""The public functions. Each turns its arguments into a layer, and leaves the rest to the dispatcher."""
