"""Instruction sets, their caches, and which of them this CPU has."""
