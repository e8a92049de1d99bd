"""Programs run on fake tensors, and make the calls and take the memory that they do on real ones."""

import copy
import io
import math
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import rank_programs
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from every_operation import for_every_operation_on_two_ranks, with_gradients
from torch import nn
from torch._subclasses.fake_tensor import is_fake
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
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


@for_every_operation_on_two_ranks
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


def peak(fn, *args):
    with trace() as record:
        run(fn, 1, args, fake=True)
    return record.peak_memory[0]


def shard(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (1,))) and None


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.to("cuda", torch.bfloat16),
        lambda model: model.to_empty(device="cuda"),
        lambda model: setattr(model.weight, "data", model.weight.data * 2),
        lambda model: setattr(model, "weight", nn.Parameter(torch.ones(2))),
        lambda model: setattr(model, "running_mean", model.running_mean + 1),
        shard,
    ],
)
def test_the_callers_model_is_not_replaced(change):
    model = nn.BatchNorm1d(2)
    before = copy.deepcopy(model.state_dict())
    run(change, 1, (model,), fake=True)
    with pytest.raises(RuntimeError, match="pass it in args"):
        run(lambda: change(model.cuda()), 1, fake=True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    run(lambda: change is shard and shard(model), 1)


@pytest.mark.filterwarnings("ignore:.*gives NaN")
def test_collectives_and_steps_leave_the_callers_state_alone():
    model, total = nn.Linear(2, 2), torch.ones(3)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(torch.ones(2)).sum().backward()
        optimizer.step()

    step()
    optimizer.zero_grad()
    before = copy.deepcopy(optimizer.state_dict()["state"])
    run(lambda: (step(), dist.all_reduce(total)), 2, fake=True)
    torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)
    assert total.tolist() == [1, 1, 1]
    assert model.weight.grad is None


def test_saving_to_a_file_object_is_an_error_but_real_tensors_travel():
    with pytest.raises(RuntimeError, match=r"bytes that torch\.save writes"):
        run(lambda: torch.save(torch.ones(1), io.BytesIO()), 1, fake=True)
    assert run(lambda: len(pickle.dumps(batch())) > 0, 1, fake=True) == [True]


def test_a_save_that_was_imported_by_name_leaves_the_file_alone(tmp_path):
    save, file = torch.save, tmp_path / "x.pt"
    file.write_text("kept")
    with pytest.raises(RuntimeError, match=r"bytes that torch\.save writes"):
        run(lambda: save(torch.ones(1), file), 1, fake=True)
    assert file.read_text() == "kept"


def test_a_stand_in_that_outlives_its_run_saves_again(tmp_path):
    (save,) = run(lambda: torch.save, 1, fake=True)
    run(lambda: save(torch.ones(1), tmp_path / "x.pt"), 1)
    assert torch.load(tmp_path / "x.pt").item() == 1


def test_a_gradient_scaler_steps():
    def fn():
        model, scaler = nn.Linear(2, 2).cuda(), torch.amp.GradScaler()
        optimizer = torch.optim.AdamW(model.parameters())
        with torch.autocast("cuda"):
            y = model(torch.ones(2, 2))
        scaler.scale(y.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        return y.dtype, scaler.is_enabled(), len(optimizer.state)

    assert run(fn, 1, fake=True) == [(torch.float16, True, 2)]


def batch():
    return next(iter(torch.utils.data.DataLoader([1, 2], 2, num_workers=1, timeout=5)))


@pytest.mark.parametrize(
    "write",
    [
        lambda b: b.add_(10),
        lambda b: b[:1].zero_(),
        lambda b: dist.broadcast(b if dist.get_rank() else torch.tensor([7, 8]), 0),
    ],
)
def test_a_real_tensor_has_no_values_after_a_write(write):
    def fn():
        b = batch()
        assert b.tolist() == copy.deepcopy(b).tolist() == [1, 2]
        write(b)
        if dist.get_rank():
            assert "FakeTensor" in repr(b)
            for read in (b.tolist, b.numpy, (b + 1).tolist, copy.deepcopy(b).tolist, lambda: pickle.dumps(b)):
                with pytest.raises(RuntimeError, match="depends on data"):
                    read()

    run(fn, 2, fake=True)


def test_a_constant_is_forgotten_after_a_write():
    def fn():
        a, b = torch.tensor(0.0), torch.tensor(0.0)
        torch._foreach_add_([a], [torch.ones(2).sum()])
        b.data = torch.ones(2).sum()
        return a.item(), b.item()

    with pytest.warns(vc.VirtualRankWarning, match="gives NaN"):
        assert all(map(math.isnan, run(fn, 1, fake=True)[0]))


def test_a_module_is_converted_while_others_refer_to_its_parameters():
    def fn():
        model = copy.deepcopy(nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1))
        weight = model.layers[0].linear1.weight
        wrapped = DistributedDataParallel(model.cuda().bfloat16()).cuda()
        loss = wrapped(torch.ones(1, 2, 4, dtype=torch.bfloat16)).sum()
        wrapped.to("cuda")
        loss.backward()
        assert weight.grad.dtype == torch.bfloat16
        model.float()
        return weight is model.layers[0].linear1.weight, weight.dtype, weight.grad.dtype

    assert run(fn, 1, fake=True) == [(True, torch.float32, torch.float32)]


