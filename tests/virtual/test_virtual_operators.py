"""Each virtual rank has its own custom operators."""

import functools
import importlib
import sys
import uuid

import pytest
import torch
import torch.distributed as dist

from vcollect import VirtualRankWarning
from vcollect.virtual import run


@pytest.fixture
def ns():
    """A namespace for operators that no other test uses."""
    name = f"test_{uuid.uuid4().hex}"
    yield name
    # A Library that is garbage-collected leaves its operators listed in torch.ops, and torch.compile
    # fails when it walks over them.
    if name in vars(torch.ops):
        delattr(torch.ops, name)
        torch.ops._dir.remove(name)


def call(ns, *args):
    return getattr(torch.ops, ns).f(*args)


def add_with_custom_op(ns, amount):
    @torch.library.custom_op(f"{ns}::f", mutates_args=())
    def f(x: torch.Tensor) -> torch.Tensor:
        return x + amount

    return f


def add_with_define(ns, amount):
    torch.library.define(f"{ns}::f", "(Tensor x) -> Tensor")
    torch.library.impl(f"{ns}::f", "cpu", lambda x: x + amount)


def add_with_library(ns, amount):
    library = torch.library.Library(ns, "DEF")
    library.define("f(Tensor x) -> Tensor")
    library.impl("f", lambda x: x + amount, "CPU")
    return library


WAYS = [add_with_custom_op, add_with_define, add_with_library]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("define", WAYS)
def test_each_rank_runs_its_own_kernel_and_the_caller_can_define_the_operator_afterwards(ns, define):
    def fn():
        _kept = define(ns, dist.get_rank())
        dist.barrier()
        return call(ns, torch.zeros(())).item()

    assert run(fn, 3) == run(fn, 3) == [0, 1, 2]
    _kept = define(ns, 7)
    assert call(ns, torch.zeros(())).item() == 7


def test_ranks_define_an_operator_in_the_callers_library(ns):
    library = torch.library.Library(ns, "DEF")

    def fn():
        rank = dist.get_rank()
        library.define("f(Tensor x) -> Tensor")
        library.impl("f", lambda x: x + rank, "CPU")
        dist.barrier()
        return call(ns, torch.zeros(())).item()

    assert run(fn, 2) == [0, 1]


def test_gradients_and_fake_kernels_registered_by_name_are_the_ranks_own(ns):
    def fn():
        rank = dist.get_rank()
        op = add_with_custom_op(ns, rank)
        dist.barrier()
        torch.library.register_autograd(f"{ns}::f", lambda ctx, grad: grad * (rank + 2))
        torch.library.register_fake(f"{ns}::f", lambda x: x.new_empty(rank + 1))
        dist.barrier()
        x = torch.zeros((), requires_grad=True)
        op(x).backward()
        return x.grad.item(), len(op(torch.zeros((), device="meta")))

    assert run(fn, 2) == [(2, 1), (3, 2)]


def test_an_operator_that_writes_to_its_input_is_the_ranks_own(ns):
    def fn():
        rank = dist.get_rank()

        @torch.library.custom_op(f"{ns}::f", mutates_args=["x"])
        def f(x: torch.Tensor) -> None:
            x.add_(rank + 1)

        dist.barrier()
        x = torch.zeros(())
        f(x)
        return x.item(), x._version > 0

    assert run(fn, 2) == [(1, True), (2, True)]


def test_a_rank_that_destroys_its_library_leaves_the_others_their_operator(ns):
    def fn():
        library = add_with_library(ns, dist.get_rank())
        dist.barrier()
        if dist.get_rank() == 0:
            library._destroy()
        dist.barrier()
        return dist.get_rank() and call(ns, torch.zeros(())).item()

    assert run(fn, 2) == [0, 1]


def test_a_rank_can_redefine_its_custom_op_but_not_define_an_operator_twice(ns):
    def redefine():
        add_with_custom_op(ns, 10)
        dist.barrier()
        add_with_custom_op(ns, dist.get_rank())
        dist.barrier()
        return call(ns, torch.zeros(())).item()

    assert run(redefine, 2) == [0, 1]
    with pytest.raises(RuntimeError, match="multiple times"):
        run(lambda: [add_with_define(ns, 0) for _ in range(2)], 2)


def test_different_schemas_under_one_name_are_refused(ns):
    def fn():
        torch.library.define(
            f"{ns}::f", "(Tensor x, int n) -> Tensor" if dist.get_rank() else "(Tensor x) -> Tensor"
        )

    with pytest.raises(RuntimeError, match=r"rank 1 defines the operator .*int n.*--real"):
        run(fn, 2)


@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
def test_an_override_of_torchs_kernel_is_for_that_rank_alone():
    def fn():
        library = torch.library.Library("aten", "IMPL")
        if dist.get_rank() == 0:
            library.impl("sinc", lambda x: x + 5, "CPU")
        dist.barrier()
        value = torch.sinc(torch.zeros(())).item()
        dist.barrier()
        library._destroy()
        return value

    assert run(fn, 2) == [5, 1]
    assert torch.sinc(torch.zeros(())).item() == 1


@pytest.mark.parametrize("define", WAYS)
def test_an_operator_that_one_rank_makes_for_all_stays(ns, define):
    once = functools.cache(define)

    def fn():
        once(ns, 4)
        return call(ns, torch.zeros(())).item()

    assert run(fn, 2) == run(fn, 2) == [4, 4]
    assert fn() == 4


@pytest.mark.parametrize("define", WAYS)
@pytest.mark.parametrize("imported_before", [False, True])
def test_each_rank_can_import_its_own_copy_of_a_module_with_an_operator(
    ns, define, imported_before, tmp_path, monkeypatch
):
    source = f"import os, {ns}_way\nkept = {ns}_way.define({ns!r}, int(os.environ.get('RANK', 7)))\n"
    (tmp_path / f"{ns}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setitem(sys.modules, f"{ns}_way", type("Way", (), {"define": define}))

    def import_afresh():
        importlib.import_module(ns)
        return sys.modules.pop(ns)

    def fn():
        _kept = import_afresh()
        dist.barrier()
        return call(ns, torch.zeros(())).item()

    _kept = import_afresh() if imported_before else None
    assert run(fn, 2) == [0, 1]
    _kept = _kept or import_afresh()
    assert call(ns, torch.zeros(())).item() == 7


def test_a_kernel_from_another_ranks_copy_of_a_module_is_reported(ns):
    def fn():
        source = f"if not hasattr(torch.ops.{ns}, 'f'): define({ns!r}, 1)"
        exec(source, {"__name__": "guarded", "torch": torch, "define": add_with_define})
        dist.barrier()
        call(ns, torch.zeros(()))

    with pytest.warns(VirtualRankWarning, match="another virtual rank's copy of guarded"):
        run(fn, 2)
