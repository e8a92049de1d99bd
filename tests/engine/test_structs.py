"""Python and the compiler have to agree on a kernel's arguments, or the kernel does not compile."""

import pytest
import torch

from vcollect import _backend, _build
from vcollect._backend import passes
from vcollect._backend.native import cpu, structs, variants

CPU = _build.Target.of(torch.device("cpu"))


def test_a_struct_is_read_with_its_padding_its_arrays_and_its_parts():
    fields = structs.read("passes/kl_div.h", "KlSumGradientParams").fields
    assert {field.name: field.offset for field in fields} == {
        "form": 0,
        "needs_grad_input": 2,
        "needs_grad_target": 3,
        "term_divisor": 4,
        "grad_loss": 8,
    }
    strides = structs.read("job.h", "Layout").fields[-1]
    assert (strides.length, strides.size, strides.nested.name) == (5, 80, "Strides")


@pytest.mark.parametrize(
    "mistake", [{"state_fields": 3}, {"inputs": "X X"}, {"params": "Averaging"}], ids=str
)
def test_a_wrong_entry_in_the_list_of_passes_does_not_compile(monkeypatch, mistake):
    monkeypatch.setitem(passes.PASSES, "cross_entropy", passes.PASSES["cross_entropy"]._replace(**mistake))
    unit = cpu.unit.__wrapped__(variants.merging_variant("cross_entropy"), merges=True)
    with pytest.raises(_build.BuildError, match=r"static.assert"):
        _build.load_library(unit, CPU)


def test_a_parameter_that_is_left_out_is_named(native_only):
    with pytest.raises(KeyError, match="inverse_rate"):
        _backend.run(_backend.Reduction("logsumexp", (0,), ("values",)), (torch.zeros(3),), {"rate": 1.0})


def test_a_missing_header_is_a_build_error():
    with pytest.raises(_build.BuildError, match=r"absent\.h is missing"):
        structs.read("absent.h", "Params")


def test_a_parameter_of_another_dtype_is_refused(native_only):
    request = _backend.Map("scale.forward", (0,), (torch.float32,))
    with pytest.raises(TypeError, match=r"factor is torch\.float64 on cpu; expected torch\.float32"):
        _backend.run(request, (torch.zeros(3),), {"factor": torch.ones((), dtype=torch.float64)})


def test_a_result_that_the_pass_does_not_give_is_refused(backend):
    request = _backend.Reduction("logsumexp", (0,), ("values", "row_status"))
    with pytest.raises(KeyError, match="row_status"):
        _backend.run(request, (torch.zeros(3),), {"rate": 1.0, "inverse_rate": 1.0})
