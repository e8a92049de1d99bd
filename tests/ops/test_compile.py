"""torch.compile, with no graph break. Under torchrun, this file is the program for real ranks."""

import sys

import pytest
import torch
import torch.distributed as dist
from harness import Draw
from real_ranks import torchrun

import vcollect as vc
from vcollect import _backend


def everything(s, t, y, sharding=None, group=None):
    """Each operation once, summed into one loss."""
    stats = vc.token_stats(s, y, temperature=0.7, sharding=sharding)
    weights = s.flip(0)[:, :2]
    parts = [
        vc.logsumexp(s, 1, group=group),
        vc.log_softmax(s, -1, group=group),
        vc.kl_div(s, t.sigmoid(), sharding=sharding),
        vc.kl_div_with_logits(s, t, temperature=2.0, mask=y > 0, sharding=sharding),
        vc.jsd_with_logits(s, t, beta=0.3, reduction="none", sharding=sharding),
        vc.cross_entropy(s, y, label_smoothing=0.1, denominator=(y >= 0).sum(), sharding=sharding),
        stats.logprob - stats.entropy,
        *(vc.merge_states(s, t[:, 0]) if group is None else vc.all_merge_states(weights, t[:, 0], group)),
    ]
    if group is not None:
        parts.append(vc.replicate(vc.all_logsumexp(weights, group), group))
    return sum(part.sin().mean() for part in parts)


def check(device, backend, sizes, *layout):
    """One graph, compiled for the first of `sizes`, gives eager's values and gradients on all."""
    torch._dynamo.reset()
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend=backend)
    for index, (rows, width) in enumerate(sizes):
        draw = Draw(dist.get_rank() if layout else 0, device)
        s, t = (draw.normal(rows, width).requires_grad_() for _ in range(2))
        y = torch.arange(rows, device=device) % 4
        y[1] = -100
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            losses = compiled(s, t, y, *layout), everything(s, t, y, *layout)
        torch.testing.assert_close(*[(loss, torch.autograd.grad(loss, (s, t))) for loss in losses])


def test_one_graph_serves_every_shape(device, native_only):
    check(device, "inductor", [(5, 33), (7, 40), (12, 101)])


@pytest.mark.slow
def test_the_collectives_compile_on_real_ranks(device):
    result = torchrun(2, __file__, device, timeout=400, env={"VCOLLECT_BACKEND": "native"})
    assert result.returncode == 0, result.stdout + result.stderr


def test_options_may_be_variables():
    layer = vc.nn.JSDWithLogitsLoss(temperature=2.0, beta=0.3)

    def loss(s, t, temperature, tokens):
        return (
            layer(s, t, denominator=tokens)
            + layer(t, s)
            + vc.kl_div_with_logits(s, t, temperature=temperature)
        )

    torch._dynamo.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    s, t = Draw(0).normal(4, 9).requires_grad_(), Draw(1).normal(4, 9)
    for options in [(2.0, 5), (2.0, 6), (3.0, 6)]:
        torch.testing.assert_close(compiled(s, t, *options), loss(s, t, *options))


def test_checks_refuse_to_be_compiled_away():
    torch._dynamo.reset()
    compiled = torch.compile(vc.cross_entropy, fullgraph=True, backend="eager")
    x, y = torch.zeros(2, 3), torch.tensor([0, 7])
    assert compiled(x, y).isnan()
    with vc.checked(), pytest.raises(Exception, match=r"cannot run under torch\.compile"):
        compiled(x, y)


def test_opcheck(device, native_only):
    """On the calls that the operations really make."""
    calls = []

    class Record(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "vcollect":
                calls.append((operator, torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, args)))
            return operator(*args, **(kwargs or {}))

    s, t = (x.clone().requires_grad_() for x in Draw(0, device).normal(2, 5, 9))
    with Record():
        everything(s, t, torch.arange(5, device=device)).backward()
        vc.cross_entropy(s, torch.arange(5, device=device), sharding=vc.Sharding(vocab_size=7)).backward()
        states = torch.rand(3, 4, 2, device=device)
        _backend.merge("logsumexp", states, {"rate": 1.0, "inverse_rate": 1.0}, ("values", "state"))
    assert {operator.__name__ for operator, _ in calls} == {"run_reduction.default", "run_map.default"}
    for operator, args in calls:
        torch.library.opcheck(operator, args)


def main(device_type):
    from vcollect._cli.ranks import real_ranks

    with real_ranks(device_type):
        world, rank = dist.group.WORLD, dist.get_rank()
        by_columns = vc.Sharding(vocab=world, vocab_size=19)
        check(device_type, "inductor", [(5, 12), (8, 12)], by_columns, world)
        check(device_type, "aot_eager", [(5, 12), (7, 20)], vc.Sharding(vocab=world), world)
        by_rows = vc.Sharding(batch=world, grad_sync="mean")
        check(device_type, "aot_eager", [(5 + rank, 12), (7, 20)], by_rows, None)


if __name__ == "__main__":
    main(sys.argv[1])
