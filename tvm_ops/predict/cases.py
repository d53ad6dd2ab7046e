"""Which files make up each case, by nnU-Net's names, and where its mask goes."""

import collections
import errno
import os
import re
from pathlib import Path
from typing import NamedTuple

NIFTI = (".nii.gz", ".nii")
ENDINGS = (*NIFTI, ".nrrd", ".mha", ".gipl")


class Case(NamedTuple):
    channels: tuple[Path, ...]
    previous: Path | None  # the mask from a cascade's previous stage
    mask: Path

    def beside_mask(self, ending: str) -> Path:
        return self.mask.with_name(_stem(self.mask) + ending)


def ending_of(path: Path) -> str:
    """In lower case, or "" for a file that is no scan."""
    return next(filter(path.name.lower().endswith, ENDINGS), "")


def find_cases(
    scans: Path, masks: Path, previous: Path | None, channels: int, ending: str
) -> tuple[list[Case], list[str]]:
    """Those that can run, and what is wrong with the others. A mask has that `ending` unless it is named."""
    groups = _groups(scans, channels)
    names_one_mask = bool(ending_of(masks)) and not masks.is_dir()
    if names_one_mask and len(groups) > 1:
        raise ValueError(f"{scans} holds {len(groups)} cases, so the masks need a folder, not {masks}")
    earlier = {_stem(path): path for path in _scans_in(previous)} if previous else {}
    given = [*(path for files in groups.values() for _, path in files), *earlier.values()]
    inputs = set(map(_identity, given)) - {None}
    cases, failures = [], []
    for name, files in groups.items():
        mask = masks if names_one_mask else masks / (name + ending)
        try:
            ordered = _in_order(name, files, channels)
            if previous and name not in earlier:
                raise ValueError(f"{previous} holds no {name + ending} from the previous stage")
            if _identity(mask) in inputs:
                raise ValueError(f"its mask would overwrite the input {mask}: choose another output")
            cases.append(Case(ordered, earlier.get(name), mask))
        except ValueError as error:
            failures.append(f"{files[0][1]}: {error}")
    return cases, failures


def _groups(scans: Path, channels: int) -> dict[str, list[tuple[int, Path]]]:
    """By case, each file with its channel."""
    if scans.is_dir():
        if not (files := _scans_in(scans)):
            raise ValueError(f"{scans} holds no scan: expected names that end in {', '.join(ENDINGS)}")
    elif not scans.exists():
        raise FileNotFoundError(errno.ENOENT, "there is no such scan or folder", str(scans))
    elif not ending_of(scans):
        raise ValueError(f"{scans} is no scan: expected a name that ends in {', '.join(ENDINGS)}")
    elif channels > 1:
        files = [path for path in _scans_in(scans.parent) if _split(path)[0] == _split(scans)[0]] or [scans]
    else:
        files = [scans]
    numbered = {_split(path)[0] for path in files if _stem(path).endswith("_0000")}
    groups = collections.defaultdict(list)
    for path in files:
        name, channel = _split(path)
        if channels == 1 and name not in numbered:  # as in scan_2024
            name, channel = _stem(path), 0
        groups[name].append((channel, path))
    return groups


def _in_order(name: str, files: list[tuple[int, Path]], channels: int) -> tuple[Path, ...]:
    found: dict[int, Path] = {}
    for channel, path in files:
        if channel >= channels:
            raise ValueError(
                f"{path.name} is named as channel {channel}, and the model takes only {channels}"
            )
        if found.setdefault(channel, path) != path:
            raise ValueError(f"{found[channel].name} and {path.name} are both channel {channel} of one case")
    if missing := [f"{name}_{channel:04}" for channel in range(channels) if channel not in found]:
        raise ValueError(
            f"a channel is missing: the model takes {channels}, and found no {', '.join(missing)}"
        )
    return tuple(found[channel] for channel in range(channels))


def _scans_in(folder: Path) -> list[Path]:
    """Without hidden files, such as the ._ ones of macOS."""
    paths = sorted(folder.iterdir())
    return [path for path in paths if ending_of(path) and path.name[0] != "." and not path.is_dir()]


def _stem(path: Path) -> str:
    return path.name[: -len(ending_of(path))]


def _split(path: Path) -> tuple[str, int]:
    match = re.fullmatch(r"(.+)_([0-9]{4})", _stem(path), re.DOTALL)
    return (match[1], int(match[2])) if match else (_stem(path), 0)


def _identity(path: Path) -> tuple[int, int] | None:
    """The same under every link and spelling."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
