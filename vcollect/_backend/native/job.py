"""Packs the `Job` of kernels/job.h."""

import functools
import struct
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from vcollect._backend.native import structs
from vcollect._backend.native.structs import MEMBER_ALIGNMENT, Field, Struct, format_of_slots, round_up
from vcollect._backend.native.variants import Variant
from vcollect._backend.native.work import Work
from vcollect._backend.passes import Params

_VALUE_TYPES = {torch.float32: "kFloat32", torch.bfloat16: "kBfloat16", torch.float16: "kFloat16"}
_ARGUMENT_KINDS = ("Scalar", "Option", "PerRow")
_TENSOR_TYPES = {
    "float": (torch.float32,),
    "int64_t": (torch.int64,),
    "uint8_t": (torch.uint8, torch.bool),
}
WORKSPACE = ("part_states", "partial_totals", "counters", "threads")
"""The order in which an executor gives the fields of the workspace."""
NO_WORKSPACE = (0,) * len(WORKSPACE)


def declared(name: str) -> Struct:
    return structs.read("job.h", name)


class Arguments:
    """The values that a kernel's argument is packed from, as a list that each call copies and completes."""

    def __init__(self, variant: Variant, leading: Sequence[Any], constants: Params) -> None:
        """`leading` comes before the parameters. `constants` are those that no call gives."""
        self._template = list(leading)
        entries = []
        for _, field in _param_fields(variant):
            entries.append((len(self._template), field.name, _kind(field)))
            self._template += [0] * len(_slots(0, field))
        self._open = [entry for entry in entries if entry[1] in constants]
        self._template = self.new(constants)
        self._open = [entry for entry in entries if entry[1] not in constants]

    def index_of(self, name: str) -> int:
        """Where a parameter that is still open has its value or its address."""
        return next(index for index, each, _ in self._open if each == name)

    def new(self, params: Params) -> list[Any]:
        """A list with the parameters that are still open. Tensors among them have to be contiguous."""
        values = self._template.copy()
        for index, name, kind in self._open:
            x = params[name]
            if kind == "pointer":
                values[index] = x.data_ptr()
            elif kind == "Optional":
                values[index] = 0 if x is None else x.data_ptr()
            elif kind == "PerRow":
                if x is not None:
                    values[index], values[index + 1] = x.data_ptr(), x.numel() > 1
            elif kind == "number":
                values[index] = x
            elif isinstance(x, torch.Tensor):  # for a Scalar or an Option
                values[index] = x.data_ptr()
            else:
                values[index + 1] = x
        return values


def arguments_for(work: Work, constants: Params, layout_and_plan: bytes) -> Arguments:
    """In order: the addresses of the tensors and of the results, `value_type`, the fields of the workspace, a
    packer's `layout_and_plan`, and the parameters."""
    value_type = structs.constant("job.h", _VALUE_TYPES[work.value_dtype])
    addresses = [0] * (sum(work.present) + len(work.results))
    return Arguments(work.variant, [*addresses, value_type, *NO_WORKSPACE, layout_and_plan], constants)


def check_tensors(
    dtypes_of: Mapping[str, tuple[torch.dtype, ...]], params: Params, device: torch.device
) -> None:
    """A kernel would misread a tensor that does not have its `tensor_dtypes`."""
    for name, dtypes in dtypes_of.items():
        x = params[name]
        if (
            type(x) is not float
            and isinstance(x, torch.Tensor)
            and (x.dtype not in dtypes or x.device != device)
        ):
            raise TypeError(f"{name} is {x.dtype} on {x.device}; expected {dtypes[0]} on {device}")


@functools.cache
def tensor_dtypes(variant: Variant) -> dict[str, tuple[torch.dtype, ...]]:
    """What each parameter that can be a tensor has to hold."""
    tensors = {field.name: field for _, field in _param_fields(variant) if _kind(field) != "number"}
    # The nested kinds hold floats. The others are `const T*` or `Optional<const T>`.
    return {
        name: _TENSOR_TYPES["float" if field.nested else field.type.rstrip("*>").split()[-1]]
        for name, field in tensors.items()
    }


def is_scheduled(variant: Variant, tensor_params: Collection[str]) -> bool:
    """Whether any of its options is among the parameters that are tensors."""
    return any(field.type == "Option" and field.name in tensor_params for _, field in _param_fields(variant))


class Packer:
    """Turns a list of `Arguments` into the Job of one launch."""

    def __init__(self, work: Work, plan: bytes) -> None:
        self.layout_and_plan = declared("Layout").pack(work.layout) + plan
        addresses = [(8 * index, "Q") for index, is_present in enumerate(work.present) if is_present]
        self.pack = struct.Struct(
            "="
            + format_of_slots(addresses, declared("Tensors").size)
            + _format_of("Results", [*work.results, "value_type"])
            + _format_of("Workspace", WORKSPACE)
            + f"{round_up(len(self.layout_and_plan), MEMBER_ALIGNMENT)}s"
            + _params_format(work.variant)
        ).pack


class ParamPacker:
    """Packs a pass alone, for a kernel that takes no Job."""

    def __init__(self, variant: Variant) -> None:
        self.tensors = tensor_dtypes(variant)
        self._arguments = Arguments(variant, (), {})
        self._pack = struct.Struct("=" + _params_format(variant)).pack

    def pack(self, params: Params) -> bytes:
        return self._pack(*self._arguments.new(params))


def workspace_slice(work: Work) -> slice:
    """Where in a list of `Arguments` the fields of the workspace are."""
    start = sum(work.present) + len(work.results) + 1
    return slice(start, start + len(WORKSPACE))


def _params_format(variant: Variant) -> str:
    slots = [slot for offset, field in _param_fields(variant) for slot in _slots(offset, field)]
    return format_of_slots(
        slots, sum(round_up(each.size, MEMBER_ALIGNMENT) for each in variant.param_structs)
    )


def _param_fields(variant: Variant) -> Iterator[tuple[int, Field]]:
    start = 0
    for params in variant.param_structs:
        yield from _leaves(params, start)
        start += round_up(params.size, MEMBER_ALIGNMENT)


def _kind(field: Field) -> str:
    if field.type.endswith("*"):
        return "pointer"
    return field.type.partition("<")[0] if field.nested or field.code == "Q" else "number"


def _slots(offset: int, field: Field) -> list[tuple[int, str | None]]:
    """The offset and the code of each value that a parameter is packed from."""
    if field.nested is None:
        return [(offset, field.code)]
    return [(offset + part.offset, part.code) for part in field.nested.fields]


def _leaves(params: Struct, start: int) -> Iterator[tuple[int, Field]]:
    """The fields that a call names, with their offsets. Those of a nested struct go by their own names."""
    for field in params.fields:
        assert field.length is None
        if field.nested and field.type not in _ARGUMENT_KINDS:
            yield from _leaves(field.nested, start + field.offset)
        else:
            yield start + field.offset, field


def _format_of(name: str, fields: Sequence[str]) -> str:
    by_name = {field.name: field for field in declared(name).fields}
    return format_of_slots(
        [(by_name[field].offset, by_name[field].code) for field in fields], declared(name).size
    )
