"""Seeded layers of the kinds that networks have, so that the cost model is not fitted to the suite alone."""

import math
from random import Random
from typing import Any

from tvm_ops.workloads.files import layers_of
from tvm_ops.workloads.layer import Layer

_WIDTHS = (16, 16, 24, 32, 32, 40, 48, 64, 64, 80, 96, 128, 128, 160, 192, 256, 320, 512)
_MOST_FLOPS, _MOST_BYTES = 1.5e10, 6e7  # so that a trial takes a few hundredths of a second
_LEAST_BYTES = 5e5


def _kinds(random: Random) -> list[dict[str, Any]]:
    width = random.choice(_WIDTHS)
    near = random.choice([each for each in _WIDTHS if width / 2 <= each <= 2 * width])
    dense = {"op": "conv3d", "in_channels": width, "out_channels": near, "kernel": 3}
    stem = dense | {"in_channels": random.randint(1, 4), "out_channels": random.choice((8, 16, 24, 32, 64))}
    narrow = dense | {"out_channels": width, "kernel": random.choice((3, 3, 5))}
    up = dense | {"op": "deconv3d", "stride": 2}
    pool = {"in_channels": width, "kernel": random.choice((2, 3, 3)), "stride": random.choice((1, 2, 2))}
    return [
        *[dense] * 5,
        dense | {"stride": 2},
        dense | {"kernel": random.choice(((1, 3, 3), (3, 1, 1), 5))},
        dense | {"kernel": 1, "out_channels": random.choice(_WIDTHS)},
        dense | {"kernel": random.choice((1, 1, 3)), "out_channels": random.randint(1, 14)},
        stem,
        stem | {"kernel": random.choice((3, 5, 7, (3, 7, 7))), "stride": random.choice((2, 2, (1, 2, 2)))},
        narrow | {"groups": width // random.choice((1, 1, 4, 8)), "stride": random.choice((1, 1, 2))},
        up | {"kernel": 2},
        up | {"kernel": random.choice((3, 4))},
        pool | {"op": "max_pool3d"},
        pool | {"op": random.choice(("max_pool3d", "avg_pool3d"))},
    ]


def random_layer(seed: int) -> Layer:
    """With one pass. Consecutive seeds take the kinds and the passes in turn."""
    random = Random(seed)
    while True:
        kinds = _kinds(random)
        entry = kinds[seed % len(kinds)]
        kernel = entry["kernel"] if isinstance(entry["kernel"], tuple) else (entry["kernel"],) * 3
        edge = math.exp(random.uniform(1.5, 5))
        which = ("forward", "weights", "data", "forward", "weights")[seed % 5]
        which = "data" if which == "weights" and "pool" in entry["op"] else which
        entry |= {
            "name": f"random.{seed}",
            "batch": random.choice((1, 1, 2, 4)),
            "size": [round(edge * random.uniform(0.7, 1.3)) for _ in kernel],
            "padding": [(taps - 1) // 2 for taps in kernel],
            "layout": random.choice(("NDHWC", "NDHWC", "NDHWC", "NCDHW")),
            "passes": which,
        }
        (layer,) = layers_of([entry])
        problem = layer.problem(which)
        # Most layers of a network are large, and the small ones take little of its time.
        large = problem.flops > _MOST_FLOPS / 8 or problem.nbytes > _MOST_BYTES / 8 or random.random() < 0.15
        if large and problem.flops < _MOST_FLOPS and _LEAST_BYTES < problem.nbytes < _MOST_BYTES:
            return layer
