"""The manual's recipe beside the real Liger, whose kernels run in Triton's interpreter."""

import pytest
import torch
from harness import assert_value
from libraries import require
from other_libraries import results_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    require("liger_kernel", "triton")
    return results_of("run_liger.py", tmp_path_factory.mktemp("liger"), 1)[0]


def test_the_loss_and_its_gradient_are_ligers(results):
    assert len(results["pairs"]) == 10
    for ours, theirs in results["pairs"]:
        assert_value(ours["value"], theirs["value"].double())
        assert_value(ours["gradient"], theirs["gradient"].double())
    assert [run["value"].dtype for run in results["fp16"]] == [torch.float32] * 2


def test_ligers_function_and_vcollects_module_default_to_batchmean(results):
    *defaults, batchmean = results["defaults"]
    for run in defaults:
        assert_value(run["value"], batchmean["value"].double())


def test_liger_clamps_the_target_and_gives_it_no_gradient(results):
    log_probs, target = (x.double() for x in results["inputs"])
    assert_value(results["eps of 0.1"]["value"], target * (target.clamp(min=0.1).log() - log_probs))
    for ours, theirs in results["pairs"]:
        assert ours["target's gradient"] is not None
        assert theirs["target's gradient"] is None
