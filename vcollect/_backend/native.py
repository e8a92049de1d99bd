"""Calls a pass of a native library through the C interface of kernels/abi.h."""

import ctypes
import functools
import struct
from collections.abc import Sequence

import torch

from vcollect._backend import layout, selection, torch_private
from vcollect._backend.kernels import KERNELS, NATIVE_DTYPES

_MAX_ROW_DATA = 5
_MAX_OPTIONS = 7
_TYPE_CODES = {dtype: code for code, dtype in enumerate(NATIVE_DTYPES)}

Operand = tuple[torch.dtype, tuple[int, ...]]
"""A tensor's dtype and strides."""


class Plan:
    """One pass, bound to one layout. Everything but the addresses is worked out once, here."""

    def __init__(
        self, library: ctypes.CDLL, name: str, described: bytes, device: torch.device, kept: tuple[int, ...]
    ) -> None:
        self.kept = kept
        self._empty = 0 in kept
        self._library = library
        self._function = library[f"vc_{name}"]
        self._function.restype = ctypes.c_int64
        self._layout = described
        self.device = device
        self._cuda_index = device.index if device.type == "cuda" else None
        self._scratch_size = 0

    def run(
        self,
        tensors: Sequence[torch.Tensor | None],
        row_data: Sequence[torch.Tensor | None],
        options: Sequence[float],
        value: torch.Tensor | None = None,
        state: torch.Tensor | None = None,
        partial_sums: ctypes.c_int64 | None = None,
    ) -> None:
        """Runs the pass; on CUDA, queues it on the current stream."""
        if self._empty:
            return
        index, scratch_size = self._cuda_index, self._scratch_size
        stream = scratch = 0
        if index is None:
            holder = torch.empty(scratch_size, dtype=torch.float32, device="cpu") if scratch_size else None
            scratch = 0 if holder is None else holder.data_ptr()
        elif index != torch_private.cuda_device():
            # Torch switches back without creating a context on a GPU that the program never uses.
            with torch.cuda.device(index):
                self.run(tensors, row_data, options, value, state, partial_sums)
            return
        else:
            stream = torch_private.cuda_stream(index)
            scratch = torch_private.cuda_allocate(4 * scratch_size, stream) if scratch_size else 0
        try:
            call = _call_struct(len(tensors), len(row_data), len(options)).pack(
                stream,
                torch.get_num_threads() if index is None else index,
                scratch,
                scratch_size,
                0 if state is None else state.data_ptr(),
                0 if state is None else state.shape[-1],
                0 if value is None else value.data_ptr(),
                0 if value is None else _TYPE_CODES[value.dtype],
                0 if partial_sums is None else ctypes.addressof(partial_sums),
                *[0 if tensor is None else tensor.data_ptr() for tensor in (*tensors, *row_data)],
                *options,
            )
            result = self._function(self._layout, call)
        finally:
            if scratch and index is not None:  # safe already: the allocator reuses it only on this stream
                torch_private.cuda_free(scratch)
        if result < 0:
            raise RuntimeError(f"{self._function.__name__} failed on {self.device}: {self._error(result)}")
        if result > 0:
            self._scratch_size = result
            self.run(tensors, row_data, options, value, state, partial_sums)

    def _error(self, code: int) -> str:
        describe = self._library["vc_error"]
        describe.restype = ctypes.c_char_p
        return str(describe(ctypes.c_int64(code)).decode())


@functools.cache
def _call_struct(tensors: int, row_data: int, options: int) -> struct.Struct:
    """`vc_call`, with zeros in the slots that are not used."""
    arrays = [
        (tensors, "Q", layout.MAX_TENSORS),
        (row_data, "Q", _MAX_ROW_DATA),
        (options, "d", _MAX_OPTIONS),
    ]
    return struct.Struct("9Q" + "".join(f"{used}{kind}{8 * (slots - used)}x" for used, kind, slots in arrays))


def plan(kernel: str, name: str, tensors: Sequence[torch.Tensor], dims: tuple[int, ...]) -> Plan | None:
    """The plan for the pass `name` over these inputs and outputs, or None where plain torch has to serve."""
    operands = [(x.dtype, x.stride()) for x in tensors]
    return _plan(kernel, name, tensors[0].device, selection.setting(), tensors[0].shape, dims, *operands)


@functools.lru_cache(maxsize=4096)
def _plan(
    kernel: str,
    name: str,
    device: torch.device,
    choice: str | None,
    shape: tuple[int, ...],
    dims: tuple[int, ...],
    *operands: Operand,
) -> Plan | None:
    dtypes = [dtype for dtype, _ in operands]
    if any(dtype not in NATIVE_DTYPES for dtype in dtypes):
        return None
    library = selection.library(kernel, tuple(dtypes[: KERNELS[kernel].inputs]), device, choice)
    strides = [strides for _, strides in operands]
    described = layout.describe(shape, strides, dims, columns=KERNELS[kernel].columns)
    if library is None or described is None:
        return None
    return Plan(library, name, described, device, layout.result_shape(shape, dims))


@functools.lru_cache(maxsize=4096)
def merge_plan(
    kernel: str,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    choice: str | None,
    parts: int,
    rows: int,
) -> Plan | None:
    """The plan for merging `parts` states for each of `rows` rows, with the library of those input dtypes."""
    library = selection.library(kernel, dtypes, device, choice)
    described = layout.describe((rows, parts), [(1, rows)], (1,), columns=False)
    if library is None or described is None:
        return None
    return Plan(library, "reduce_merge", described, device, (rows,))


def flat_plan(library: ctypes.CDLL, flat: torch.Tensor) -> Plan:
    """The plan for reducing a 1-D tensor with a library that is not in the list of kernels."""
    described = layout.describe(flat.shape, [flat.stride()], (0,), columns=False)
    assert described is not None
    return Plan(library, "reduce", described, flat.device, ())
