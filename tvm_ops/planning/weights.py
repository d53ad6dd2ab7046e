"""The cost model's weights, which `tvm-ops bench fit` writes from the shipped trials.

Each instruction set has its own. Trials on Intel's CPUs make a set apart, since those favour other plans.
"""

import functools
import json
from pathlib import Path

from tvm_ops.machine.detection import is_intel

Weights = dict[str, dict[str, float]]  # for each model, the factor on each cause of cycles

FILE = Path(__file__).with_name("cost_weights.json")
SETS: dict[str, Weights] = json.loads(FILE.read_text())
_BASE = "avx2"  # whose weights serve an instruction set that has none


def set_name(isa: str, cpu: str) -> str:
    return f"{isa} intel" if is_intel(cpu) else isa


def select(sets: dict[str, Weights], name: str) -> Weights:
    """The named set, or else that of its instruction set, or else the base."""
    return sets.get(name) or sets.get(name.split()[0]) or sets.get(_BASE, {})


@functools.cache
def weights_for(isa: str, cpu: str) -> Weights:
    return select(SETS, set_name(isa, cpu))
