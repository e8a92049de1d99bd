"""Programs run on fake tensors, and make the calls and take the memory that they do on real ones."""

import copy
import math
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import rank_programs
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from every_operation import OPERATIONS, with_gradients
from torch._subclasses.fake_tensor import is_fake
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import vcollect as vc
from vcollect.virtual import CollectiveMismatch, Deadlock, run, trace

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def outline(results):
    return tree_map_only(torch.Tensor, lambda tensor: (tensor.shape, tensor.dtype), results)


def real_and_fake(fn, size, *args):
    with trace(memory=True) as real:
        expected = run(fn, size, args)
    with trace() as fake:
        results = run(fn, size, args, fake=True)
    assert outline(results) == outline(expected)
    return real, fake


@pytest.mark.parametrize("program", [*rank_programs.COMMUNICATION, *rank_programs.TRAINING])
def test_a_program_makes_the_same_calls_and_has_the_same_peaks(program):
    real, fake = real_and_fake(program, 4, *["cpu"] * (program in rank_programs.TRAINING))
    if program is rank_programs.pipeline:  # it ends by pickling its weights, which are smaller without data
        assert [e for e in fake if e.dtype != torch.uint8] == [e for e in real if e.dtype != torch.uint8]
    else:
        assert (list(fake), fake.peak_memory) == (list(real), real.peak_memory)


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_every_operation_runs_forward_and_backward(operation):
    def fn():
        inputs = operation.inputs()
        return with_gradients(operation(*inputs, group=dist.group.WORLD), inputs)

    real, fake = real_and_fake(fn, 2)
    assert list(fake) == list(real)


def test_checks_of_agreement_pass():
    def fn():
        with vc.checked():
            split = vc.Sharding(vocab=dist.group.WORLD)
            return vc.cross_entropy(torch.randn(4, 6), torch.randint(12, (4,)), sharding=split).shape

    assert run(fn, 2, fake=True) == [()] * 2


def test_tensors_of_any_size_take_no_memory_and_arguments_become_fake():
    def fn(model):
        x = torch.ones(10**6, 10**6)
        dist.all_reduce(x)
        with ThreadPoolExecutor(1) as pool:
            made_on_a_thread = pool.submit(torch.ones, 1).result()
        return [is_fake(tensor) for tensor in (x, model.weight, copy.deepcopy(model).bias, made_on_a_thread)]

    with trace() as record:
        assert run(fn, 2, (torch.nn.Linear(1, 1),), fake=True) == [[True] * 4] * 2
    assert all(4e12 <= peak < 4e12 + 100 for peak in record.peak_memory)
    assert not is_fake(torch.ones(1))


def test_the_callers_tensors_are_left_alone():
    model = torch.nn.Linear(2, 2)
    before = model.weight.clone()

    def fn():
        model(torch.ones(2)).sum().backward()
        torch.optim.AdamW(model.parameters(), weight_decay=1).step()
        dist.all_reduce(model.weight.data)
        return table.numpy().tolist()

    table = torch.arange(3.0)
    assert run(fn, 2, fake=True) == [[0, 1, 2]] * 2
    assert torch.equal(model.weight, before)


def test_faults_are_named():
    with pytest.raises(CollectiveMismatch, match=r"disagree on shape(.|\n)*test_fake_tensors.py"):
        run(lambda: dist.all_reduce(torch.ones(1 + dist.get_rank())), 2, fake=True)
    with pytest.raises(Deadlock, match="rank 1: returned"):
        run(lambda: dist.get_rank() or dist.recv(torch.ones(1), 1), 2, fake=True)


def test_object_collectives_carry_their_objects():
    assert run(rank_programs.objects, 4, fake=True) == run(rank_programs.objects, 4)


def test_an_item_is_nan_with_one_warning_also_where_torch_knew_it_before_a_collective():
    def fn():
        known = torch.tensor(1.0)
        assert known.item() == 1
        dist.all_reduce(known)
        return known.item(), float(torch.ones(3).sum()), float(f"{torch.ones(3).mean():.3f}")

    with pytest.warns(vc.VirtualRankWarning, match="gives NaN") as caught:
        assert all(math.isnan(value) for values in run(fn, 2, fake=True) for value in values)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    "use",
    [
        lambda x: bool(x.sum() > 0),
        lambda x: bool(x.sum()),
        lambda x: x.argmax().item(),
        lambda x: x.long().tolist(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: torch.equal(x, x + 1),
        lambda x: x.numpy(),
        lambda x: pickle.dumps(x),
    ],
)
def test_what_depends_on_data_is_an_error_that_names_the_line(use):
    with pytest.raises(
        RuntimeError, match=f"at {__file__}:{use.__code__.co_firstlineno}, .* depends on data"
    ):
        run(lambda: use(torch.randn(3)), 1, fake=True)


@pytest.mark.parametrize("distributed", [False, True])
def test_a_real_checkpoint_is_not_overwritten(distributed, tmp_path):
    def save():
        state = {"x": torch.ones(2)}
        dcp.save(state, checkpoint_id=tmp_path) if distributed else torch.save(state, tmp_path / "x.pt")

    run(save, 1)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.warns(vc.VirtualRankWarning, match="nothing is saved"):
        run(save, 1, fake=True)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_program_for_gpus_needs_none():
    def fn():
        rank = dist.get_rank()
        dist.destroy_process_group()
        torch.cuda.set_device(rank % torch.cuda.device_count())
        dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
        with torch.device("cuda"):
            layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 4))
        model = DistributedDataParallel(layers.to(rank).cuda(), device_ids=[rank])
        optimizer = torch.optim.AdamW(model.parameters())
        data = torch.utils.data.TensorDataset(torch.randn(12, 4))
        start, stream = torch.cuda.Event(enable_timing=True), torch.cuda.Stream()
        start.record()
        for (x,) in torch.utils.data.DataLoader(data, 2, sampler=torch.utils.data.DistributedSampler(data)):
            with torch.cuda.stream(stream), torch.autocast("cuda", torch.bfloat16):
                y = checkpoint(model.module, x.to(f"cuda:{rank}", non_blocking=True), use_reentrant=False)
                y = y + model(x.pin_memory().cuda())
            y.sum().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        torch.cuda.synchronize()
        dist.barrier(device_ids=[rank])
        return y.dtype, torch.cuda.max_memory_allocated()

    with trace() as record, warnings.catch_warnings():
        warnings.simplefilter("error", vc.VirtualRankWarning)
        assert run(fn, 2, fake=True) == [(torch.bfloat16, peak) for peak in record.peak_memory]
    assert torch.cuda.Stream.__module__ == "torch.cuda.streams"
