"""Tuning records: their format, their files, and the lookup that the dispatcher uses."""

from tvm_ops.planning.records.files import append, latest, merge, read
from tvm_ops.planning.records.lookup import Match, find, guide, recorded_extents, shipped_file, user_file
from tvm_ops.planning.records.record import Record, essence

__all__ = [
    "Match",
    "Record",
    "append",
    "essence",
    "find",
    "guide",
    "latest",
    "merge",
    "read",
    "recorded_extents",
    "shipped_file",
    "user_file",
]
