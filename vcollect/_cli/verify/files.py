"""Take a user's tensor from `FILE` or `FILE:NAME`, and refuse one that `verify` cannot use."""

import os
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from vcollect._cli.errors import UsageError, needing_memory
from vcollect._cli.output import dtype_text, shape_text
from vcollect._cli.verify import formats
from vcollect._ops.arguments import FLOAT_DTYPES

INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint32, torch.uint16, torch.uint8)
FILE_HELP = f"a {formats.FORMATS} file, or FILE:NAME for one of several tensors"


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


def _load(source: str, dtypes: Sequence[torch.dtype]) -> Tensor:
    path, name = _split_name(source)
    with needing_memory(f"load {source}"):
        content = formats.read(path)
        tensor = _only_tensor(content if name is None else _entry(content, path, name), source)
        if isinstance(tensor, np.ndarray):
            _require_dtype(source, tensor.dtype.name, dtypes)
            return torch.from_numpy(tensor.astype(tensor.dtype.newbyteorder("="), copy=False))
        if tensor.is_meta or tensor.is_nested:
            kind = "meta" if tensor.is_meta else "nested"
            raise UsageError(f"{source} holds a {kind} tensor, expected a dense one")
        _require_dtype(source, dtype_text(tensor.dtype), dtypes)
        return tensor.detach().to_dense()


def _split_name(source: str) -> tuple[str, str | None]:
    """The file and the name in `FILE:NAME`. Both may hold colons, so the longest path that exists wins."""
    path = source
    # Unlike Path.exists, this does not raise for a folder that may not be read.
    while not os.path.exists(path):  # noqa: PTH110
        path, colon, _ = path.rpartition(":")
        if not colon:
            return source, None
    return path, None if path == source else source[len(path) + 1 :]


def _entry(content: object, path: str, name: str) -> object:
    if not isinstance(content, Mapping):
        raise UsageError(f"{path} holds no named tensors: leave out ':{name}'")
    for key in content:
        if str(key) == name:
            return content[key]
    raise UsageError(f"{path} has no {name!r}, only the keys {_keys_text(content)}")


def _only_tensor(content: object, source: str) -> Tensor | np.ndarray:
    """The tensor itself, or the only one in an archive, dict, list or tuple."""
    if isinstance(content, formats.NamedArrays):
        if len(content) == 1:
            (content,) = content.values()
    elif isinstance(content, Mapping | list | tuple):
        values = content.values() if isinstance(content, Mapping) else content
        tensors = [value for value in values if isinstance(value, Tensor)]
        if len(tensors) == 1 and not any(isinstance(value, Mapping | list | tuple) for value in values):
            return tensors[0]
    if isinstance(content, Tensor | np.ndarray):
        return content
    if isinstance(content, Mapping):
        remedy = f"name a tensor at the file's top level as FILE:NAME, or {formats.HOW_TO_SAVE}"
        raise UsageError(f"{source} holds the keys {_keys_text(content)}, expected one tensor: {remedy}")
    raise UsageError(f"{source} holds an object of type {type(content).__name__}, expected one tensor")


def _keys_text(content: Mapping[object, object]) -> str:
    return "[" + ", ".join(map(repr, list(content)[:8])) + (", ...]" if len(content) > 8 else "]")


def _require_dtype(path: str, name: str, dtypes: Sequence[torch.dtype]) -> None:
    names = [dtype_text(dtype) for dtype in dtypes]
    if name not in names:
        raise UsageError(f"{path} holds {name} values, expected one of {', '.join(names)}")
