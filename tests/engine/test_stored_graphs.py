"""A graph that `torch.export.save` has stored gives the same values, in either form of the operators."""

import io
import math

import pytest
import torch
from every_operation import assert_close, for_every_operation
from harness import Draw, assert_value

RATE = math.log2(math.e)


def stored(function, inputs):
    module = type("Stored", (torch.nn.Module,), {"forward": lambda self, *arguments: function(*arguments)})()
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, tuple(inputs)), file)
    file.seek(0)
    return torch.export.load(file).module()


@for_every_operation
def test_every_operation_can_be_stored(native_only, operation):
    inputs, others = (operation.inputs("cpu", seed) for seed in (0, 1))
    results = stored(operation, [x.detach() for x in inputs])(*[x.detach() for x in others])
    assert_close(results, operation.expected(others)[: len(results)])


def with_numbered_slots(x, lse):
    """What such graphs hold for logsumexp, for its merge, for merge_states and for kl_div's terms."""
    ops = torch.ops.vcollect
    (rows,) = ops.reduce("logsumexp", [x], [1], [], [RATE], torch.float32, False)
    (state,) = ops.reduce("logsumexp", [lse], [0], [], [RATE], None, True)
    twice, _ = ops.merge("logsumexp", torch.stack([state, state]), [1], [RATE], torch.float32)
    inputs = torch.broadcast_tensors(x, lse[:, None], *state)
    (mean,) = ops.reduce("weighted_sum", inputs, [0], [], [RATE], torch.float32, False)
    (terms,) = ops.map("kl_div", "terms", [x, x.sigmoid()], [1], [0, 1], [], [True, False], None)
    return rows, twice, mean, terms


def test_the_operators_with_numbered_slots_still_load(native_only):
    x, lse = Draw(0).normal(4, 9), Draw(1).normal(4)
    rows, twice, mean, terms = stored(with_numbered_slots, (x * 2, lse + 1))(x, lse)
    x, lse = x.double(), lse.double()
    assert_value(rows, x.logsumexp(1))
    assert_value(twice, lse.logsumexp(0) + math.log(2))
    assert_value(mean, lse.softmax(0) @ x)
    assert_value(terms, x.sigmoid() * (x.sigmoid().log() - x))


def test_any_other_such_call_says_what_to_do():
    with pytest.raises(NotImplementedError, match="trace it again"):
        torch.ops.vcollect.reduce("cross_entropy", [torch.zeros(2, 3)], [1], [], [1.0], torch.float32, True)
