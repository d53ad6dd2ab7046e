"""Every class's probabilities for a whole scan, which may be more than memory holds."""

import math
import os
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tvm_ops.runtime.folders import replacing


def zeros_on_disk(shape: Sequence[int], folder: Path) -> np.ndarray:
    """In a file with no name, which ends with the array."""
    with tempfile.TemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, 4 * math.prod(shape))  # else a full disk would be a SIGBUS
        return np.asarray(np.memmap(file, np.float32, "r+", shape=tuple(shape)))


def save_npz(path: Path, probabilities: np.ndarray) -> None:
    """As `np.savez_compressed`, whose level takes several times as long."""
    with (
        replacing(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("probabilities.npy", "w", force_zip64=True) as entry,
    ):
        np.lib.format.write_array(entry, probabilities)
