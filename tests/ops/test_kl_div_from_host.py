import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import Draw, assert_value

import vcollect as vc
from vcollect._ops import kl_div_from_host as host


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(host, "_CHUNK_BYTES", 4000)


def pair(*shape):
    return (Draw(0).normal(2, *shape) * 3).softmax(-1)


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (1000,), (7, 30), (3, 250), (2, 3, 5, 41)], ids=str)
def test_chunks_cover_the_tensor_once_and_are_small(shape):
    visits = torch.zeros(shape)
    for index in host.chunks(shape, 100):
        assert 0 < visits[index].numel() <= 100
        visits[index] += 1
    assert (visits == 1).all()


def test_an_input_that_requires_a_gradient_is_refused():
    p, q = pair(3, 4)
    with pytest.raises(ValueError, match="target requires a gradient"):
        vc.kl_div_from_host(p, q.requires_grad_())


def test_the_device_has_to_be_a_gpu():
    with pytest.raises(ValueError, match="expected a CUDA device"):
        vc.kl_div_from_host(*pair(3, 4), device="cpu")


@pytest.mark.gpu
def test_the_inputs_have_to_be_on_the_cpu():
    with pytest.raises(ValueError, match="expected a CPU tensor"):
        vc.kl_div_from_host(*pair(3, 4).cuda())


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("reduction", ["batchmean", "mean", "sum", "none"])
@pytest.mark.parametrize("pinned", [False, True])
def test_matches_float64_on_any_layout(backend, small_chunks, reduction, pinned):
    both = pair(13, 3, 1201)
    p, q = both.pin_memory() if pinned else both
    for input, target in [
        (p, q),
        (p.permute(2, 0, 1), q.permute(2, 0, 1)),
        (p[:, 1:, 5:], q[:, :-1, 5:].bfloat16()),
        (p, q[0, 0]),
        (p[0, 0, 0], q[0, 0, 0]),
        (p[:0], q[:0]),
    ]:
        value = vc.kl_div_from_host(input, target, log_input=False, reduction=reduction)
        assert (value.device.type, value.dtype) == ("cpu", torch.float32)
        assert_value(
            value,
            F.kl_div(input.double().log(), target.double(), reduction=reduction),
            rows=39 if reduction == "sum" else 3,
        )


@pytest.mark.gpu
def test_each_rank_streams_its_own_shard(native_only, small_chunks):
    p, q = pair(11, 1201)

    def on_rank():
        sharding = vc.Sharding(batch=dist.group.WORLD, grad_sync="sum")
        return vc.kl_div_from_host(
            *(vc.shard(x, 0, dist.group.WORLD) for x in (p.log(), q)), sharding=sharding
        )

    for value in vc.virtual.run(on_rank, 3):
        assert_value(value, F.kl_div(p.log().double(), q.double(), reduction="batchmean"))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_gpu_memory_stays_under_256_mib(dtype):
    p, q = pair(1, 32768).to(dtype)
    input, target = p.repeat(3000, 1).pin_memory(), q.repeat(3000, 1).pin_memory()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    value = vc.kl_div_from_host(input, target, log_input=False)
    assert torch.cuda.max_memory_allocated() - before < 256 << 20
    assert_value(value, F.kl_div(p.double().log(), q.double(), reduction="batchmean"))
