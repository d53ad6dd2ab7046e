"""The loop transforms of each algorithm, by the names of its axes. Import as `tvm_ops.schedules`."""
