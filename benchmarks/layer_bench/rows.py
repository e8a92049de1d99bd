"""The rows of the comparison, and how one is run."""

import dataclasses
import textwrap
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .contenders import Contender, Fused, NotFused, Torch
from .inputs import Inputs, Size
from .measure import cell, take_turns
from .work import (
    ClippedPolicy,
    CrossEntropy,
    Divergence,
    PerToken,
    Trained,
    Work,
    bare_products,
    reference_gradients,
    step_of,
)

LARGE = Size(16384, 4096, 128256)  # Llama 3 8B
SMALL = Size(16384, 896, 151936)  # Qwen2.5 0.5B
GPT2 = Size(16384, 768, 50257)
SLOW_START = 10  # seconds: a first call that takes longer is reported


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    size: Size
    work: Work
    products: int = 3  # how many bare products are the unit of time
    trained: Trained = "both"
    chunk_sizes: tuple[int, ...] = ()  # those that vcollect is tried at, beside its default
    bf16_sums: bool = False
    not_fused: bool = False  # whether vcollect on the whole logits takes part

    def contenders(self, peers: list[Contender], chunk_size: int | None) -> list[Contender]:
        """vcollect comes first, at `chunk_size` alone if that is given."""
        sums = {"accum_dtype": torch.bfloat16} if self.bf16_sums else {}
        sizes = [chunk_size] if chunk_size else [None, *self.chunk_sizes]
        ours = [Fused(**sums, **({"chunk_size": size} if size else {})) for size in sizes]
        if self.bf16_sums:  # the others have no such choice, and are in the row of the mean
            return [*ours, *(p for p in peers if p.library == "Liger" and "accum_dtype" not in p.settings)]
        return [*ours, *([NotFused()] if self.not_fused else []), Torch(), *peers]


# Rows with the same gradients are neighbours, since only the latest reference is kept.
ROWS = [
    Row("mean/large", LARGE, CrossEntropy(), chunk_sizes=(1024, 2048, 8192)),
    Row("bf16-sums/large", LARGE, CrossEntropy(), chunk_sizes=(512, 1024, 2048, 4096), bf16_sums=True),
    Row("mean/small", SMALL, CrossEntropy(), chunk_sizes=(512, 1024, 2048, 4096)),
    Row("ignored/large", LARGE, CrossEntropy(some_ignored=True)),
    Row("ignored/small", SMALL, CrossEntropy(some_ignored=True)),
    Row("per-token/small", SMALL, PerToken(entropy=True)),
    Row("per-token/large", LARGE, PerToken(entropy=True)),
    Row("frozen/large", LARGE, PerToken(), trained="hidden"),
    Row("policy/large", LARGE, ClippedPolicy()),
    Row("policy-entropy/large", LARGE, ClippedPolicy(entropy_bonus=0.01)),
    Row("no-grad/large", LARGE, PerToken(), products=1, trained="nothing"),
    Row("no-grad/small", SMALL, PerToken(), products=1, trained="nothing"),
    Row("kl/large", LARGE, Divergence(beta=0.0), products=4),
    Row("jsd/large", LARGE, Divergence(beta=0.5), products=4),
    Row("4096-tokens/large", LARGE._replace(tokens=4096), CrossEntropy(), not_fused=True),
    Row("mean/gpt2", GPT2, CrossEntropy()),
]


class References:
    """Keeps the latest float64 gradients for the next row."""

    def __init__(self) -> None:
        self.latest: dict[tuple[Work, Size], tuple[Tensor, Tensor]] = {}

    def of(self, work: Work, inputs: Inputs) -> tuple[Tensor, Tensor]:
        if (key := (work, inputs.size)) not in self.latest:
            self.latest.clear()
            self.latest[key] = reference_gradients(work, inputs)
        return self.latest[key]


def relative_errors(gradients: tuple[Tensor, ...], exact: tuple[Tensor, ...]) -> list[float]:
    return [((got - want).norm() / want.norm()).item() for got, want in zip(gradients, exact, strict=False)]


def reason_of(error: Exception) -> str:
    first_sentence = str(error).strip().partition("\n")[0].partition(". ")[0].replace("`", "")
    return textwrap.shorten(f"{type(error).__name__}: {first_sentence}", 120)


def run_row(
    row: Row, contenders: list[Contender], device: torch.device, rounds: int, references: References | None
) -> dict[str, Any]:
    """The row as it is in the JSON. With no rounds, the contenders are called once and nothing is timed."""
    inputs = Inputs(row.size, device)
    exact = references.of(row.work, inputs) if references and row.trained != "nothing" else ()
    results: dict[str, dict[str, Any]] = {}
    steps = {}
    if rounds:
        results["products"] = {"library": "products", "settings": {}}
        steps["products"] = bare_products(inputs, row.products)
        steps["products"]()
    for contender in contenders:
        settings = {name: str(value) for name, value in contender.settings.items()}
        result: dict[str, Any] = {"library": contender.library, "settings": settings}
        step, began = step_of(row.work, contender, inputs, row.trained), time.perf_counter()
        try:
            result["errors"] = relative_errors(step(), exact)
        except NotImplementedError as error:
            if not error.args:  # this is no failure: the library does not offer the loss
                continue
            result["failure"] = reason_of(error)
        except Exception as error:
            result["failure"] = reason_of(error)
        else:
            steps[contender.name] = step
        results[contender.name] = result | {"first_call_s": time.perf_counter() - began}
    costs = take_turns(steps, device, rounds, settles=True) if rounds else {}
    for name, cost in costs.items():
        results[name] |= cost._asdict() | {"ratio": cost.ms / costs["products"].ms}
    return {"name": row.name, "size": row.size, "products": row.products, "contenders": results}


def lines_of(row: dict[str, Any]) -> Iterator[str]:
    yield f"{row['name']} {Size(*row['size'])}"
    for name, result in row["contenders"].items():
        line = f" {name:18}"
        if "failure" in result:
            line += f" failed: {result['failure']}"
        elif "ms" in result:
            line += cell(result["ms"], 6, ".2f") + cell(result["ratio"], 5, ".3f")
            line += cell(result["peak_mib"], 5, ".0f")
            line += "".join(f" {error:.2e}".replace("e-0", "e-") for error in result.get("errors", []))
        if result.get("first_call_s", 0) > SLOW_START:
            line += f" (first call {result['first_call_s']:.0f} s)"
        yield line
