"""Times a whole training step of a model like Qwen2.5 0.5B: stock, with Liger's fused loss, and patched.

pip install transformers && pip install --no-deps liger-kernel
python benchmarks/training_step.py
"""

import argparse
import copy
import importlib.metadata
from collections.abc import Callable
from typing import Any

import torch
from layer_bench.measure import MIB, cell, take_turns
from transformers import Qwen2Config, Qwen2ForCausalLM

import vcollect as vc

SIZES = {
    "cuda": {"vocab_size": 151936, "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24},
    "cpu": {"vocab_size": 131, "hidden_size": 28, "intermediate_size": 32, "num_hidden_layers": 1},
}
BATCHES = {"cuda": (8, 2048), "cpu": (2, 10)}
IGNORED = 0.0, 0.6  # of each sequence, from its start, as a prompt is
# Each library's default, and then larger chunks, up to all the logits at once.
LIGER_SETTINGS = {"Liger": {}, **{f"Liger {size}": {"chunk_mem_const": size} for size in (8, 32, 256)}}
OWN_SETTINGS = {"vcollect": {}, "vcollect 16384": {"chunk_size": 16384}}


def with_liger(model: Qwen2ForCausalLM) -> Qwen2ForCausalLM:
    """With its loss alone, so that all the models have the same layers."""
    from liger_kernel.transformers import apply_liger_kernel_to_qwen2

    apply_liger_kernel_to_qwen2(rope=False, rms_norm=False, swiglu=False, model=model)
    return model


class Training:
    """A model of its own, with its optimizer."""

    def __init__(self, model: Qwen2ForCausalLM, **keywords: Any) -> None:
        self.model, self.keywords = model, keywords
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step_on(self, tokens: torch.Tensor, labels: torch.Tensor) -> Callable[[], tuple[torch.Tensor]]:
        def step() -> tuple[torch.Tensor]:
            loss = self.model(tokens, labels=labels, use_cache=False, **self.keywords).loss
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            return (loss.detach(),)

        return step

    def held_mib(self) -> float:
        """The weights and the optimizer's state."""
        states = [x for state in self.optimizer.state.values() for x in state.values()]
        return sum(x.nbytes for x in (*self.model.parameters(), *states)) / MIB


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--no-liger", action="store_true")
    parser.add_argument("--device", choices=list(SIZES), default="cuda", help="cpu only checks the script")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    device = torch.device(args.device)

    torch.manual_seed(0)
    heads = {"num_attention_heads": 14, "num_key_value_heads": 2}
    with device:
        stock = Qwen2ForCausalLM(Qwen2Config(**SIZES[args.device], **heads, tie_word_embeddings=True))
        tokens = torch.randint(stock.config.vocab_size, BATCHES[args.device])
    stock.bfloat16().train()
    contenders = {"stock": Training(stock)}
    for name, keywords in {} if args.no_liger else LIGER_SETTINGS.items():
        contenders[name] = Training(with_liger(copy.deepcopy(stock)), **keywords)
    for name, options in OWN_SETTINGS.items():
        contenders[name] = Training(vc.compat.transformers.patch(copy.deepcopy(stock), **options))

    libraries = ["torch", "transformers", *["liger-kernel"] * (not args.no_liger)]
    versions = [f"{name} {importlib.metadata.version(name)}" for name in libraries]
    card = torch.cuda.get_device_name() if args.device == "cuda" else "CPU"
    print(
        card,
        *versions,
        f"{stock.num_parameters() / 1e6:.0f}M parameters",
        f"{tokens.numel()} tokens",
        sep=", ",
    )
    print(f"{'ignored':8}{'':15}{'ms':>9}{'tokens/s':>9}{'over stock':>11}{'peak MiB':>9}{'first loss':>11}")
    for share in IGNORED:
        labels = tokens.clone()
        labels[:, : round(share * tokens.shape[1])] = -100
        steps = {name: each.step_on(tokens, labels) for name, each in contenders.items()}
        losses = {name: step()[0].item() for name, step in steps.items()}
        costs = take_turns(steps, device, args.rounds, settles=True)
        for name, (ms, peak) in costs.items():
            peak = None if peak is None else peak + contenders[name].held_mib()
            times = cell(ms, 8, ".1f") + cell(1e3 * tokens.numel() / ms, 8, ".0f")
            rest = (
                cell(costs["stock"].ms / ms, 10, ".3f") + cell(peak, 8, ".0f") + cell(losses[name], 10, ".4f")
            )
            print(f"{share:<8.0%}{name:15}{times}{rest}", flush=True)


if __name__ == "__main__":
    main()
