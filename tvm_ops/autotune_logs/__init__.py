"""In a checkout, leads to the top-level folder `autotune_logs/`. A wheel holds that folder here instead."""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parents[2] / "autotune_logs")]
