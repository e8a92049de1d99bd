"""Small inputs on which other libraries went wrong. The expected figures are from float64 torch."""

import pytest
import torch
import torch.distributed as dist
from harness import INF, on_ranks

import vcollect as vc

X, T = [0, 1, 2, 5], [2, 0, 1, 1]
ROWS = [[0, 1], [0, 2], [0, 3], [4, 0]]


def check(device, loss, first, value, gradient, *, dim=-1, cut=None, dtype=torch.float32):
    """`loss(x, take, sharding)` on two ranks, where `take` gives this rank's part of a whole list."""
    whole = torch.tensor(first, dtype=dtype, device=device)
    part = slice(cut or 2) if dist.get_rank() == 0 else slice(cut or 2, None)

    def take(values, dtype=dtype):
        return torch.tensor(values, dtype=dtype, device=device)[part]

    world = dist.group.WORLD
    sharding = (
        vc.Sharding(vocab=world, vocab_size=len(first)) if dim else vc.Sharding(batch=world, grad_sync="sum")
    )
    x = whole[part].requires_grad_()
    result = loss(x, take, sharding)
    result.backward()
    assert result.item() == pytest.approx(value, rel=1e-6, abs=3e-7)
    expected = torch.tensor(gradient, dtype=torch.float64).view(whole.shape)[part]
    torch.testing.assert_close(x.grad.cpu().double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-6)


def label(value, x):
    return torch.tensor(value, device=x.device)


@on_ranks(2)
def test_the_gradient_is_not_scaled_by_the_number_of_ranks(device):
    check(
        device,
        lambda x, take, s: vc.kl_div_with_logits(x, take(T), sharding=s),
        X,
        2.459153183,
        [-0.528178, -0.055289, -0.150292, 0.733759],
    )


@on_ranks(2)
def test_0_log_0_is_0(device):
    check(
        device,
        lambda x, take, s: vc.kl_div_with_logits(x, take([1, 0, -INF]), sharding=s),
        [0, 1, -INF],
        0.4621171573,
        [-0.462117, 0.462117, 0],
    )


@on_ranks(2)
def test_bf16_inputs_do_not_make_a_divergence_negative(device):
    check(
        device,
        lambda x, take, s: vc.kl_div_with_logits(x, take([0, 1, 2, 3.03125]), sharding=s),
        [0, 1, 2, 3],
        0.0001112758673,
        [0.000642, 0.001746, 0.004745, -0.007133],
        dtype=torch.bfloat16,
    )


@on_ranks(2)
def test_jsd_where_both_probabilities_underflow(device):
    check(
        device,
        lambda x, take, s: vc.jsd_with_logits(x, take([1, 0, -300]), sharding=s),
        [0, 1, -200],
        0.1109440717,
        [-0.098306, 0.098306, 0],
    )


@on_ranks(2)
def test_smoothing_sees_the_whole_vocabulary(device):
    check(
        device,
        lambda x, _, s: vc.cross_entropy(x, label(1, x), label_smoothing=0.1, sharding=s),
        X,
        3.972172422,
        [-0.018731, -0.90796, 0.02132, 0.90537],
    )


@on_ranks(2)
def test_a_shard_without_the_label_gets_its_gradient(device):
    check(
        device,
        lambda x, _, s: vc.token_stats(x, label(1, x), sharding=s).logprob,
        X,
        -4.072172422,
        [-0.006269, 0.98296, -0.04632, -0.93037],
    )


@on_ranks(2)
def test_entropy_over_a_masked_column(device):
    check(
        device,
        lambda x, _, s: vc.token_stats(x, label(0, x), sharding=s).entropy,
        [0, 1, -INF],
        0.5822031089,
        [0.196612, -0.196612, 0],
    )


@on_ranks(2)
def test_the_mean_is_not_a_mean_of_means(device):
    gradient = [-0.182765, 0.182765, -0.220199, 0.220199, -0.238144, 0.238144, -0.004497, 0.004497]
    check(
        device,
        lambda x, take, s: vc.cross_entropy(x, take([0] * 4, torch.int64), sharding=s),
        ROWS,
        1.626731745,
        gradient,
        dim=0,
        cut=3,
    )


@on_ranks(2)
def test_a_rank_with_every_row_ignored(device):
    gradient = [-0.365529, 0.365529, -0.440399, 0.440399, 0, 0, 0, 0]
    check(
        device,
        lambda x, take, s: vc.cross_entropy(x, take([0, 0, -100, -100], torch.int64), sharding=s),
        ROWS,
        1.720094849,
        gradient,
        dim=0,
    )


def test_a_stride_0_upstream_gradient(device, backend):
    x = torch.tensor(ROWS[:2], dtype=torch.float32, device=device, requires_grad=True)
    value = vc.cross_entropy(x, label([0, 0], x), reduction="none").sum()
    value.backward()
    assert value.item() == pytest.approx(3.440189699, rel=1e-6)
    assert x.grad.flatten().tolist() == pytest.approx([-0.731059, 0.731059, -0.880797, 0.880797], abs=1e-6)


def test_two_empty_states_merge_to_an_empty_one(device, backend):
    values, lse = torch.tensor([[0.0], [0], [5]], device=device), torch.tensor([-INF, -INF, 2], device=device)
    assert [x.tolist() for x in vc.merge_states(values, lse)] == [[5], 2]
    assert [x.tolist() for x in vc.merge_states(values[:2], lse[:2])] == [[0], -INF]


def test_a_base_2_lse_is_merged_in_base_2(device, backend):
    values, lse = vc.merge_states(
        torch.tensor([[0.0], [10]], device=device), torch.tensor([1.0, 3], device=device), base="2"
    )
    assert (values.item(), lse.item()) == pytest.approx((8, 3.321928095), rel=1e-6)


def test_an_argument_that_equals_a_valid_one_is_refused_after_that_one_too(native_only):
    x = torch.zeros(2, 3)
    for valid, equal in ((1, 1.0), (1, True), ((0, 1), (0, 1.0))):
        vc.logsumexp(x, valid)
        with pytest.raises(TypeError, match="dim"):
            vc.logsumexp(x, equal)


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("reduction", ["batchmean", "mean", "sum"])
def test_kl_div_of_no_rows_is_torchs(device, backend, reduction):
    empty = torch.zeros(0, 5, device=device)
    expected = {"batchmean": torch.nan, "mean": torch.nan, "sum": 0}[reduction]
    assert vc.kl_div(empty, empty, reduction=reduction).item() == pytest.approx(expected, nan_ok=True)
    assert torch.nn.functional.kl_div(empty, empty, reduction=reduction).item() == pytest.approx(
        expected, nan_ok=True
    )
