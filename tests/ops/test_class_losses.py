"""KL, JSD, cross-entropy and token statistics from logits, against float64."""

import contextlib
import copy
import dataclasses
import itertools

import pytest
import references
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import (
    DTYPES,
    INF,
    NAN,
    Draw,
    assert_gradient,
    assert_same_bits_on_all_ranks,
    assert_value,
    counting_collectives,
    exact,
    meshes,
    mine,
    on_ranks,
)

import vcollect as vc

NAMES = ("kl", "jsd", "cross_entropy", "token_stats")
PAIRS = [(a, b) for a in DTYPES for b in DTYPES]


@dataclasses.dataclass
class Case:
    name: str
    logits: list
    labels_or_mask: torch.Tensor | None
    options: dict
    reduction: str = "none"
    denominator: float | torch.Tensor | None = None

    @property
    def labelled(self):
        return len(self.logits) == 1

    def counts(self):
        if self.labelled:
            return self.labels_or_mask != self.options.get("ignore_index", -100)
        return (
            torch.ones_like(self.logits[0][..., 0]).bool()
            if self.labels_or_mask is None
            else self.labels_or_mask.bool()
        )

    def run(self, logits, labels_or_mask, sharding=None):
        if self.name == "token_stats":
            return torch.stack(vc.token_stats(*logits, labels_or_mask, sharding=sharding, **self.options))
        options = {
            "reduction": self.reduction,
            "denominator": self.denominator,
            "sharding": sharding,
            **self.options,
        }
        if self.labelled:
            return vc.cross_entropy(*logits, labels_or_mask, **options)
        return getattr(vc, {"kl": "kl_div_with_logits", "jsd": "jsd_with_logits"}[self.name])(
            *logits, mask=labels_or_mask, **options
        )

    def divisor(self):
        if self.reduction != "mean":
            return 1
        return max(1, self.counts().sum().item()) if self.denominator is None else float(self.denominator)

    def reference(self, leaves):
        rows = (
            getattr(references, self.name)(
                *leaves, *([self.labels_or_mask.long()] if self.labelled else []), **self.options
            )
            * self.counts()
        )
        return rows if self.reduction == "none" else rows.sum() / self.divisor()

    def gradient_sizes(self, upstream):
        """For each input, the size of the terms of its gradient, as docs/numerics.md states it."""
        temperature = self.options.get("temperature", 1)
        logs = [(x.double() / temperature).log_softmax(-1) for x in self.logits]
        scale = upstream.abs()[..., None] / self.divisor() / temperature * self.counts()[..., None]
        p = logs[0].exp()
        if self.labelled:
            label = F.one_hot(self.labels_or_mask.long() * self.counts(), p.shape[-1])
            if self.name == "cross_entropy":
                return [scale * (p + label + self.options.get("label_smoothing", 0) / p.shape[-1])]
            spread = torch.special.entr(p)
            return [
                scale[0] * (p + label)
                + scale[1] * (p + spread + p * spread.sum(-1, keepdim=True))
                + scale[2] * p
            ]
        both = scale * (p + logs[1].exp())
        divergence = getattr(references, self.name)(*[x.double() for x in self.logits], **self.options)
        weighted = both * (
            1 + (logs[0] - logs[1]).abs().nan_to_num(0, 0).clamp(max=100) + divergence[..., None]
        )
        beta = (
            self.options.get("beta", 0.5) if self.name == "jsd" else int(self.options.get("reverse", False))
        )
        return [both if beta == 0 else weighted, both if beta == 1 else weighted]


