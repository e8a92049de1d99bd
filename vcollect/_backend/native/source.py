"""Writes the translation unit of one kernel."""

from collections.abc import Sequence

from vcollect._backend.native import structs
from vcollect._backend.native.job import declared
from vcollect._backend.native.structs import MEMBER_ALIGNMENT, round_up
from vcollect._backend.native.variants import Variant


def source_of(variant: Variant, traversal_header: str, plan: str, function: Sequence[str]) -> str:
    """A translation unit. The lines of `function` can use the types `Pass` and `KernelJob`."""
    members = map(declared, ("Tensors", "Results", "Workspace", "Layout"))
    every = [*members, structs.read(traversal_header, plan), *variant.param_structs]
    size = sum(round_up(each.size, MEMBER_ALIGNMENT) for each in every)
    return "\n".join(
        [
            *["#define VC_SCHEDULED"] * variant.scheduled,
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
