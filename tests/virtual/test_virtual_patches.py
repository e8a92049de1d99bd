"""Patches, global hooks and modes of one virtual rank reach neither the others nor the caller."""

import contextlib
import io
import os
import sys
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils import checkpoint
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.flop_counter import FlopCounterMode

import vcollect as vc
from vcollect.virtual import run

pytestmark = pytest.mark.filterwarnings("error::vcollect.VirtualRankWarning")

SETTING = "original"
TABLE = {"key": "original"}


class Plain:
    value = "original"


class Slotted:
    __slots__ = ("value",)

    def __init__(self):
        self.value = "original"


class Child(Plain):
    pass


plain, slotted = Plain(), Slotted()
PATCHES = {
    "global by name": (lambda new: mock.patch(f"{__name__}.SETTING", new), lambda: SETTING),
    "class": (lambda new: mock.patch.object(Plain, "value", new), lambda: Plain.value),
    "inherited": (lambda new: mock.patch.object(Child, "value", new), lambda: Child.value),
    "instance": (lambda new: mock.patch.object(plain, "value", new), lambda: plain.value),
    "slot": (lambda new: mock.patch.object(slotted, "value", new), lambda: slotted.value),
    "created": (
        lambda new: mock.patch.object(plain, "extra", new, create=True),
        lambda: getattr(plain, "extra", "original"),
    ),
    "multiple": (
        lambda new: mock.patch.multiple(plain, value=new, other=1, create=True),
        lambda: plain.value,
    ),
    "dict": (lambda new: mock.patch.dict(TABLE, key=new), lambda: TABLE["key"]),
    "dict by name": (lambda new: mock.patch.dict(f"{__name__}.TABLE", key=new), lambda: TABLE["key"]),
    "cleared dict": (
        lambda new: mock.patch.dict(TABLE, other=new, clear=True),
        lambda: next(iter(TABLE.values())),
    ),
    "environment": (
        lambda new: mock.patch.dict(os.environ, PATCHED=new),
        lambda: os.getenv("PATCHED", "original"),
    ),
    "a rank's own state": (
        lambda new: mock.patch("sys.excepthook", new),
        lambda: sys.excepthook if isinstance(sys.excepthook, str) else "original",
    ),
}


@pytest.mark.parametrize(("patch", "read"), PATCHES.values(), ids=PATCHES)
def test_a_mock_patch_that_is_open_across_a_collective_is_the_ranks_own(patch, read):
    def fn():
        rank = dist.get_rank()
        with patch(f"rank {rank}") if rank < 2 else contextlib.nullcontext():
            dist.barrier()
            inside = read()
            dist.barrier()
        dist.barrier()
        return inside, read()

    assert run(fn, 3) == [("rank 0", "original"), ("rank 1", "original"), ("original", "original")]
    assert read() == "original"
    assert vars(plain) == {}
    assert "value" not in vars(Child)


def test_monkeypatch_is_the_ranks_own_also_as_a_fixture_that_they_share(monkeypatch):
    def fn():
        if rank := dist.get_rank():
            monkeypatch.setattr(f"{__name__}.SETTING", rank)
            monkeypatch.setattr(Child, "value", rank)
            monkeypatch.setattr(plain, "extra", rank, raising=False)
            monkeypatch.setitem(TABLE, "key", rank)
        dist.barrier()
        if rank == 1:
            monkeypatch.undo()
        dist.barrier()
        return read()

    def read():
        return {SETTING, Child.value, getattr(plain, "extra", "original"), TABLE["key"]}

    assert run(fn, 3) == [{"original"}, {"original"}, {2}]
    assert read() == {"original"}


def test_each_rank_enters_the_patch_that_decorates_a_function():
    @mock.patch.dict(TABLE, key="patched")
    @mock.patch.object(Plain, "value")
    def fn(stand_in):
        Plain.value(dist.get_rank())
        dist.barrier()
        return stand_in.call_args_list, Plain.value is stand_in, TABLE["key"]

    assert run(fn, 2) == [([mock.call(rank)], True, "patched") for rank in range(2)]
    assert (Plain.value, TABLE) == ("original", {"key": "original"})


def test_stopall_stops_the_ranks_own_patches_and_the_rest_end_with_the_run():
    def fn():
        mock.patch.object(Plain, "value", "patched").start()
        dist.barrier()
        if dist.get_rank() == 0:
            mock.patch.stopall()
        dist.barrier()
        return Plain.value

    assert run(fn, 2) == ["original", "patched"]
    assert Plain.value == "original"


def test_ranks_start_with_the_callers_patch_and_a_failed_run_leaves_it():
    def fn():
        assert Plain.value == "caller's"
        with mock.patch.object(Plain, "value", "rank's"):
            dist.barrier()
            raise KeyError

    with mock.patch.object(Plain, "value", "caller's"):
        with pytest.raises(KeyError):
            run(fn, 2)
        assert Plain.value == "caller's"


@contextlib.contextmanager
def layers_on_meta():
    original = torch.nn.Module.register_parameter

    def register(module, name, parameter):
        original(module, name, None if parameter is None else torch.nn.Parameter(parameter.to("meta")))

    torch.nn.Module.register_parameter = register
    try:
        yield
    finally:
        torch.nn.Module.register_parameter = original


def device_of_a_new_layer():
    return torch.nn.Linear(1, 1).weight.device.type


