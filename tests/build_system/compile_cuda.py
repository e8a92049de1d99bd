"""Compile the real CUDA kernels, which needs nvcc but no GPU: `python tests/build_system/compile_cuda.py`.

The sources are the same for every architecture. So one architecture gets every library, and each of the
others a covering set: enough to show that it has the instructions that the headers and the dtypes ask for.
"""

import itertools
from collections import defaultdict

from vcollect._backend import build
from vcollect._backend.kernels import NATIVE_DTYPES
from vcollect._backend.target import Target
from vcollect._cli.output import progress

IN_FULL = Target("sm_90")
IN_PART = (Target("sm_80"), Target("sm_100"))


def covering_set(target: Target) -> list[build.Library]:
    """One library of each kernel. The kernels with the same number of inputs take turns with the dtypes."""
    # In the list of pairs of dtypes, a step of this size changes both the first and the second.
    turns = defaultdict(lambda: itertools.count(step=len(NATIVE_DTYPES) + 1))
    chosen = []
    for _, group in itertools.groupby(build.all_libraries([target]), lambda library: library.kernel):
        variants = list(group)
        inputs = len(variants[0].dtypes)
        chosen.append(variants[next(turns[inputs]) % len(variants)])
    return chosen


def libraries_to_compile() -> list[build.Library]:
    return [*build.all_libraries([IN_FULL]), *itertools.chain(*map(covering_set, IN_PART))]


if __name__ == "__main__":
    print(f"{len(build.build_missing(libraries_to_compile(), progress))} CUDA libraries are built")
