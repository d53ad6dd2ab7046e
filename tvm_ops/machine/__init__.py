"""Instruction sets, and which of them this CPU has. What is particular to x86 or Linux: cpu.*, system.*."""
