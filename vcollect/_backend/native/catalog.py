"""Every unit that a call can need, for building ahead of time."""

import torch

from vcollect._backend import selection
from vcollect._backend.native import cpu, picks, read_all, standalone, topk, variants
from vcollect._backend.native.cuda import accumulate, kernels, product, product_tiles
from vcollect._backend.passes import PASSES, TYPE_NAMES
from vcollect._build import Target, Unit

_MERGED_ACROSS_RANKS = [name for name, spec in PASSES.items() if spec.saved_fields or name == "logsumexp"]
_STANDALONE = topk.KERNEL, picks.GATHER, picks.SCATTER


def all_units(target: Target) -> list[Unit]:
    every = [variant for name in PASSES for variant in variants.all_variants(name)]
    others = [unit for kernel in _STANDALONE for unit in standalone.all_units(kernel, target.is_cuda)]
    if not target.is_cuda:
        merges = [cpu.unit(variants.merging_variant(name), merges=True) for name in _MERGED_ACROSS_RANKS]
        return [*map(cpu.unit, every), *merges, *others, read_all.CPU_UNIT]
    traversals = [kernel for variant in every for kernel in kernels.all_of(variant)]
    # A reduction along columns leaves the merge of its parts to a second kernel.
    merged = [
        name for name, spec in PASSES.items() if spec.state_fields and (spec.saved_fields or spec.columns)
    ]
    of_passes = map(kernels.unit, (*traversals, *map(kernels.merge_states, merged)))
    products = product.all_units() + accumulate.all_units() if has_own_products(target) else []
    return [*of_passes, *others, *products, read_all.CUDA_UNIT]


def has_own_products(target: Target) -> bool:
    return target.is_cuda and target.capability == product_tiles.CAPABILITY


def probe_unit(target: Target) -> Unit:
    """A small unit, which shows whether building works."""
    return _probe_unit(target.is_cuda)


def backend_name(device: torch.device | str, dtype: torch.dtype = torch.float32) -> str:
    """What serves such an input: "cuda", "cpu" or "torch". Builds a unit to find out.

    It is "torch" too once any other unit has failed to build for such a device.
    """
    device, choice = torch.empty(0, device=device).device, selection.setting()
    if not selection.is_native(device, choice) or dtype not in TYPE_NAMES:
        return "torch"
    missing = selection.load(_probe_unit(device.type == "cuda"), device, choice) is None
    return "torch" if missing or selection.has_fallen_back(device) else device.type


def _probe_unit(is_cuda: bool) -> Unit:
    if is_cuda:
        return kernels.unit(kernels.merge_states("logsumexp"))
    return cpu.unit(variants.merging_variant("logsumexp"))
