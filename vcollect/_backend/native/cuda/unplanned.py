"""A CUDA kernel whose sizes are arguments of each call, and which may carry a pass.

It serves work that takes milliseconds, and whose number of rows is seldom the same twice.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from vcollect._backend import driver, memory, selection
from vcollect._backend.native import job, structs, torch_private
from vcollect._backend.native.variants import Variant
from vcollect._backend.passes import Params
from vcollect._build import Unit

_JOB_ALIGNMENT = 64


class Kernel(NamedTuple):
    name: str
    header: str
    call: str
    """The device function, with its template's arguments."""
    arguments: str
    """The struct that a call fills in."""
    threads: int
    variant: Variant | None = None
    job: str | None = None
    """The struct of its tensor maps, `arguments` and `pass`, if it has more than `arguments`."""
    tensor_maps: int = 0
    shared_bytes: int = 0

    @property
    def struct(self) -> structs.Struct:
        return structs.read(self.header, self.arguments)

    def unit(self) -> Unit:
        lines, parameter = list(self.struct.assertions()), self.job or self.arguments
        headers, is_scheduled, start = [self.header], False, self.tensor_maps * driver.TENSOR_MAP_BYTES
        if (variant := self.variant) is not None:
            headers, is_scheduled, parameter = (
                [*headers, variant.header],
                variant.scheduled,
                f"{parameter}<Pass>",
            )
            lines += [
                *variant.definition(),
                *[line for each in variant.param_structs for line in each.assertions()],
                f"static_assert(offsetof({parameter}, pass) == {start + self.struct.size});",
            ]
        if self.job is not None:
            lines.append(f"static_assert(offsetof({parameter}, arguments) == {start});")
        # Only a product has tensor maps. Its blocks come in pairs, and each fills a multiprocessor.
        bounds = f"({self.threads}, 1) __cluster_dims__(2, 1, 1)" if self.tensor_maps else f"({self.threads})"
        source = [
            *["#define VC_SCHEDULED"] * is_scheduled,
            *[f'#include "{header}"' for header in headers],
            "namespace vc {",
            *dict.fromkeys(lines),
            f'extern "C" __global__ void __launch_bounds__{bounds}',
            f"{selection.function_name(self.name)}(const __grid_constant__ {parameter} job)",
            f"{{ {self.call}(job); }}",
            "}",
            "",
        ]
        return Unit(self.name, "\n".join(source), is_arch_specific=self.tensor_maps > 0)


class Loaded:
    def __init__(self, kernel: Kernel, function: ctypes.c_void_p, device: torch.device) -> None:
        self._kernel, self._function, self._device = kernel, function, device
        self._pack = kernel.struct.flat_packer()
        self._params = None if kernel.variant is None else job.ParamPacker(kernel.variant)
        if kernel.shared_bytes:
            driver.allow_shared_bytes(function, kernel.shared_bytes, device.index)

    def run(
        self, blocks: int, values: Sequence[Any], params: Params | None = None, tensor_maps: bytes = b""
    ) -> None:
        """`values` are the fields of its struct in order, with a tensor or None for an address."""
        data = tensor_maps + self._pack(
            *[x if type(x) is int else 0 if x is None else x.data_ptr() for x in values]
        )
        if self._params is not None and params is not None:
            # Any copy has to live until the kernel is queued.
            tensors = {
                name: memory.dense(x) for name in self._params.tensors if torch.is_tensor(x := params[name])
            }
            params = {**params, **tensors}
            job.check_tensors(self._params.tensors, params, self._device)
            data += self._params.pack(params)
        kernel, index = self._kernel, self._device.index
        launch = driver.Launch(self._function, index, blocks, kernel.threads, kernel.shared_bytes)
        launch.run(torch_private.cuda_stream(index), data + bytes(_JOB_ALIGNMENT))


def load(kernel: Kernel, device: torch.device) -> Loaded | None:
    """None if it cannot be built."""
    function = selection.load(kernel.unit(), device, selection.setting())
    return Loaded(kernel, function, device) if isinstance(function, ctypes.c_void_p) else None
