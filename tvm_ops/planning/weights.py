"""The cost model's weights, which `python -m tvm_ops.tuning.fit` writes.

Each instruction set has its own. Intel's cores move data more slowly for the same rate of multiplying, which
favours other plans, so they may have a set apart.
"""

import functools
import json
from pathlib import Path

Weights = dict[str, dict[str, float]]  # for each model, the factor on each cause of cycles

FILE = Path(__file__).with_name("cost_weights.json")
SETS: dict[str, Weights] = json.loads(FILE.read_text())
BASE = "avx2"  # whose weights serve an instruction set that has none


def is_intel(cpu: str) -> bool:
    return "intel" in cpu.lower()


def lineage(isa: str, cpu: str) -> list[str]:
    """The name of the set that this CPU's trials are fitted to, and then of those that stand in for it."""
    return list(dict.fromkeys([f"{isa} intel" if is_intel(cpu) else isa, isa, BASE]))


def first_of(names: list[str]) -> Weights:
    return next((SETS[name] for name in names if name in SETS), {})


@functools.cache
def weights_for(isa: str, cpu: str) -> Weights:
    return first_of(lineage(isa, cpu))
