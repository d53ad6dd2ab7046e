"""Reads one NIfTI, NRRD, MHA or GIPL file, and encodes an array with its geometry."""

import contextlib
import gzip
import importlib
import io
import math
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tvm_ops.predict.cases import NIFTI, ending_of
from tvm_ops.runtime import limits

_GZIP = b"\x1f\x8b"
_MOST_DEFLATED = 1032  # the bytes that one compressed byte can stand for
_CHUNK_BYTES = 4 << 20
_NIFTI_GEOMETRY = (
    "pixdim", "xyzt_units", "qform_code", "sform_code", "quatern_b", "quatern_c", "quatern_d",
    "qoffset_x", "qoffset_y", "qoffset_z", "srow_x", "srow_y", "srow_z",
)  # fmt: skip


class Grid(NamedTuple):
    """Where ITK places a file's voxels, x first."""

    spacing: tuple[float, ...]
    origin: tuple[float, ...]
    direction: tuple[float, ...]


class Image(NamedTuple):
    voxels: np.ndarray  # z, y, x, or y, x
    nifti: Any  # nibabel's image, for its header and affine; None for another format
    grid: Grid | None  # None if it was not asked for


def library(name: str) -> Any:
    """Imported late, since SimpleITK alone takes 90 MB and NIfTI may not need it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        raise ImportError(f"scans need the {name} package: pip install 'tvm-ops[segment]'") from None


def read_image(path: Path, with_grid: bool) -> Image:
    """Raises ValueError for any but a whole, finite 2D or 3D image."""
    if not path.is_file():
        raise ValueError("it is not a file, or is a link that leads nowhere")
    if not path.stat().st_size:
        raise ValueError("the file is empty")
    if ending_of(path) in NIFTI:
        # ITK reads a cut NIfTI file without complaint, and turns its NaNs into zeros.
        voxels, nifti = _read_nifti(path)
        image = Image(voxels, nifti, _read_with_itk(path, False).grid if with_grid else None)
    else:
        image = _read_with_itk(path, True)
    if image.voxels.dtype.kind == "f":
        with np.errstate(over="ignore"):
            image = image._replace(voxels=image.voxels.astype(np.float32, copy=False))
        if not np.isfinite([image.voxels.min(), image.voxels.max()]).all():
            count = sum(np.count_nonzero(~np.isfinite(plane)) for plane in image.voxels)
            raise ValueError(f"it holds NaN or infinity, in {count:,} of its voxels")
    return image


def encoded(voxels: np.ndarray, ending: str, like: Image | None = None) -> bytes:
    """The content of a file. A PNG is like no image, and has its colours last."""
    if like and like.nifti and ending in NIFTI:
        header = type(like.nifti.header)()
        header.set_data_shape(voxels.shape[::-1])
        header.set_data_dtype(voxels.dtype)
        for field in _NIFTI_GEOMETRY:
            header[field] = like.nifti.header[field]
        nifti, content = type(like.nifti)(voxels.T, None, header), io.BytesIO()
        if ending == ".nii":
            return nifti.to_bytes()
        with gzip.GzipFile(fileobj=content, mode="wb", compresslevel=1, mtime=0) as file:
            nifti.to_stream(file)
        return content.getvalue()
    itk = library("SimpleITK")
    image = itk.GetImageFromArray(voxels, isVector=like is None)
    if like and like.grid:
        image.SetSpacing(like.grid.spacing)
        image.SetOrigin(like.grid.origin)
        image.SetDirection(like.grid.direction)
    with tempfile.TemporaryDirectory(prefix="tvm-ops-") as folder:
        path = Path(folder, f"image{ending}")
        itk.WriteImage(image, str(path), True)
        # ITK may say nothing when the disk is full.
        if like and not np.array_equal(read_image(path, False).voxels, voxels):
            raise OSError(f"the mask could not be written whole in {Path(folder).parent}")
        return path.read_bytes()


def _check_size(sizes: tuple[int, ...], item_bytes: int, most_bytes: int) -> None:
    shown = "x".join(map(str, sizes))
    if len(sizes) not in (2, 3):
        advice = "; give each channel or time point a file of its own" * (len(sizes) > 3)
        raise ValueError(f"it is {len(sizes)}D, of {shown} voxels, and a scan must be 3D{advice}")
    if min(sizes) < 1 or math.prod(sizes) * item_bytes > most_bytes:
        raise ValueError(
            f"its header declares a size of {shown} voxels, which the file cannot hold: it is cut short or "
            "damaged"
        )
    limits.check_fits(math.prod(sizes) * item_bytes, f"its size of {shown} voxels")


def _is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_GZIP)) == _GZIP


def _read_nifti(path: Path) -> tuple[np.ndarray, Any]:
    nibabel, compressed = library("nibabel"), _is_gzip(path)
    try:
        with gzip.open(path) if compressed else path.open("rb") as file:
            start = file.read(nibabel.Nifti2Header.sizeof_hdr)
            kinds = (nibabel.Nifti1Image, nibabel.Nifti2Image)
            if not (kind := next((k for k in kinds if k.header_class.may_contain_header(start)), None)):
                raise ValueError("it has no NIfTI header: it is cut short or in another format")
            nifti = kind.from_stream(file)
            stored = nifti.dataobj
            if stored.dtype.kind not in "iuf":
                raise ValueError(f"its voxels are {nifti.header.get_value_label('datatype')}, not numbers")
            sizes = stored.shape[:3] if set(stored.shape[3:]) == {1} else stored.shape
            most_bytes = path.stat().st_size * (_MOST_DEFLATED if compressed else 1)
            _check_size(sizes, stored.dtype.itemsize, most_bytes)
            file.seek(stored.offset)
            voxels = _read_voxels(file, stored, math.prod(sizes))
            while file.read(_CHUNK_BYTES):  # gzip's checksum is at the end
                pass
    except EOFError:
        raise ValueError(
            "it is cut short: the file ends before the voxels that its header declares"
        ) from None
    except (gzip.BadGzipFile, zlib.error, OverflowError, nibabel.spatialimages.HeaderDataError) as error:
        raise ValueError(f"it is damaged: {error}") from None
    return voxels.reshape(sizes[::-1]), nifti


def _read_voxels(file: Any, stored: Any, count: int) -> np.ndarray:
    """In chunks: nibabel would hold the scan two to five times over, and fill memory for a false header."""
    scaled = (stored.slope, stored.inter) != (1, 0)
    dtype = np.float32 if scaled or stored.dtype.kind == "f" else stored.dtype.newbyteorder("=")
    voxels, step = np.empty(count, dtype), _CHUNK_BYTES // stored.dtype.itemsize
    for start in range(0, count, step):
        part = voxels[start : start + step]
        content = file.read(part.size * stored.dtype.itemsize)
        if len(content) < part.size * stored.dtype.itemsize:
            raise EOFError
        values = np.frombuffer(content, stored.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            part[:] = values.astype(np.float64) * stored.slope + stored.inter if scaled else values
    return voxels


class _Voxels:
    """Keeps an ITK image alive under the array that views it."""

    def __init__(self, image: Any) -> None:
        self._image, self._view = image, library("SimpleITK").GetArrayViewFromImage(image)
        self.__array_interface__ = self._view.__array_interface__


def _read_with_itk(path: Path, with_voxels: bool) -> Image:
    reader = library("SimpleITK").ImageFileReader()
    with _plainly_named(path) as name:
        reader.SetFileName(name)
        try:
            reader.ReadImageInformation()
        except RuntimeError as error:
            reason = str(error).strip().splitlines()[-1].replace(name, path.name)
            raise ValueError(f"its header cannot be read: {reason}") from None
        grid = Grid(reader.GetSpacing(), reader.GetOrigin(), reader.GetDirection())
        if not with_voxels:
            return Image(np.empty(0), None, grid)
        if (components := reader.GetNumberOfComponents()) > 1:
            raise ValueError(
                f"it is 4D, with {components} values a voxel; give each channel a file of its own"
            )
        _check_size(reader.GetSize(), 1, path.stat().st_size * _MOST_DEFLATED)
        try:
            voxels = np.asarray(_Voxels(reader.Execute()))
        except RuntimeError:
            shown = "x".join(map(str, reader.GetSize()))
            raise ValueError(f"it is cut short or damaged: its {shown} voxels cannot be read") from None
    if voxels.dtype.kind not in "iuf":
        raise ValueError(f"its voxels are {voxels.dtype}, not real numbers")
    return Image(voxels, None, grid)


@contextlib.contextmanager
def _plainly_named(path: Path) -> Iterator[str]:
    """ITK goes by the ending, and takes neither mixed case nor a name that is not UTF-8."""
    ending = ending_of(path)
    if ending in NIFTI:
        ending = ".nii.gz" if _is_gzip(path) else ".nii"
    with tempfile.TemporaryDirectory(prefix="tvm-ops-") as folder:
        (link := Path(folder, f"scan{ending}")).symlink_to(path.absolute())
        yield str(link)
