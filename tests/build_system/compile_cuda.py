"""Compile the real CUDA kernels, and fail on a register spill. It needs NVRTC, but no GPU.

The sources are the same for every architecture. So one architecture gets every kernel, and each of the others
a covering set: enough to show that it has the instructions that the headers and the dtypes ask for.
"""

import argparse
import sys
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from vcollect._backend import all_units, has_own_products, product
from vcollect._backend.native.cuda import kernels
from vcollect._backend.native.variants import Variant
from vcollect._backend.passes import PASSES, TRANSFORMS, TYPE_NAMES
from vcollect._build import ResourceUsage, Target, Unit, resource_usage
from vcollect._build.nvrtc import Nvrtc
from vcollect._build.nvrtc_search import find_nvrtc
from vcollect._build.parallel import in_threads
from vcollect._build.sources import included_files

IN_FULL = Target("sm_90")
IN_PART = (Target("sm_75"), Target("sm_80"), Target("sm_100"))
WITH_OLD_NVRTC = Target("sm_70")

ALLOWED_SPILLS = {
    **dict.fromkeys(
        ["logit_stats-bf16-rows-packed", "logit_stats-bf16-rows-packed-split"],
        "a few words wait out the main loop, which touches no stack",
    ),
    **dict.fromkeys(
        [
            "cross_entropy-bf16-bf16-product-logits",
            "cross_entropy-f16-f16-product-logits",
            "cross_entropy-bf16-softcap-bf16-product-weights",
            "cross_entropy_gradient-bf16-softcap-bf16-product-gradient",
        ],
        "two tiles fill the registers, and a few words for each tile are nothing beside its product",
    ),
}
"""The names of the kernels that may spill registers on IN_FULL, each with the reason why that is accepted."""


def features(unit: Unit) -> set[str]:
    """A unit's headers, its pass, its traversal, and its dtypes paired with the kind of traversal.

    The name tells: kl_div-f32-bf16-rows-packed is the pass kl_div in the traversal rows-packed.
    """
    pass_name, *words = unit.name.split("-")
    dtypes = [word for word in words if word in TYPE_NAMES.values()]
    traversal = words[len(dtypes) :]
    pairings = [f"{dtype} {traversal[0]}" for dtype in dtypes]
    return {*included_files(unit), pass_name, "-".join(traversal), *pairings}


def covering_set(units: Sequence[Unit]) -> list[Unit]:
    """A few units that have every feature among them."""
    uncovered = {unit: features(unit) for unit in units}
    chosen = []
    while any(uncovered.values()):
        chosen.append(best := max(uncovered, key=lambda unit: len(uncovered[unit])))
        uncovered = {unit: own - uncovered[best] for unit, own in uncovered.items()}
    return chosen


def spill_problems(usages: Mapping[str, ResourceUsage], allowed: Mapping[str, str]) -> list[str]:
    """A line for each spill that is not listed with a reason, and for each listed one that is gone."""
    spills = {name: usage for name, usage in usages.items() if usage.spills}
    unlisted = [
        f"{name} spills {usage.spill_store_bytes} bytes at {usage.registers} registers: "
        "fix that, or list it in ALLOWED_SPILLS with the reason"
        for name, usage in sorted(spills.items())
        if not allowed.get(name)
    ]
    gone = [f"{name} does not spill: remove it from ALLOWED_SPILLS" for name in allowed if name not in spills]
    return unlisted + gone


def first_use_units(target: Target = IN_FULL) -> list[Unit]:
    """Kernels with a transform or with scheduled options are not built ahead. These stand for all of them."""
    losses = [name for name, spec in PASSES.items() if spec.saved_fields]
    variants = [
        Variant(name, ("bf16",) * len(PASSES[name].inputs.split()), transform, scheduled)
        for loss in losses
        for name in (loss, f"{loss}.gradient")
        for transform, scheduled in [(None, True), *[(transform, False) for transform in TRANSFORMS]]
    ]
    every = [kernel for variant in variants for kernel in kernels.all_of(variant)]
    units = [kernels.unit(kernel) for kernel in every if kernel.pack > 1 and not kernel.unaligned]
    if has_own_products(target):
        for variant in (
            Variant("cross_entropy", ("bf16",), "softcap"),
            Variant("logit_stats", ("bf16",), None, True),
        ):
            units += [product.kernel(variant, "bf16", x).unit() for x in (product.WEIGHTS, product.GRADIENT)]
    return units


def matching_units(target: Target, pattern: str) -> list[Unit]:
    return [
        unit for unit in (*all_units(target), *first_use_units(target)) if fnmatchcase(unit.name, pattern)
    ]


def compile_covering_set(nvrtc: Nvrtc, target: Target, pattern: str) -> None:
    units = covering_set(matching_units(target, pattern))
    compiled = list(in_threads(lambda unit: nvrtc.compile(unit, target), units))
    print(f"{len(compiled)} kernels compile for {target.arch} with NVRTC {nvrtc.release}", flush=True)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="*", help="only kernels whose names match: '*bf16*'")
    parser.add_argument("--old-nvrtc", metavar="FILE", help="a libnvrtc.so.12 to try as well")
    parser.add_argument("--verbose", action="store_true", help="print each kernel's registers and stack")
    args = parser.parse_args(arguments)
    if not (units := matching_units(IN_FULL, args.pattern)):
        parser.error(f"no kernel's name matches {args.pattern!r}")

    for target in IN_PART:
        compile_covering_set(find_nvrtc(target), target, args.pattern)
    if args.old_nvrtc:
        compile_covering_set(Nvrtc(args.old_nvrtc), WITH_OLD_NVRTC, args.pattern)
        compile_covering_set(Nvrtc(args.old_nvrtc), IN_FULL, "*product*")

    usages = {}
    for unit, usage in in_threads(lambda unit: resource_usage(unit, IN_FULL), units):
        usages[unit.name] = usage
        if args.verbose:
            print(f"{unit.name}: {usage.registers} registers, {usage.stack_bytes} bytes of stack", flush=True)
    print(f"{len(units)} kernels compile for {IN_FULL.arch} with NVRTC {find_nvrtc(IN_FULL).release}")

    allowed = {name: reason for name, reason in ALLOWED_SPILLS.items() if fnmatchcase(name, args.pattern)}
    problems = spill_problems(usages, allowed)
    print("\n".join(problems) or "No kernel spills registers without a listed reason")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
