"""A case's files as nnU-Net's readers give them: axes z, y, x, and turned to RAS by those that reorient."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tvm_ops.predict.cases import NIFTI, Case, ending_of
from tvm_ops.predict.formats import Image, library, read_image

_FLAT = 999  # the thickness of a 2D image, in its widest pixels
_LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])


class Reader(NamedTuple):
    """The two libraries differ in the spacing and the orientation that they take from one header."""

    itk: bool
    reorients: bool


READERS = {
    "SimpleITKIO": Reader(itk=True, reorients=False),
    "SimpleITKIOWithReorient": Reader(itk=True, reorients=True),
    "NibabelIO": Reader(itk=False, reorients=False),
    "NibabelIOWithReorient": Reader(itk=False, reorients=True),
}


class Orientation(NamedTuple):
    """For each of x, y and z, the file's axis that it is, and whether that runs backwards."""

    axes: tuple[int, ...] = (0, 1, 2)
    flipped: tuple[bool, ...] = (False, False, False)

    def view(self, array: np.ndarray) -> np.ndarray:
        """Of an array that ends in the file's z, y, x."""
        turned = np.moveaxis(array, [-1 - axis for axis in self.axes], [-1, -2, -3])
        return np.flip(turned, tuple(-1 - axis for axis in range(3) if self.flipped[axis]))


class Channel:
    """One file. `voxels`, `spacing` and `affine` are as the reader gives them, and `image` as stored."""

    def __init__(self, path: Path, reader: Reader, mask_ending: str) -> None:
        self.path, self._reader = path, reader
        self.image = image = read_image(path, with_grid=reader.itk or mask_ending not in NIFTI)
        self.stored = image.voxels.reshape(-1, *image.voxels.shape[-2:])
        self._by_itk = reader.itk or not image.nifti
        self.stored_affine = _affine_of(image) if self._by_itk else image.nifti.affine
        spacing = image.grid.spacing if self._by_itk and image.grid else image.nifti.header.get_zooms()
        spacing = np.abs(spacing[: image.voxels.ndim], dtype=float)
        if not (np.isfinite([*spacing, *self.stored_affine.flat]).all() and spacing.all()):
            raise ValueError(f"its header has no usable geometry: the spacing is {_shown(spacing)}")
        if len(spacing) == 2:
            spacing = np.append(spacing, _FLAT * spacing.max())
        self.orientation = self.to_ras() if reader.reorients else Orientation()
        if self.orientation != Orientation() and not self._by_itk:  # nibabel then makes a new header
            spacing = np.linalg.norm(self.stored_affine[:3, :3], axis=0).astype(np.float32)
        self.voxels = self.orientation.view(self.stored)
        self.spacing = tuple(float(spacing[axis]) for axis in self.orientation.axes)[::-1]
        indices = np.eye(4)[:, [*self.orientation.axes, 3]]
        for axis in np.flatnonzero(self.orientation.flipped):
            indices[:, 3] += indices[:, axis] * (self.voxels.shape[-1 - axis] - 1)
            indices[:, axis] *= -1
        self.affine = self.stored_affine @ indices

    def to_ras(self) -> Orientation:
        if self.image.voxels.ndim == 2:
            return Orientation()
        if self._reader.itk:
            code = self._itk_code()
            axes = [next(at for at in range(3) if code[at] in ends) for ends in ("RL", "AP", "SI")]
            return Orientation(tuple(axes), tuple(code[axis] not in "RAS" for axis in axes))
        towards, signs = library("nibabel").io_orientation(self.stored_affine).T
        if np.isnan(towards).any():
            raise ValueError("its header has no usable geometry: the affine is singular")
        axes = np.argsort(towards).tolist()
        return Orientation(tuple(axes), tuple(bool(signs[axis] < 0) for axis in axes))

    def properties(self) -> dict[str, Any]:
        """What nnU-Net's writer needs to place a mask."""
        if not self._reader.itk:
            turned = {"reoriented_affine": self.affine} if self._reader.reorients else {}
            found = {"nibabel_stuff": {"original_affine": self.stored_affine, **turned}}
        elif self._reader.reorients and self.image.voxels.ndim == 3:
            affine, spacing = _LPS_TO_RAS @ self.affine, self.spacing[::-1]
            direction = tuple((affine[:3, :3] / spacing).ravel().tolist())
            grid = {"spacing": spacing, "origin": tuple(affine[:3, 3].tolist()), "direction": direction}
            found = {"sitk_stuff": grid | {"original_orientation": self._itk_code()}}
        else:
            assert self.image.grid
            found = {"sitk_stuff": self.image.grid._asdict()}
        return found | {"spacing": list(self.spacing)}

    def _itk_code(self) -> str:
        assert self.image.grid
        orient = library("SimpleITK").DICOMOrientImageFilter
        return orient.GetOrientationFromDirectionCosines(self.image.grid.direction)


class Scan(NamedTuple):
    channels: Sequence[Channel]
    previous: Channel | None


def read_scan(case: Case, reader: Reader) -> Scan:
    """Raises ValueError with the name of the file that is at fault."""
    files: list[Channel] = []
    for path in filter(None, (*case.channels, case.previous)):
        try:
            files.append(Channel(path, reader, ending_of(case.mask)))
            _check_alike(files[0], files[-1])
        except (MemoryError, OSError, ValueError) as error:
            raise ValueError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    return Scan(files[: len(case.channels)], files[-1] if case.previous else None)


def _check_alike(first: Channel, other: Channel) -> None:
    if first.voxels.shape != other.voxels.shape:
        own, wanted = (_shown(each.voxels.shape[::-1]) for each in (other, first))
        raise ValueError(f"its shape is {own}, and that of {first.path.name} is {wanted}")
    if not np.allclose(first.spacing, other.spacing):
        own, wanted = (_shown(each.spacing[::-1]) for each in (other, first))
        raise ValueError(f"its spacing is {own}, and that of {first.path.name} is {wanted}")
    if not np.allclose(first.affine, other.affine, atol=1e-3):
        warnings.warn(f"{other.path} differs from {first.path.name} in origin or direction", stacklevel=1)


def _affine_of(image: Image) -> np.ndarray:
    assert image.grid
    affine, rank = np.eye(4), len(image.grid.spacing)
    affine[:rank, :rank] = np.reshape(image.grid.direction, (rank, rank)) * image.grid.spacing
    affine[:rank, 3] = image.grid.origin
    return _LPS_TO_RAS @ affine


def _shown(numbers: Any) -> str:
    return "x".join(f"{each:.7g}" for each in numbers)
