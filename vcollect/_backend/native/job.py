"""Packs the `Job` of kernels/job.h, and writes the source of a kernel that takes one."""

import functools
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from vcollect._backend.layout import Layout
from vcollect._backend.native import structs
from vcollect._backend.native.structs import Field, Struct, round_up
from vcollect._backend.native.variants import Variant
from vcollect._backend.passes import Params

_VALUE_TYPES = {torch.float32: "kFloat32", torch.bfloat16: "kBfloat16", torch.float16: "kFloat16"}
_ARGUMENT_KINDS = ("Scalar", "PerRow")
_ALIGNMENT = 8  # of each member of a Job


def declared(name: str) -> Struct:
    return structs.read("job.h", name)


def fits(layout: Layout) -> bool:
    """Whether a Job has room for so many dimensions."""
    return layout.ndim <= structs.constant("job.h", "kMaxDims")


def in_job_order(results: Sequence[str]) -> list[str]:
    return [field.name for field in declared("Results").fields if field.name in results]


class ParamPacker:
    """Takes a pass's parameters out of a call's, as numbers. Tensors have to be contiguous."""

    def __init__(self, variant: Variant) -> None:
        names: list[str] = []
        self._tensors: list[tuple[int, str]] = []
        self.format = ""
        for params in variant.param_structs:
            slots: list[tuple[int, str | None]] = []
            for offset, field in _leaves(params):
                parts = field.nested.fields if field.nested else (field._replace(offset=0),)
                if parts[0].code == "Q":
                    self._tensors.append((len(names), field.type.partition("<")[0]))
                names += [field.name] * len(parts)
                slots += [(offset + part.offset, part.code) for part in parts]
            self.format += _format(slots, params.size)
        # An itemgetter of fewer than two names gives no tuple.
        self._take: Callable[[Params], Any] = (
            operator.itemgetter(*names) if names[1:] else lambda params: [params[name] for name in names]
        )
        self.values = self._with_addresses if self._tensors else self._take
        """Gives what `format` packs."""

    def _with_addresses(self, params: Params) -> list[Any]:
        values = list(self._take(params))
        for index, kind in self._tensors:
            x = values[index]
            if kind == "PerRow":
                values[index : index + 2] = x.data_ptr(), x.numel() > 1
            elif kind == "Scalar":
                values[index : index + 2] = (0, x) if isinstance(x, (float, int)) else (x.data_ptr(), 0)
            else:
                values[index] = 0 if x is None and kind == "Optional" else x.data_ptr()
        return values


param_packer = functools.cache(ParamPacker)


class JobPacker:
    """Packs the jobs of one launch. All but the addresses and the parameters is packed once, here.

    `pack` takes the addresses of the `present` tensors and of the `results`, then `value_type`, the fields of
    the workspace, `constants`, and the values of the parameters.
    """

    def __init__(
        self,
        variant: Variant,
        present: Sequence[bool],
        results: Sequence[str],
        value_dtype: torch.dtype,
        layout: Layout,
        plan: bytes,
    ) -> None:
        self.value_type = structs.constant("job.h", _VALUE_TYPES[value_dtype])
        self.constants = declared("Layout").pack(layout) + plan
        addresses = [(8 * index, "Q") for index, is_present in enumerate(present) if is_present]
        self.pack = struct.Struct(
            "="
            + _format(addresses, declared("Tensors").size)
            + _format_of("Results", [*results, "value_type"])
            + _format_of("Workspace", ["part_states", "partial_totals", "counters", "threads"])
            + f"{round_up(len(self.constants), _ALIGNMENT)}s"
            + param_packer(variant).format
        ).pack


def source(variant: Variant, traversal_header: str, plan: str, function: Sequence[str]) -> str:
    """A translation unit. The lines of `function` can use the types `Pass` and `KernelJob`."""
    members = map(declared, ("Tensors", "Results", "Workspace", "Layout"))
    every = [*members, structs.read(traversal_header, plan), *variant.param_structs]
    size = sum(round_up(each.size, _ALIGNMENT) for each in every)
    return "\n".join(
        [
            *[f'#include "{header}"' for header in (traversal_header, variant.header, "transforms.h")],
            "namespace vc {",
            *variant.definition(),
            f"static_assert(__is_base_of({variant.param_structs[0].name}, Pass));",
            f"using KernelJob = Job<Pass, {plan}>;",
            f"static_assert(sizeof(KernelJob) == {size});",
            *dict.fromkeys(line for each in every for line in each.assertions()),
            *function,
            "}",
            "",
        ]
    )


def _leaves(params: Struct, start: int = 0) -> Iterator[tuple[int, Field]]:
    """The fields that a call names, with their offsets. Those of a nested struct go by their own names."""
    for field in params.fields:
        assert field.length is None
        if field.nested and field.type not in _ARGUMENT_KINDS:
            yield from _leaves(field.nested, start + field.offset)
        else:
            yield start + field.offset, field


def _format_of(name: str, fields: Sequence[str]) -> str:
    by_name = {field.name: field for field in declared(name).fields}
    return _format([(by_name[field].offset, by_name[field].code) for field in fields], declared(name).size)


def _format(slots: Sequence[tuple[int, str | None]], size: int) -> str:
    """A `struct` format that has values at these ascending offsets, and zeros everywhere else."""
    parts, end = [], 0
    for offset, code in slots:
        parts.append(f"{offset - end}x{code}")
        end = offset + struct.calcsize(f"={code}")
    return "".join(parts) + f"{round_up(size, _ALIGNMENT) - end}x"
