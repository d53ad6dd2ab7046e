"""What a call of a model ran, as a table."""

from typing import Any

_NUMBERS = ("ms", "backward")  # the columns that are aligned to the right


class Report(tuple[Any, ...]):
    """Rows in the order that they ran. Each has `ms`, `cells()` by column, and a `kernel` if ours ran it."""

    def __repr__(self) -> str:
        table = [row.cells() for row in self]
        columns = []
        for title in table[0] if table else ():
            texts = [title, *(cells[title] for cells in table)]
            align, width = str.rjust if title in _NUMBERS else str.ljust, max(map(len, texts))
            columns.append([align(text, width) for text in texts])
        total, ours = sum(row.ms for row in self), sum(row.ms for row in self if row.kernel)
        share = "" if all(row.kernel for row in self) else f", {ours:.1f} in tvm-ops"
        lines = ("  ".join(line).rstrip() for line in zip(*columns, strict=True))
        return "\n".join([*lines, f"{total:.1f} ms{share}"])
