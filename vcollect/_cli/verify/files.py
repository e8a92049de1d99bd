"""Read a user's tensor from a .pt or .npy file, without running any code that the file holds."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vcollect._cli.errors import UsageError
from vcollect._cli.output import dtype_text, error_text, shape_text
from vcollect._ops.arguments import FLOAT_DTYPES

INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint32, torch.uint16, torch.uint8)
NPY_MAGIC, ZIP_MAGIC, PICKLE_MAGIC = b"\x93NUMPY", b"PK\x03\x04", b"\x80"
HOW_TO_SAVE = "save one tensor with torch.save or numpy.save"


def load_floats(path: str) -> Tensor:
    """The file's one tensor: on the CPU, dense, of floats, and with at least one dimension and element."""
    tensor = _load(path, FLOAT_DTYPES)
    if tensor.ndim == 0:
        raise UsageError(f"{path} holds a scalar, expected a tensor with at least one dimension")
    if tensor.numel() == 0:
        raise UsageError(f"{path} holds no elements: its shape is {shape_text(tensor.shape)}")
    # Both sides would give NaN, and agree without having computed anything.
    reject_where(tensor.isnan(), tensor, path, "expected numbers")
    return tensor


def load_integers(path: str) -> Tensor:
    """The file's one tensor of integers: on the CPU, dense, and as int64."""
    return _load(path, INTEGER_DTYPES).long()


def require_same_shape(path: str, tensor: Tensor, other_path: str, other: Tensor) -> None:
    if tensor.shape != other.shape:
        shapes = f"{path} is {shape_text(tensor.shape)} and {other_path} is {shape_text(other.shape)}"
        raise UsageError(f"the shapes differ: {shapes}")


def reject_where(bad: Tensor, tensor: Tensor, path: str, expected: str) -> None:
    """Raise if any element is marked in `bad`, naming the first."""
    if bad.any():
        first = torch.unravel_index(bad.flatten().byte().argmax(), bad.shape)
        value = format(tensor[first].item(), "g" if tensor.is_floating_point() else "d")
        raise UsageError(f"{path} holds {value} at {[int(i) for i in first]}, {expected}")


def _load(path: str, dtypes: Sequence[torch.dtype]) -> Tensor:
    tensor = _only_tensor(_read(path, dtypes), path).detach()
    if tensor.is_meta or tensor.is_nested:
        raise UsageError(
            f"{path} holds a {'meta' if tensor.is_meta else 'nested'} tensor, expected a dense one"
        )
    _require_dtype(path, dtype_text(tensor.dtype), dtypes)
    return tensor.to_dense()


def _read(path: str, dtypes: Sequence[torch.dtype]) -> object:
    """The file's content. Its first bytes tell the format, since names mislead (.pth, .bin, none)."""
    try:
        with Path(path).open("rb") as file:
            if not file.seekable():
                raise UsageError(f"{path} is a pipe, expected a regular file")
            magic = file.read(len(NPY_MAGIC))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if not magic:
        raise UsageError(f"{path} is empty")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the loaders' advice would bury the one line that names the cause
        if magic == NPY_MAGIC:
            return _read_npy(path, dtypes)
        if magic.startswith(ZIP_MAGIC):
            _check_archive(path)
            return _read_pt(path)
    if magic.startswith(PICKLE_MAGIC):  # recent versions of torch cannot read either with weights_only
        raise UsageError(f"{path} is a plain pickle, or in the format of torch before 1.6: {HOW_TO_SAVE}")
    raise UsageError(f"{path} is not a .pt or .npy file: {HOW_TO_SAVE}")


def _read_npy(path: str, dtypes: Sequence[torch.dtype]) -> Tensor:
    try:
        array = np.load(path, allow_pickle=False)
    except Exception as error:  # a damaged header fails in numpy's parser, in many ways
        if "allow_pickle" in str(error):
            raise UsageError(f"{path} holds pickled objects, which are not loaded: {HOW_TO_SAVE}") from None
        raise _damaged(path, error) from None
    _require_dtype(path, array.dtype.name, dtypes)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))


def _check_archive(path: str) -> None:
    """Raise unless the zip file is a whole one from torch.save."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [Path(name).name for name in archive.namelist()]
    except Exception as error:
        raise _damaged(path, error) from None
    if "data.pkl" not in names or "constants.pkl" in names:
        npz = any(name.endswith(".npy") for name in names)
        kind = "an .npz archive" if npz else "a TorchScript model" if "data.pkl" in names else "a zip archive"
        raise UsageError(f"{path} is {kind}: {HOW_TO_SAVE}")


def _read_pt(path: str) -> object:
    try:
        with Path(path).open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise UsageError(
                f"{path} holds a pickled {found[1]}, which is not loaded: {HOW_TO_SAVE}"
            ) from None
        if isinstance(error, pickle.UnpicklingError):
            raise UsageError(
                f"{path} is damaged, or pickled in a way that is not loaded: {HOW_TO_SAVE}"
            ) from None
        raise _damaged(path, error) from None


def _only_tensor(content: object, path: str) -> Tensor:
    """The tensor itself, or the only one in a dict, list or tuple."""
    if isinstance(content, Tensor):
        return content
    if isinstance(content, Mapping | list | tuple):
        values = content.values() if isinstance(content, Mapping) else content
        tensors = [value for value in values if isinstance(value, Tensor)]
        if len(tensors) == 1 and not any(isinstance(value, Mapping | list | tuple) for value in values):
            return tensors[0]
    if isinstance(content, Mapping):
        keys = ", ".join(map(repr, list(content)[:4])) + (", ..." if len(content) > 4 else "")
        raise UsageError(f"{path} holds a dict with keys [{keys}], expected one tensor: {HOW_TO_SAVE}")
    raise UsageError(f"{path} holds an object of type {type(content).__name__}, expected one tensor")


def _damaged(path: str, error: Exception) -> UsageError:
    return UsageError(f"{path} is truncated or damaged ({error_text(error)[:120]})")


def _require_dtype(path: str, name: str, dtypes: Sequence[torch.dtype]) -> None:
    names = [dtype_text(dtype) for dtype in dtypes]
    if name not in names:
        raise UsageError(f"{path} holds {name} values, expected one of {', '.join(names)}")
