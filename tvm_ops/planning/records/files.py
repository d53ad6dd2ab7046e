"""Files of records. They are only ever appended to, so no failure can lose a line."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path

from tvm_ops.machine import system
from tvm_ops.planning.records.record import Record, Subject

_MOST_WARNINGS = 20


def read(path: Path) -> dict[int, Record]:
    """The readable records by line number. Each other line is skipped with a warning."""
    with path.open("rb") as file:
        system.lock(file, shared=True)
        lines = file.read().splitlines()
    records, complaints = {}, []
    for number, line in enumerate(lines, 1):
        try:
            records[number] = Record.from_line(line)
        except ValueError as error:
            complaints.append(f"{path}, line {number}: skipped this tuning record, since {error}")
    if more := complaints[_MOST_WARNINGS:]:
        complaints[_MOST_WARNINGS:] = [f"{path}: skipped {len(more)} more lines"]
    for complaint in complaints:
        warnings.warn(complaint, stacklevel=2)
    return records


def latest(path: Path) -> dict[Subject, Record]:
    """The record in force for each subject. A file that does not exist has none."""
    return {record.subject: record for record in read(path).values()} if path.exists() else {}


def append(path: Path, records: Iterable[Record]) -> None:
    """Adds whole lines and waits for the disk. A line that an earlier writer left cut stays on its own."""
    text = "".join(record.to_line() + "\n" for record in records).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        system.lock(file)  # without it, the records still go in one write
        size = file.seek(0, os.SEEK_END)
        if text and size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            text = b"\n" + text
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def merge(sources: Iterable[Path], destination: Path) -> int:
    """Appends each record that is new to the destination or faster than its own. Returns how many."""
    known, added = latest(destination), {}
    for source in sources:
        for subject, record in {record.subject: record for record in read(source).values()}.items():
            if subject not in known or record.cost < known[subject].cost:
                known[subject] = added[subject] = record
    append(destination, added.values())
    return len(added)
