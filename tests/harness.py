"""What the tests of the operations share: ranks, splits, layouts in memory and tolerances."""

import contextlib
import gc
import itertools
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import vcollect as vc
from vcollect._ranks import collectives

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
INF, NAN = float("inf"), float("nan")


def on_ranks(*world_sizes):
    """The `ranks` mark, on each device and backend. tests/ops/test_real_ranks.py adds real processes."""
    return lambda test: pytest.mark.usefixtures("device", "backend")(pytest.mark.ranks(*world_sizes)(test))


class Draw(random.Random):
    """Seeded choices and tensors that are the same on every rank."""

    def __new__(cls, *_):
        return super().__new__(cls)  # Python 3.10's takes no second argument

    def __init__(self, seed, device="cpu"):
        super().__init__(seed)
        self.generator, self.device = torch.Generator().manual_seed(seed), device

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device)

    def logits(self, *shape):
        """Flat, spread out, far from 0, or with one peak in each row."""
        x = self.normal(*shape) * self.choice([0.1, 1, 6]) + self.choice([0, 0, -30, 1000])
        if x.numel() and self.random() < 0.3:
            x[..., self.randrange(shape[-1])] += 18
        return x

    def bounds(self, size, parts):
        """Where `parts` shards start and stop: unevenly, and often with empty ones."""
        cuts = sorted(self.choice([0, size, *[self.randint(0, size)] * 5]) for _ in range(parts - 1))
        return list(itertools.pairwise([0, *cuts, size]))

    def restride(self, x):
        """A leaf with the values of x, laid out in some other way, with NaN in the gaps."""
        kind = self.choice(
            ["dense", "dense", "offset", "padded", "stepped", "permuted"] if x.ndim else ["dense"]
        )
        if kind == "dense":
            view = torch.empty_like(x, memory_format=torch.contiguous_format)
        elif kind == "offset":
            view = x.new_full((x.numel() + 8,), NAN)[self.randint(1, 7) :][: x.numel()].view(x.shape)
        elif kind == "padded":
            view = x.new_full([size + 1 for size in x.shape], NAN)[tuple(slice(size) for size in x.shape)]
        elif kind == "stepped":
            view = x.new_full((*x.shape, 2), NAN)[..., 1]
        else:
            order = self.sample(range(x.ndim), x.ndim)
            view = torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)
        return view.copy_(x).detach()


_meshes = {}


def meshes():
    """Every way to arrange the world as batch x vocab, as this rank's two groups."""
    world = dist.group.WORLD
    if world not in _meshes:  # kept, since a new NCCL group takes seconds
        size = world.size()
        grids = [torch.arange(size).view(rows, -1) for rows in range(1, size + 1) if size % rows == 0]
        _meshes[world] = [(_group_along(grid.T), _group_along(grid)) for grid in grids]
    return _meshes[world]


def _group_along(grid):
    return (
        dist.group.WORLD
        if len(grid) == 1 < grid.numel()
        else dist.new_subgroups_by_enumeration(grid.tolist())[0]
    )


def mine(bounds, group):
    return slice(*bounds[dist.get_rank(group)])


def exact(x):
    """A float64 leaf with the values of x."""
    return x.detach().double().requires_grad_()


def assert_within(actual, expected, tolerance):
    """Infinities and NaN have to match exactly, and the rest within `tolerance`, which may be a tensor."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double(), expected.detach()
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    close = expected.isfinite() & ((actual - expected).abs() <= tolerance)
    wrong = ~(same | close)
    assert not wrong.any(), f"{actual[wrong][:4]} != {expected[wrong][:4]} at {wrong.nonzero()[:4].tolist()}"


def assert_value(actual, expected, rows=1):
    """The stated accuracy of a sum over `rows` rows, plus one rounding if it is narrower than fp32."""
    rounding = torch.finfo(actual.dtype).eps / 2 if actual.dtype.itemsize < 4 else 0
    assert_within(actual, expected, (1e-5 + rounding) * expected.detach().abs() + 3e-6 * rows)


def assert_gradient(actual, expected, scale):
    """The stated accuracy of a gradient. `scale` is the size of the terms that make up each element."""
    info = torch.finfo(actual.dtype)
    underflow = max(info.tiny * info.eps, 1e-35)
    assert_within(actual, expected, info.eps * expected.abs() + 1e-5 * scale.detach().abs() + underflow)


def assert_same_bits_on_all_ranks(x):
    bits = x.detach().reshape(1, -1).contiguous().view(torch.uint8) if x.numel() else torch.zeros(1, 1).to(x)
    everyone = vc.unshard(bits, 0, dist.group.WORLD)
    assert (everyone == bits).all()


@contextlib.contextmanager
def counting_collectives():
    """Yields a list that gains (name, bytes received) for each collective that this rank makes."""
    calls = []
    counted = {name: _counted(name, calls) for name in ("gather", "scatter", "total")}
    summing = collectives.summing
    counted["summing"] = lambda x, group: (calls.append(("total", x.nbytes)), summing(x, group))[1]
    with mock.patch.multiple(collectives, **counted):
        yield calls


def _counted(name, calls):
    collective = getattr(collectives, name)

    def counted(x, group, **options):
        result = collective(x, group, **options)
        calls.append((name, result.nbytes))
        return result

    return counted


def peak_gpu_bytes(step):
    """Beyond what was allocated before. `step` runs twice, since cuBLAS keeps the workspace that it takes."""
    gc.collect()  # or an earlier test's tensors might be freed meanwhile
    # Autograd's own thread may hold the last gradients for a moment after they are returned.
    with torch.autograd.set_multithreading_enabled(False):
        step()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
    return torch.cuda.max_memory_allocated() - before
