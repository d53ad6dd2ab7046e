"""How many threads a model's kernels run on."""

import functools
import os

import torch

from tvm_ops.runtime import limits

_UNCHOSEN = None if "OMP_NUM_THREADS" in os.environ else torch.get_num_threads()
_usable_cpus = functools.cache(limits.usable_cpus)


def thread_count() -> int:
    """PyTorch's, except that its default ignores a container's CPU quota."""
    threads = torch.get_num_threads()
    return min(threads, _usable_cpus()) if threads == _UNCHOSEN else threads