def test_attention_keeps_what_a_fused_kernel_keeps():
    def attend(dropout, width):
        q, v = (torch.ones(1, 2, 4096, d, device="cuda", requires_grad=True) for d in (16, width))
        y = nn.functional.scaled_dot_product_attention(q, q, v, dropout_p=dropout, is_causal=True)
        y.sum().backward()
        assert y.shape == v.grad.shape == v.shape

    def layer(dropout):
        x = torch.ones(4096, 1, 16)
        nn.MultiheadAttention(16, 2, dropout).cuda()(x, x, x, need_weights=False)[0].sum().backward()

    def unfused():
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            attend(0.1, 8)

    assert peak(attend, 0.1, 8) < peak(attend, 0.1, 16) == peak(attend, 0.0, 16) < 4096**2 < peak(unfused)
    assert peak(layer, 0.1) == peak(layer, 0.0)


def test_a_file_is_loaded_into_fake_tensors(tmp_path):
    def make():
        model = nn.BatchNorm1d(2)
        return model, torch.optim.AdamW(model.parameters())

    def step(model, optimizer):
        model(torch.ones(2, 2)).sum().backward()
        optimizer.step()

    def fn():
        weights, state = torch.load(tmp_path / "x.pt", map_location="cuda")
        model, optimizer = make()
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        step(model, optimizer)
        return is_fake(weights["weight"]), optimizer.state[model.weight]["step"].item()

    pair = make()
    step(*pair)
    torch.save([each.state_dict() for each in pair], tmp_path / "x.pt")
    assert run(fn, 1, fake=True) == [(True, 2)]


def test_distributed_checkpoints_are_skipped_with_a_warning(tmp_path):
    with pytest.warns(vc.VirtualRankWarning, match="nothing is saved"):
        run(lambda: dcp.async_save({"x": torch.ones(2)}, checkpoint_id=tmp_path).result(), 2, fake=True)
    assert not list(tmp_path.iterdir())
    run(lambda: dcp.save({"x": torch.ones(2)}, checkpoint_id=tmp_path), 1)
    with pytest.warns(vc.VirtualRankWarning, match="nothing is loaded"):
        run(lambda: dcp.load({"x": torch.ones(2)}, checkpoint_id=tmp_path), 2, fake=True)


def test_more_of_what_programs_for_gpus_use():
    def fn():
        layers = nn.Sequential(nn.Linear(2, 3), nn.SyncBatchNorm(3)).cuda()
        nn.init.trunc_normal_(layers[0].weight, std=0.02)
        torch.cuda.set_rng_state(torch.cuda.get_rng_state())
        x = torch.ones(4, 2)
        x.record_stream(torch.cuda.current_stream())
        model = DistributedDataParallel(layers)
        with torch.cuda.nvtx.range("step"):
            model(x).sum().backward()
        torch.optim.AdamW(layers.parameters(), capturable=True).step()
        return torch.cuda.get_device_name()

    with trace() as record:
        assert run(fn, 2, fake=True) == ["fake GPU"] * 2
    assert {(7,), (6,)} <= {event.shape for event in record}  # the statistics, and their gradients
    assert "record_stream" not in vars(torch.Tensor)
