"""Loop transforms, and the machine table that sizes them. Import as `tvm_ops.schedules`."""