def test_a_context_manager_that_assigns_to_torch_is_the_ranks_own():
    def fn():
        with layers_on_meta() if dist.get_rank() < 2 else contextlib.nullcontext():
            dist.barrier()
            inside = device_of_a_new_layer()
            dist.barrier()
        dist.barrier()
        return inside, device_of_a_new_layer()

    assert run(fn, 3) == [("meta", "cpu"), ("meta", "cpu"), ("cpu", "cpu")]
    assert device_of_a_new_layer() == "cpu"


def test_what_a_ranks_own_module_assigns_to_torch_is_the_ranks_own():
    def fn():
        own = types.ModuleType("own")
        exec(f"import torch\ntorch.Tensor.whose = lambda self: {dist.get_rank()}", vars(own))
        dist.barrier()
        return torch.ones(1).whose()

    assert run(fn, 2) == [0, 1]
    assert not hasattr(torch.Tensor, "whose")


def test_what_a_shared_module_assigns_to_torch_once_is_for_all():
    def fn():
        if not hasattr(torch.Tensor, "answer"):
            torch.Tensor.answer = lambda self: 42
        dist.barrier()
        return torch.ones(1).answer()

    try:
        assert run(fn, 2) == [42, 42]
        assert torch.ones(1).answer() == 42
    finally:
        del torch.Tensor.answer


def test_a_shared_assignment_that_changes_again_is_reported_and_undone():
    original = torch.nn.init.zeros_

    def fn():
        saved, torch.nn.init.zeros_ = torch.nn.init.zeros_, lambda tensor: tensor
        dist.barrier()
        torch.nn.init.zeros_ = saved

    with pytest.warns(
        vc.VirtualRankWarning, match=r"torch.nn.init.zeros_ was replaced.*mock.patch"
    ) as caught:
        run(fn, 2)
    assert caught[0].filename == __file__
    assert torch.nn.init.zeros_ is original


def use_a_module():
    torch.nn.Identity()(torch.ones(1))


def use_an_optimizer():
    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()


@pytest.mark.parametrize(
    ("register", "use"),
    [
        (torch.nn.modules.module.register_module_forward_hook, use_a_module),
        (torch.nn.modules.module.register_module_forward_pre_hook, use_a_module),
        (register_optimizer_step_post_hook, use_an_optimizer),
    ],
)
def test_a_global_hook_fires_on_the_rank_that_set_it_and_the_callers_on_all(register, use):
    calls = []

    def fn():
        rank = dist.get_rank()
        register(lambda *_: calls.append((rank, dist.get_rank())))
        dist.barrier()
        use()

    with register(lambda *_: calls.append("caller's")):
        run(fn, 2)
    use()
    assert sorted(calls, key=str) == [(0, 0), (1, 1), "caller's", "caller's"]


def test_modes_that_overlap_between_ranks_leave_nothing_behind():
    def fn():
        on_meta = dist.get_rank() < 2
        with contextlib.ExitStack() as modes:
            if on_meta:
                modes.enter_context(FlopCounterMode(display=False))
                torch.set_default_device("meta")
            dist.barrier()
            return torch.ones(1).is_meta, is_in_torch_dispatch_mode(), torch.utils._device.CURRENT_DEVICE

    assert run(fn, 3) == [(True, True, torch.device("meta"))] * 2 + [(False, False, None)]
    assert (is_in_torch_dispatch_mode(), torch.utils._device.CURRENT_DEVICE) == (False, None)


def test_the_priority_of_attention_kernels_is_the_ranks_own():
    def fn():
        first = [SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION][dist.get_rank()]
        with sdpa_kernel([first], set_priority=True):
            dist.barrier()
            return torch._C._get_sdp_priority_order()[0] == int(first)

    before = torch._C._get_sdp_priority_order()
    assert run(fn, 2) == [True, True]
    assert torch._C._get_sdp_priority_order() == before


def test_what_a_rank_changes_inside_patch_dict_is_its_own():
    def fn():
        with mock.patch.dict(TABLE):
            dist.barrier()
            TABLE["added"] = dist.get_rank()
            dist.barrier()
            return TABLE["added"]

    assert run(fn, 2) == [0, 1]
    assert TABLE == {"key": "original"}


def test_torchs_other_context_managers_end_with_the_ranks_own_block():
    def fn():
        layer = parametrize.register_parametrization(torch.nn.Linear(1, 1), "weight", torch.nn.ReLU())
        with parametrize.cached(), checkpoint.set_checkpoint_early_stop(False):
            _ = layer.weight
            dist.barrier()
        layer.parametrizations.weight.original.data.fill_(3)
        return layer.weight.item(), checkpoint._enable_checkpoint_early_stop

    assert run(fn, 2) == [(3, checkpoint._enable_checkpoint_early_stop)] * 2


def test_torch_load_builds_the_ranks_own_copy_of_a_safe_class():
    def fn():
        own, file = types.ModuleType("own"), io.BytesIO()
        exec("class Mode: pass", vars(own))
        with mock.patch.dict(sys.modules, own=own), torch.serialization.safe_globals([own.Mode]):
            torch.save(own.Mode(), file)
            dist.barrier()
            loaded = torch.load(io.BytesIO(file.getvalue()))
            dist.barrier()
        return type(loaded) is own.Mode

    assert run(fn, 3) == [True] * 3