def random_case(draw, name, rows, width, dtypes=None):
    dtypes = dtypes or draw.choice(PAIRS)
    student = draw.logits(*rows, width)
    masked = draw.normal(*rows, width) > draw.choice([9, 9, 0])
    masked[..., : draw.choice([0, 0, width // 2])] = True
    kept = torch.randint(width, rows, generator=draw.generator).to(draw.device)
    masked.scatter_(-1, kept[..., None], False)
    counts = draw.normal(*rows) < draw.choice([9, 9, 0.5, -9])

    def mask_columns(x, dtype):
        lowest = torch.finfo(dtype).min
        return x.to(dtype).masked_fill(masked, draw.choice([-INF, max(-1e9, lowest), lowest]))

    options = {} if name == "cross_entropy" else {"temperature": draw.choice([1.0, 1.0, 0.7, 4])}
    if name in ("kl", "jsd"):
        teacher = draw.choice([draw.logits(*rows, width), student + 0.01 * draw.normal(*rows, width)])
        options |= (
            {"reverse": draw.random() < 0.4}
            if name == "kl"
            else {"beta": draw.choice([0, 1, 0.5, 0.5, 0.1, 0.9, 0.999])}
        )
        weighting_student = options.get("reverse") or options.get("beta") == 1
        both = weighting_student or draw.random() < 0.5
        logits = [
            mask_columns(student, dtypes[0]) if both else student.to(dtypes[0]),
            mask_columns(teacher, dtypes[1]),
        ]
        labels_or_mask = draw.choice([None, counts, counts.long(), counts.to(dtypes[0])])
    else:
        options["ignore_index"] = draw.choice([-100, -100, 0, width + 5])
        if name == "cross_entropy":
            options["label_smoothing"] = draw.choice([0, 0, 0.1, 1])
        logits = [
            student.to(dtypes[0]) if options.get("label_smoothing") else mask_columns(student, dtypes[0])
        ]
        labels_or_mask = torch.where(counts, kept, options["ignore_index"]).to(
            draw.choice([torch.int64, torch.int32])
        )
    reduction = "none" if name == "token_stats" else draw.choice(["mean", "mean", "sum", "none"])
    denominator = (
        draw.choice([None, None, 7, torch.tensor([2.5], device=draw.device)]) if reduction == "mean" else None
    )
    return Case(name, logits, labels_or_mask, options, reduction, denominator)


def check(draw, case, *, rows=..., columns=slice(None), sharding=None, padding=(0, 0), restride=True):
    """`rows` and `columns` cut out this rank's shard, after each input gains `padding` columns."""
    poisoned = [
        F.pad(x.masked_fill(~case.counts()[..., None], NAN), (0, pad), value=NAN)[rows][..., columns]
        for x, pad in zip(case.logits, padding, strict=False)
    ]
    shards = [draw.restride(x) if restride else x.detach() for x in poisoned]
    wanted = (True,) if case.labelled else draw.choice([(True, False), (True, True), (False, True)])
    for shard, needed in zip(shards, wanted, strict=True):
        shard.requires_grad_(needed)
    labels_or_mask = None if case.labels_or_mask is None else case.labels_or_mask[rows]
    value = case.run(shards, labels_or_mask, sharding)

    leaves = [exact(x) for x in case.logits]
    expected = case.reference(leaves)
    upstream = draw.normal(*expected.shape)
    expected.backward(upstream.double())
    part = (
        ...
        if case.reduction != "none" or rows is ...
        else (slice(None), rows)
        if case.name == "token_stats"
        else rows
    )
    value.backward(draw.restride(upstream[part]))

    assert value.dtype == torch.float32
    assert_value(
        value, expected[part], 1 if case.reduction == "none" else case.counts().sum().item() / case.divisor()
    )
    assert case.labelled or (value >= 0).all()
    averaged = sharding is not None and sharding.grad_sync == "mean" and case.reduction != "none"
    factor = dist.get_world_size(sharding.batch) if averaged else 1
    for shard, before, leaf, size, pad in zip(
        shards, poisoned, leaves, case.gradient_sizes(upstream), padding, strict=False
    ):
        torch.testing.assert_close(shard.detach(), before, rtol=0, atol=0, equal_nan=True)
        if shard.requires_grad:
            gradient, size = (factor * F.pad(x, (0, pad))[rows][..., columns] for x in (leaf.grad, size))
            assert shard.grad.dtype == shard.dtype
            assert_gradient(shard.grad, gradient, size)
            assert (shard.grad[before.isnan()] == 0).all()
    assert torch.equal(case.run([x.detach() for x in shards], labels_or_mask, sharding), value)
    return value


@pytest.mark.parametrize("name", NAMES)
def test_any_shape_stride_dtype_and_option(device, backend, name):
    draw = Draw(0, device)
    for _ in range(200):
        rows = [draw.choice([0, 1, 2, 3, 5, 5]) for _ in range(draw.randint(0, 3))]
        width = draw.choice([1, 2, 7, 16, 33, 130, 1000, 4099])
        case = random_case(draw, name, rows, width)
        if draw.random() < 0.2:
            check(draw, case, sharding=vc.Sharding(vocab_size=width), padding=draw.choices([0, 3, 16], k=2))
        else:
            check(draw, case)


@on_ranks(1, 2, 3, 4, 8)
def test_any_split_by_rows_columns_or_both(device):
    draw = Draw(dist.get_world_size(), device)
    for batch, vocab in meshes():
        for name in NAMES * 3:
            shape, width, pad = (
                (draw.choice([1, 4, 9]), *[2] * draw.randint(0, 1)),
                draw.choice([2, 13, 300]),
                draw.choice([0, 0, 11]),
            )
            case = random_case(draw, name, shape, width, draw.choice([DTYPES[:1] * 2, DTYPES[1:2] * 2]))
            rows = mine(draw.bounds(shape[0], batch.size()), batch)
            bounds = draw.bounds(width + pad, vocab.size())
            draw.shuffle(bounds)
            columns = mine(bounds, vocab)
            sharding = vc.Sharding(
                vocab=vocab,
                batch=batch,
                vocab_start=columns.start,
                vocab_size=width if pad else None,
                grad_sync=draw.choice(["sum", "mean"]),
            )
            with vc.checked() if draw.random() < 0.2 else contextlib.nullcontext():
                value = check(draw, case, rows=rows, columns=columns, sharding=sharding, padding=(pad, pad))
            if case.reduction != "none":
                assert_same_bits_on_all_ranks(value)


@on_ranks(2, 3, 4, 8)
@pytest.mark.filterwarnings("ignore:this rank's shard is as wide")  # 3 classes padded to 48 look whole
def test_the_default_start_fits_equal_padded_and_shard_range_shards(device):
    draw, world = Draw(0, device), dist.group.WORLD
    for width, pad, size in [(24, 0, None), (13, 11, 13), (13, 0, 13), (3, 45, 3), (3, 0, 3)]:
        columns = slice(*vc.shard_range(width + pad, world))
        for name in NAMES:
            case = random_case(draw, name, (5,), width, DTYPES[:1] * 2)
            check(
                draw,
                case,
                columns=columns,
                sharding=vc.Sharding(vocab=world, vocab_size=size),
                padding=(pad, pad),
            )


@pytest.mark.parametrize("name", NAMES)
def test_a_flat_row_beside_one_peak_does_not_drift(device, backend, name):
    x = torch.zeros(2, 2, 128256, device=device)
    x[:, 0, 0], x[:, 1, -1], x[1, :, 5] = 18, 18, 15
    labels = torch.tensor([0, 128255], device=device)
    paired = name in ("kl", "jsd")
    check(Draw(0, device), Case(name, list(x[: 1 + paired]), None if paired else labels, {}), restride=False)


@pytest.mark.parametrize(("width", "late"), [(768, 32), (49152, 2048)])
def test_a_peak_after_a_lower_one_keeps_the_accuracy(device, backend, width, late):
    # A kernel may keep an early maximum for a while. The tail is made of terms near half an ulp of the sums.
    for early, other, tail in itertools.product((-1.5, -2.6, -3.1, -5.5), (-0.5, -3, -4), (-16.6, -17.3)):
        teacher = Draw(0, device).normal(4, width) * 0.05 + tail
        teacher[:, :8], teacher[:, late : late + 8] = early, 0
        student = teacher.clone()
        student[:, :8] = other
        for pair in ((student, teacher), (teacher, student)):
            assert_value(vc.kl_div_with_logits(*pair, reduction="none"), references.kl(*map(exact, pair)))


@on_ranks(1, 3)
def test_a_divergence_from_itself_is_exactly_0(device):
    draw, sharding = Draw(0, device), vc.Sharding(vocab=dist.group.WORLD)
    for dtype in DTYPES[:2]:
        x = draw.logits(5, 3001).masked_fill(draw.normal(5, 3001) > 1, -INF).to(dtype)
        x = vc.shard(x, 1, dist.group.WORLD)
        assert vc.kl_div_with_logits(x, x.clone(), temperature=0.7, sharding=sharding) == 0
        for beta in (0.5, 0.1, 0.7, 1e-9):
            assert vc.jsd_with_logits(x, x.clone(), beta=beta, sharding=sharding) == 0


@on_ranks(1, 2, 4)
def test_a_student_of_minus_infinity_under_an_unmasked_teacher_gives_infinity(device):
    world = dist.group.WORLD
    student = vc.shard(torch.tensor([[0, 1, -INF, -INF]] * 5, device=device), 1, world)
    teacher = torch.tensor([[0, 1, t, -INF] for t in (0, -200, -9999, -1e4, -1e9)], device=device)
    teacher, options = (
        vc.shard(teacher, 1, world),
        {"reduction": "none", "sharding": vc.Sharding(vocab=world)},
    )
    assert vc.kl_div_with_logits(student, teacher, **options).tolist() == [INF, INF, INF, 0, 0]
    assert vc.kl_div_with_logits(teacher, student, reverse=True, **options).tolist() == [INF, INF, INF, 0, 0]


def test_masking_q_by_the_lowest_float_does_not_overflow(device, backend):
    student, teacher = torch.zeros(2, 1, 4000, device=device)
    teacher[0, :1000] = torch.finfo(torch.float32).min
    check(Draw(0, device), Case("kl", [student, teacher], None, {"reverse": True}))


@on_ranks(1, 2)
def test_a_row_with_no_softmax_gives_nan_and_spoils_no_other(device):
    world = dist.group.WORLD
    odd = torch.tensor([[0, 1, 2, 3], [0, 1, NAN, 3], [0, 1, 2, INF], [-INF] * 4], device=device)
    odd, fine, sharding = vc.shard(odd, 1, world), vc.shard(odd[[0] * 4], 1, world), vc.Sharding(vocab=world)
    labels = torch.zeros(4, dtype=torch.int64, device=device)
    for name, tensors, labels_or_mask in [
        *[(name, pair, None) for name in NAMES[:2] for pair in ([odd, fine], [fine, odd])],
        *[(name, [odd], labels) for name in NAMES[2:]],
    ]:
        leaves = [x.clone().requires_grad_() for x in tensors]
        value = Case(name, leaves, labels_or_mask, {}).run(leaves, labels_or_mask, sharding).view(-1, 4)[:2]
        value.sum().backward()
        assert (value.isnan() == value.new_tensor([0, 1, 1, 1])).all()
        for leaf in leaves:
            assert leaf.grad[0].isfinite().all()
            assert leaf.grad[1:].isnan().all()


@on_ranks(2, 4)
def test_the_collectives_are_one_gather_and_one_sum_and_none_backward(device):
    draw = Draw(0, device)
    for batch, vocab in meshes():
        for name in NAMES:
            for reduction in ("none",) if name == "token_stats" else ("none", "mean"):
                logits = [draw.normal(3, 5).requires_grad_() for _ in range(2 if name in NAMES[:2] else 1)]
                labels_or_mask = torch.ones(3, dtype=torch.int64, device=device)
                sharding = vc.Sharding(
                    vocab=vocab, batch=batch, grad_sync="mean", vocab_size=5 * vocab.size() - 1
                )
                with counting_collectives() as calls:
                    Case(name, logits, labels_or_mask, {}, reduction).run(
                        logits, labels_or_mask, sharding
                    ).sum().backward()
                gathers = ["gather"] * (vocab.size() > 1) * (1 + (name == "jsd"))
                assert [call for call, _ in calls] == gathers + ["total"] * (
                    batch.size() > 1 and reduction != "none"
                )


def test_a_denominator_makes_accumulated_gradients_those_of_the_whole_batch(device, backend):
    x = Draw(0, device).normal(6, 9).requires_grad_()
    labels = torch.tensor([1, 2, -100, -100, 3, -100], device=device)
    for part in (slice(0, 2), slice(2, 4), slice(4, 6)):
        vc.cross_entropy(x[part], labels[part], denominator=(labels != -100).sum().cpu()).backward()
    leaf = exact(x)
    F.cross_entropy(leaf, labels).backward()
    torch.testing.assert_close(x.grad, leaf.grad.float())
    assert vc.cross_entropy(x[2:4], labels[2:4], denominator=0) == 0


@pytest.mark.parametrize("name", NAMES)
def test_float64_is_computed_in_float64(device, name):
    draw = Draw(3, device)
    for _ in range(5):
        case = random_case(draw, name, (3,), 6, (torch.float64, torch.float64))
        ours, theirs = ([exact(x) for x in case.logits] for _ in range(2))
        value, expected = case.run(ours, case.labels_or_mask), case.reference(theirs)
        torch.testing.assert_close(value, expected, rtol=1e-11, atol=1e-11)
        torch.testing.assert_close(
            torch.autograd.grad(value.sum(), ours),
            torch.autograd.grad(expected.sum(), theirs),
            rtol=1e-9,
            atol=1e-11,
        )


@on_ranks(2)
def test_the_modules_pass_on_their_options(device):
    draw, sharding = Draw(0, device), vc.Sharding(vocab=dist.group.WORLD)
    s, t, y = draw.normal(3, 4) + dist.get_rank(), draw.normal(3, 4), torch.tensor([1, 0, 1], device=device)
    for module, function, options, tensors, more in [
        (
            vc.nn.KLDivWithLogitsLoss,
            vc.kl_div_with_logits,
            {"temperature": 2, "reverse": True},
            (s, t),
            {"mask": y, "denominator": 5},
        ),
        (
            vc.nn.JSDWithLogitsLoss,
            vc.jsd_with_logits,
            {"beta": 0.2, "temperature": 3, "reduction": "none"},
            (s, t),
            {"mask": y},
        ),
        (
            vc.nn.CrossEntropyLoss,
            vc.cross_entropy,
            {"ignore_index": 0, "label_smoothing": 0.2},
            (s, y),
            {"denominator": 5},
        ),
    ]:
        layer = copy.deepcopy(module(sharding=sharding, **options))
        assert torch.equal(layer(*tensors, **more), function(*tensors, sharding=sharding, **options, **more))
        assert all(f"{name}={value!r}" in repr(layer) for name, value in options.items())
