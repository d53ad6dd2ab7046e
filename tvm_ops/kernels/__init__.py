"""One folder for each algorithm, with its knobs, tiling, compute and cost. Only computes import TVM."""
