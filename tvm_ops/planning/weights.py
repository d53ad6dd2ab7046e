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
# Until a set has trials. Beside Zen 4, Intel's cores multiply twice as wide, and wait longer for their L3.
_FACTORS = {"avx512 intel": {"fma": 1 / 3, "l3": 2.0, "l3_weights": 2.0}}


def set_name(isa: str, cpu: str) -> str:
    return f"{isa} intel" if is_intel(cpu) else isa


def select(sets: dict[str, Weights], name: str) -> Weights:
    """The named set, or else that of its instruction set, or else the base."""
    if name in sets:
        return sets[name]
    nearest, factors = sets.get(name.split()[0]) or sets.get(_BASE, {}), _FACTORS.get(name, {})
    return {
        model: {cause: weight * factors.get(cause, 1.0) for cause, weight in weights.items()}
        for model, weights in nearest.items()
    }


@functools.cache
def weights_for(isa: str, cpu: str) -> Weights:
    return select(SETS, set_name(isa, cpu))
