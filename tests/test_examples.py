"""Every example runs, on virtual ranks and under torchrun, and finds that it matches one device.

Under torchrun it also has to end its process groups before it exits.
"""

import io
import os
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
import torch
from real_ranks import forked_torchrun, run_launcher

from vcollect._cli import main

EXAMPLES = Path(__file__).parents[1] / "examples"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def virtual(ranks, *program, env):
    """Only an example that imports a large library, or has a GPU to hide, is worth a new interpreter."""
    if program[0].name != "distill.py" and not torch.cuda.is_available():
        with mock.patch.dict(os.environ, env), redirect_stdout(io.StringIO()) as stdout:
            code = main(["run", "-n", str(ranks), *map(str, program)])
        return subprocess.CompletedProcess(program, code, stdout.getvalue(), "")
    return run_launcher([sys.executable, "-m", "vcollect", "run", "-n", ranks, *program], env=env)


def assert_matches(result):
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("matches one device") == 1


@pytest.fixture(
    params=[
        pytest.param((virtual, NO_GPU), id="virtual"),
        pytest.param((forked_torchrun, NO_GPU), id="torchrun"),
        pytest.param((virtual, {}), id="virtual-cuda", marks=pytest.mark.gpu),
    ]
)
def launch(request):
    launcher, env = request.param
    return lambda *arguments: launcher(
        *arguments, env={"VCOLLECT_BACKEND": "native", "HF_HUB_OFFLINE": "1", **env}
    )


@pytest.fixture(scope="module")
def tiny_models(tmp_path_factory):
    """The options that name a randomly initialised student and teacher, over an odd vocabulary of bytes."""
    transformers = pytest.importorskip("transformers", reason="needs the examples extra")
    import tokenizers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate([*alphabet, "<|endoftext|>"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    torch.manual_seed(0)
    options = []
    for name, size in (("student", 16), ("teacher", 24)):
        folder = tmp_path_factory.mktemp(name)
        sizes = {"n_embd": size, "n_layer": 1, "n_head": 2, "n_positions": 128, "vocab_size": 257}
        config = transformers.GPT2Config(initializer_range=0.2, bos_token_id=256, eos_token_id=256, **sizes)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder)
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
        options += [f"--{name}", folder]
    return options


def test_distillation(launch, tiny_models):
    result = launch(2, EXAMPLES / "distill.py", *tiny_models, "--steps=8", "--lr=0.01", "--check")
    assert_matches(result)
    before, after = result.stdout.split("the loss went from ")[1].split()[:3:2]
    assert float(after) < 0.9 * float(before)


def test_rl_logprobs(launch):
    assert_matches(launch(4, EXAMPLES / "rl_logprobs.py"))


def test_split_attention(launch):
    assert_matches(launch(3, EXAMPLES / "split_attention.py"))
