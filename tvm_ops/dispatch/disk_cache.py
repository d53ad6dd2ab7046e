"""Answers that a new process finds in the cache, and so need not import the planner or read records for."""

import functools
import json
from collections.abc import Callable
from typing import Any

from tvm_ops.dispatch import fingerprint
from tvm_ops.machine.detection import cpu_name
from tvm_ops.machine.table import Machine
from tvm_ops.runtime import cache
from tvm_ops.runtime.folders import records_file


def _circumstances() -> str:
    """All that an answer may depend on, beyond its question."""
    path = records_file()
    try:
        status = path.stat()
        records: Any = (str(path), status.st_mtime_ns, status.st_ctime_ns, status.st_size)
    except OSError as error:
        records = error.errno
    return repr((fingerprint.of(*fingerprint.PLANNER, "dispatch", "autotune_logs"), cpu_name(), records))


def disk_cache(answer: Callable[..., Any]) -> Any:
    """As functools.cache, for a function of machines and of values with a full repr, whose result is JSON."""

    @functools.lru_cache(4096)
    def recall(circumstances: str, *question: Any) -> Any:
        named = [each.name if isinstance(each, Machine) else each for each in question]
        key = repr((answer.__name__, circumstances, named))
        if found := cache.read(key, ".answer"):
            return json.loads(found[1])
        text = json.dumps(answer(*question))
        cache.write(key, ".answer", text.encode())
        return json.loads(text)

    ask: Any = functools.wraps(answer)(lambda *question: recall(_circumstances(), *question))
    ask.cache_clear = recall.cache_clear
    return ask
