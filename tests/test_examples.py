"""Every example runs, on virtual ranks and under torchrun, and finds that it matches one device.

Under torchrun it also has to end its process groups before it exits.
"""

import functools
import io
import json
import os
import runpy
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from real_ranks import forked_torchrun, run_launcher
from safetensors.torch import load_file, save, save_file

import vcollect as vc
from vcollect._cli import main

EXAMPLES = Path(__file__).parents[1] / "examples"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def virtual(ranks, *program, env):
    """Only an example that imports a large library, or has a GPU to hide, is worth a new interpreter."""
    if "import common" not in program[0].read_text() and not torch.cuda.is_available():
        with mock.patch.dict(os.environ, env), redirect_stdout(io.StringIO()) as stdout:
            code = main(["run", "-n", str(ranks), *map(str, program)])
        return subprocess.CompletedProcess(program, code, stdout.getvalue(), "")
    return run_launcher([sys.executable, "-m", "vcollect", "run", "-n", ranks, *program], env=env)


def real(ranks, *program, env):
    """The launcher imports the model's code once for all ranks."""
    preload = ["transformers.models.gpt2.modeling_gpt2"] if "import common" in program[0].read_text() else []
    return forked_torchrun(ranks, *program, preload=preload, env=env)


def assert_matches(result, checks=1):
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("matches one device") == checks


def trend(result, name):
    return [float(word) for word in result.stdout.split(f"the {name} went from ")[1].split()[:3:2]]


