"""A pass as a C++ type: for given dtypes, with or without a transform or scheduled options."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from vcollect._backend.native import structs
from vcollect._backend.passes import PASSES, TRANSFORMS, TYPE_NAMES, Pass, is_gradient

_ITEMSIZES = {"f32": 4, "bf16": 2, "f16": 2, "uniform": 4}


class Variant(NamedTuple):
    name: str
    arguments: tuple[str, ...]
    """The types that its template gets."""
    transform: str | None = None
    scheduled: bool = False
    """Whether an `Option` of kernels/job.h may be a tensor."""

    @property
    def spec(self) -> Pass:
        return PASSES[self.name]

    @property
    def header(self) -> str:
        return f"passes/{self.name.partition('.')[0]}.h"

    @property
    def label(self) -> str:
        """For the names of files and functions."""
        traits = filter(None, [self.transform, "scheduled" * self.scheduled])
        return "-".join([self.name.replace(".", "_"), *self.arguments, *traits])

    @property
    def merge_label(self) -> str:
        return f"{self.name}{'-scheduled' * self.scheduled}-merge"

    @property
    def input_types(self) -> list[str]:
        return self._types(self.spec.inputs)

    @property
    def output_types(self) -> list[str]:
        return self._types(self.spec.outputs)

    @property
    def itemsizes(self) -> list[int]:
        """Of the inputs, and then of the outputs."""
        return [_ITEMSIZES[name] for name in (*self.input_types, *self.output_types)]

    @property
    def param_structs(self) -> list[structs.Struct]:
        """What it consists of, in the order of memory."""
        own = structs.read(self.header, self.spec.params or f"{self.spec.struct}Params")
        if self.transform is None:
            return [own]
        return [own, structs.read("transforms.h", f"{TRANSFORMS[self.transform]}Params")]

    def definition(self) -> Iterator[str]:
        """C++ that calls this type `Pass`, and that compiles only if Python is right about it."""
        spec = self.spec
        formula = f"{spec.struct}<{', '.join(self.arguments)}>" if self.arguments else spec.struct
        if self.transform is not None:
            assert not spec.columns
            wrapper = "TransformedGradient" if is_gradient(self.name) else "Transformed"
            formula = f"{wrapper}<{formula}, {TRANSFORMS[self.transform]}>"
        yield f"using Pass = {formula};"
        yield f"static_assert(kIsSame<Pass::Inputs, Types<{', '.join(self.input_types)}>>);"
        if spec.outputs:
            yield f"static_assert(kIsSame<Pass::Outputs, Types<{', '.join(self.output_types)}>>);"
        else:
            yield f"static_assert(kFields<Pass::State> == {spec.state_fields});"
            yield f"static_assert(Pass::kValues == {spec.values});"
            yield f"static_assert(kHasMask<Pass> == {str(spec.saved_fields > 0).lower()});"
        if spec.saved_fields:
            yield f"static_assert(kFields<Pass::Saved> == {spec.saved_fields});"

    def _types(self, declared: str) -> list[str]:
        chosen = dict(zip(_letters(self.name), self.arguments, strict=True))
        return [chosen.get(name, name) for name in declared.split()]


def variant_for(name: str, dtypes: Sequence[torch.dtype | None], transform: str | None) -> Variant | None:
    """The variant for inputs and outputs of these dtypes, if there is one. An unwanted output has None."""
    spec = PASSES[name]
    chosen = {"f32": "f32", "uniform": "f32"}
    for declared, dtype in zip(f"{spec.inputs} {spec.outputs}".split(), dtypes, strict=True):
        if dtype is None:
            continue
        if dtype not in TYPE_NAMES or chosen.setdefault(declared, TYPE_NAMES[dtype]) != TYPE_NAMES[dtype]:
            return None
    return Variant(name, tuple(chosen[letter] for letter in _letters(name)), transform)


def all_variants(name: str) -> Iterator[Variant]:
    """Those for every choice of dtypes, with no transform."""
    for arguments in itertools.product(TYPE_NAMES.values(), repeat=len(_letters(name))):
        yield Variant(name, arguments)


def merging_variant(name: str) -> Variant:
    """The one that merges states, which are the same whatever the inputs were."""
    return next(all_variants(name))


@functools.cache
def _letters(name: str) -> list[str]:
    """The parameters of a pass's template."""
    spec = PASSES[name]
    return list(dict.fromkeys(word for word in f"{spec.inputs} {spec.outputs}".split() if word.isupper()))
