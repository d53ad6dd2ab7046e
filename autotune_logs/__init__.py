"""Shipped tuning records, one file per instruction set."""
