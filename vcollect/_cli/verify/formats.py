"""Read a .pt, .safetensors, .npy or .npz file, without running any code that it holds."""

import contextlib
import functools
import pickle
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from vcollect._cli.errors import UsageError, is_out_of_memory
from vcollect._cli.output import error_text

NPY_MAGIC, ZIP_MAGIC, PICKLE_MAGIC = b"\x93NUMPY", b"PK\x03\x04", b"\x80"
FORMATS = ".pt, .safetensors, .npy or .npz"
HOW_TO_SAVE = "save one tensor with torch.save or numpy.save"
ONE_SAVE_EACH = "save each to a file of its own, or all by name with numpy.savez or torch.save"


class NamedArrays(Mapping[str, object]):
    """The arrays of an archive. Only one that is asked for is read, since a checkpoint can be large."""

    def __init__(self, names: list[str], read: Callable[[str], object]) -> None:
        self._names = names
        self._read = read

    def __getitem__(self, name: str) -> object:
        return self._read(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def read(path: str) -> object:
    """The file's content. Its first bytes tell the format, since names mislead (.pth, .bin, none)."""
    try:
        with Path(path).open("rb") as file:
            if not file.seekable():
                raise UsageError(f"{path} is a pipe, expected a regular file")
            start = file.read(9)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if not start:
        raise UsageError(f"{path} is empty")
    with _reading(path):
        # Safetensors has no magic number. It starts with the length of its JSON header, in 8 bytes.
        if start[4:] == b"\0\0\0\0{":
            return _read_safetensors(path)
        if start.startswith(NPY_MAGIC):
            with Path(path).open("rb") as file:
                return _read_array(file, path)
        if start.startswith(ZIP_MAGIC):
            return _read_zip(path)
    if start.startswith(PICKLE_MAGIC):  # recent versions of torch cannot read either with weights_only
        raise UsageError(f"{path} is a plain pickle, or in the format of torch before 1.6: {HOW_TO_SAVE}")
    raise UsageError(f"{path} is not a {FORMATS} file: {HOW_TO_SAVE}")


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    """Turn a loader's failure into one line. A damaged file can fail there with almost any exception."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the loaders' advice would bury the line that names the cause
            yield
    except Exception as error:
        if isinstance(error, UsageError) or is_out_of_memory(error):
            raise
        if "allow_pickle" in str(error):
            cause = f"holds pickled objects, which are not loaded: {HOW_TO_SAVE}"
        elif found := re.search(r"GLOBAL (\S+)", str(error)):
            cause = f"holds a pickled {found[1]}, which is not loaded: {HOW_TO_SAVE}"
        elif isinstance(error, pickle.UnpicklingError):
            cause = f"is damaged, or pickled in a way that is not loaded: {HOW_TO_SAVE}"
        else:
            cause = f"is truncated or damaged ({error_text(error)[:120]})"
        raise UsageError(f"{path} {cause}") from None


def _read_array(file: IO[bytes], path: str) -> object:
    array = np.lib.format.read_array(file, allow_pickle=False)
    # Calling numpy.save twice on one open file appends a second array, which numpy.load would not mention.
    rest = file.read(len(NPY_MAGIC))
    if rest == NPY_MAGIC:
        raise UsageError(f"{path} holds more than one array: {ONE_SAVE_EACH}")
    if rest:
        raise UsageError(f"{path} is damaged: it goes on after the end of its array")
    return array


def _read_zip(path: str) -> object:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    # A zip file is read from its end, so whatever was saved before the last archive would go unnoticed.
    if all(member.header_offset > 0 for member in members):
        raise UsageError(f"{path} holds more than one archive: {ONE_SAVE_EACH}")
    names = [Path(member.filename).name for member in members]
    if all(name.endswith(".npy") for name in names):
        arrays = [member.filename.removesuffix(".npy") for member in members]
        return NamedArrays(arrays, functools.partial(_read_npz_member, path))
    if "data.pkl" not in names or "constants.pkl" in names:
        kind = "a TorchScript model" if "data.pkl" in names else "a zip archive"
        raise UsageError(f"{path} is {kind}: {HOW_TO_SAVE}")
    with Path(path).open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)


def _read_npz_member(path: str, name: str) -> object:
    with _reading(path), zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as file:
        return _read_array(file, path)


def _read_safetensors(path: str) -> NamedArrays:
    try:
        import safetensors
    except ImportError:
        raise UsageError(f"{path} is a safetensors file: run 'pip install safetensors' to read it") from None
    safe_open: Any = safetensors.safe_open

    def read_tensor(name: str) -> object:
        with _reading(path), safe_open(path, "pt") as file:
            return file.get_tensor(name)

    with safe_open(path, "pt") as file:
        return NamedArrays(list(file.keys()), read_tensor)
