"""Unmodified programs on real training libraries give the same bits on virtual ranks as on two gloo ranks."""

import sys

import jobs
import pytest
import torch
from libraries import require
from real_ranks import run_launcher

import vcollect as vc

pytestmark = pytest.mark.slow


def assert_equal(actual, expected, where="results"):
    """A sum over two ranks does not depend on its order, so there is no tolerance."""
    assert type(actual) is type(expected), where
    if isinstance(expected, dict):
        assert list(actual) == list(expected), where
        for key in expected:
            assert_equal(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_equal(*pair, f"{where}[{index}]")
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=lambda text: f"{where}: {text}")
    else:
        assert actual == expected, where


@pytest.fixture
def compare(tmp_path):
    """Runs a program on real ranks and under each launcher. Returns the results, which must all be equal."""

    def run(program, *launchers):
        real = jobs.results_of(jobs.torchrun, program, tmp_path / "torchrun")
        assert [observed["rank"] for observed in real] == [0, 1]
        for launcher in (jobs.vcollect_run, *launchers):
            name = launcher.__name__
            assert_equal(jobs.results_of(launcher, program, tmp_path / name), real, name)
        return real

    return run


def after_the_caller_has_used_accelerate(program, folder):
    from accelerate import Accelerator

    Accelerator(cpu=True)
    jobs.virtual_run(program, folder)
    assert Accelerator(cpu=True).num_processes == 1


def test_accelerate(compare):
    require("accelerate")
    launchers = jobs.marked_test, jobs.importing_on_each_rank, after_the_caller_has_used_accelerate
    first, second = compare("with_accelerate", *launchers)
    assert first["gathered"] == second["gathered"] == [True, False]
    assert "random_states_1.pkl" in first["files"]
    assert_equal(second["resumed"], second["epochs"][1])


def test_the_hugging_face_trainer(compare):
    require("transformers", "accelerate")
    first, _ = compare("with_trainer", jobs.marked_test)
    assert {"checkpoint-2/rng_state_1.pth", "final/model.safetensors"} <= set(first["files"])
    torch.testing.assert_close(first["saved"], first["weights"])
    torch.testing.assert_close(first["resumed"], first["weights"])


def test_a_tensor_parallel_plan(compare):
    require("transformers", "accelerate")
    first, second = compare("with_tp_plan", jobs.virtual_run)
    name = "model.layers.0.mlp.up_proj.weight"
    assert_equal(torch.cat([first["weights"][name], second["weights"][name]]), first["saved"][name])
    assert first["resumed"] < first["loss"]


def test_trls_sft_trainer(compare):
    require("trl")
    first, _ = compare("with_trl", jobs.virtual_run)
    assert len(first["losses"]) == 4
    torch.testing.assert_close(first["resumed"], first["saved"])


def test_lightnings_trainer(compare):
    require("lightning")
    first, second = compare("with_lightning", jobs.marked_test)
    assert (first["is_first"], second["is_first"]) == ([True, True], [False, False])
    assert len(first["metrics"]) == 2


def test_fabric(compare):
    require("lightning")
    first, _ = compare("with_fabric", jobs.virtual_run)
    assert "state.ckpt" in first["files"]
    assert len(first["metrics"].splitlines()) == 13  # a header, and four steps in each of three epochs


def test_megatron_core(compare):
    """The program starts through a rendezvous, except under `run`, where the group exists already."""
    require("megatron")
    first, second = compare("with_megatron", jobs.virtual_run)
    assert first["files"] == ["shard0.pt", "shard1.pt"]
    assert not torch.equal(first["weights"][0], second["weights"][0])
    assert first["resumed"] < first["losses"][1] < first["losses"][0]


def use_an_accelerator_of_the_callers(folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    with pytest.raises(RuntimeError, match=r"state of accelerate: .* made before the run, for a world of 1"):
        vc.virtual.run(lambda: accelerator.process_index, 2)


def test_an_accelerator_from_before_the_run_is_refused(tmp_path):
    require("accelerate")
    jobs.in_new_process(use_an_accelerator_of_the_callers, tmp_path)


@pytest.mark.gpu
def test_the_trainer_on_one_gpu_gives_what_real_ranks_give_on_the_cpu(tmp_path):
    require("transformers", "accelerate")
    program = "with_trainer_on_any_device"
    real = jobs.results_of(jobs.torchrun, program, tmp_path / "torchrun")
    command = [sys.executable, "-m", "vcollect", "run", "-n", 2, jobs.PROGRAMS / f"{program}.py", tmp_path]
    finished = run_launcher(command, timeout=jobs.TIMEOUT, env={"HF_HUB_OFFLINE": "1"})
    assert finished.returncode == 0, finished.stdout + finished.stderr
    for rank, expected in enumerate(real):
        actual = torch.load(tmp_path / f"{rank}.pt")
        assert (actual.pop("device"), expected.pop("device")) == ("cuda:0", "cpu")
        assert (actual.pop("rank"), actual.pop("files")) == (expected.pop("rank"), expected.pop("files"))
        torch.testing.assert_close(actual, expected)
