"""The sizes that a plan's knobs imply, shared by its compute, schedule and cost. Nothing here imports TVM."""