@pytest.fixture(
    params=[
        pytest.param((virtual, NO_GPU), id="virtual"),
        pytest.param((real, NO_GPU), id="torchrun"),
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


@pytest.mark.slow
def test_distillation(launch, tiny_models):
    result = launch(2, EXAMPLES / "distill.py", *tiny_models, "--steps=8", "--lr=0.01", "--check")
    assert_matches(result)
    before, after = trend(result, "loss")
    assert after < 0.9 * before


@pytest.mark.slow
def test_grpo(launch, tiny_models):
    options = "--reward=[a-z]", "--steps=16", "--lr=0.01", "--check"
    result = launch(2, EXAMPLES / "grpo.py", "--model", tiny_models[1], *options)
    assert_matches(result)
    before, after = trend(result, "reward")
    assert after > 1.5 * before > 0


@pytest.mark.slow
def test_offline_distillation(launch, tiny_models, tmp_path):
    file = tmp_path / "topk.safetensors"
    options = "--file", file, "--top-k=5", "--steps=12", "--lr=0.01", "--check"
    result = launch(2, EXAMPLES / "distill_topk.py", "store", "train", *tiny_models, *options)
    assert_matches(result, checks=2)
    before, after = trend(result, "loss")
    assert after < 0.9 * before
    assert list(tmp_path.iterdir()) == [file]
    assert {name: (x.dtype, x.shape[2:]) for name, x in load_file(file).items()} == {
        "input_ids": (torch.int64, ()),
        "attention_mask": (torch.bool, ()),
        "topk_ids": (torch.int32, (5,)),
        "topk_logprobs": (torch.float32, (5,)),
    }


@pytest.fixture
def example(tiny_models, monkeypatch):
    """Runs an example in this process, as the only rank, and returns whether its checks passed."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.syspath_prepend(EXAMPLES)

    def start(main, parser, arguments):
        args = parser.parse_args([*map(str, arguments), "--device=cpu"])
        matches.append(main(args, torch.device("cpu")))

    def run(name, *arguments):
        with mock.patch("common.launch", functools.partial(start, arguments=arguments)):
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return matches.pop()

    matches = []
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield run
    dist.destroy_process_group()


def another_programs_tensors():
    """Two lines, of 3 tokens and of 2. The padding holds nonsense."""
    logprobs = torch.tensor([0.5, 0.25]).log().repeat(2, 3, 1)
    logprobs[1, 2] = torch.nan
    return {
        "input_ids": torch.tensor([[5, 6, 7], [8, 9, -100]], dtype=torch.int32),
        "attention_mask": torch.tensor([[1, 1, 1], [1, 1, 0]]),
        "topk_ids": torch.tensor([[[6, 1], [7, 256], [0, 2]], [[9, 3], [4, 5], [999, 999]]]),
        "topk_logprobs": logprobs.half(),
    }


def test_a_student_trains_from_another_programs_file(example, tiny_models, tmp_path):
    save_file(another_programs_tensors(), tmp_path / "file")
    assert example(
        "distill_topk.py", "train", "--file", tmp_path / "file", *tiny_models, "--steps=2", "--check"
    )


def test_the_check_fails_if_the_loss_is_wrong(example, tiny_models, tmp_path, capsys):
    save_file(another_programs_tensors(), tmp_path / "file")
    arguments = "train", "--file", tmp_path / "file", *tiny_models, "--steps=2", "--check"
    with mock.patch.object(vc, "topk_kl_div", functools.partial(vc.topk_kl_div, rest="drop")):
        assert not example("distill_topk.py", *arguments)
    assert "DOES NOT match one device" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("topk_ids", lambda x: None, "no tensor named topk_ids"),
        ("topk_ids", lambda x: x[..., :1], r"shapes have to be .* topk_ids is \[2, 3, 1\]"),
        ("topk_ids", lambda x: x.float(), "topk_ids has to be int32 or int64"),
        ("topk_ids", lambda x: x + 1, "topk_ids runs from 1 to 257, but the vocabulary has 257"),
        ("topk_ids", lambda x: x * 0, "names a token twice"),
        ("input_ids", lambda x: -x, "input_ids runs from -9"),
        ("attention_mask", lambda x: x.flip(1), "has to start with its tokens"),
        ("attention_mask", lambda x: x * 2, "other than 0 and 1"),
        ("topk_logprobs", lambda x: x.long(), "topk_logprobs has to be float32"),
        ("topk_logprobs", lambda x: x.exp(), "not log-probabilities"),
        ("topk_logprobs", lambda x: x / 10, "not log-probabilities"),
        ("topk_logprobs", lambda x: x * torch.nan, "not log-probabilities"),
        ("all", lambda x: x[:0], "are empty"),
        ("all", lambda x: x[:1].repeat_interleave(50, 1), "at most 128 tokens, but a sequence has 150"),
    ],
)
def test_a_bad_tensor_is_named(example, tiny_models, tmp_path, name, change, message):
    tensors = {key: change(x) if name in (key, "all") else x for key, x in another_programs_tensors().items()}
    save_file({key: x.contiguous() for key, x in tensors.items() if x is not None}, tmp_path / "file")
    with pytest.raises(SystemExit, match=message):
        example("distill_topk.py", "train", "--file", tmp_path / "file", *tiny_models)


def test_a_missing_or_damaged_file_is_refused_and_replaced_only_on_request(example, tiny_models, tmp_path):
    def run(*arguments, file=tmp_path / "file"):
        return example("distill_topk.py", *arguments, "--file", file, *tiny_models, "--steps=1")

    with pytest.raises(SystemExit, match="there is no file"):
        run("train")
    with pytest.raises(SystemExit, match="not a folder"):
        run("store", file=tmp_path / "missing" / "file")
    cut_short = save(another_programs_tensors())[:-4]
    (tmp_path / "file").write_bytes(cut_short)
    with pytest.raises(SystemExit, match=r"cannot read .* as safetensors"):
        run("train")
    with pytest.raises(SystemExit, match="--overwrite"):
        run("store")
    disk_is_full = mock.patch("safetensors.torch.save_file", side_effect=OSError("no space"))
    with disk_is_full, pytest.raises(SystemExit, match=r"cannot write .* no space"):
        run("store", "--overwrite")
    assert (tmp_path / "file").read_bytes() == cut_short
    assert run("store", "train", "--overwrite")


def test_a_student_with_the_same_tokens_in_another_order_is_refused(example, tiny_models, tmp_path):
    student = shutil.copytree(tiny_models[1], tmp_path / "student")
    tokenizer = json.loads((student / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (student / "tokenizer.json").write_text(json.dumps(tokenizer))
    models = *tiny_models, "--student", student
    with pytest.raises(SystemExit, match="whose vocabulary is not"):
        example("distill_topk.py", "store", "train", "--file", tmp_path / "file", *models)
    with pytest.raises(SystemExit, match="different vocabularies"):
        example("distill.py", *models)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--answers=1", "at least 2"),
        ("--top-k=258", "has 257 classes"),
        ("--answer-length=200", "at most 128 tokens"),
        ("--reward=(", "not a regular expression"),
        ("--steps=0", "at least 1"),
        ("--prompt-length=100", "no line of the text"),
    ],
)
def test_grpo_names_a_bad_option(example, tiny_models, tmp_path, capsys, option, message):
    (tmp_path / "text").write_text("A short line.")
    with pytest.raises(SystemExit) as stop:
        example("grpo.py", "--model", tiny_models[1], "--text", tmp_path / "text", option)
    assert message in f"{stop.value} {capsys.readouterr().err}"


def test_rl_logprobs(launch):
    assert_matches(launch(4, EXAMPLES / "rl_logprobs.py"))


def test_split_attention(launch):
    assert_matches(launch(3, EXAMPLES / "split_attention.py"))
