"""Times what one rank computes for a KL from logits as 2 to 1024 ranks split the classes.

It reads a narrower shard, and merges more states for each row. Nothing is sent, so one device is enough. On a
GPU, a merge of few states is quicker than its launch, and shows the time of that.
"""

import argparse
import functools

import torch

from vcollect import _backend as backend
from vcollect._cli.bench import timing
from vcollect._cli.errors import UsageError
from vcollect._cli.options import add_device, parse_device, positive_int, use_device
from vcollect._cli.output import print_table
from vcollect._ops.losses.loss import temperature_params

PASS = "kl_logits"
PARAMS = {
    **temperature_params(1),
    "mask": None,
    "mask_is_bool": False,
    "by_row_count": True,
    "denominator": 1.0,
}


def measure(ranks: int, tokens: int, classes: int, device: torch.device) -> list[str]:
    width = -(-classes // ranks)
    shards = torch.randn(2, tokens, width, dtype=torch.bfloat16, device=device).unbind()
    params = {**PARAMS, "vocab_ranks": ranks}
    read = functools.partial(backend.run, backend.Reduction(PASS, (1,), ("state",)), shards, params)
    state = read()["state"]
    states = torch.stack([state.roll(rank, 0) for rank in range(ranks)])  # other rows stand for other ranks
    merge = functools.partial(backend.merge, PASS, states, params, ("values", "saved"))
    reading, merging = (timing.device_seconds(call, device) for call in (read, merge))
    return [
        str(ranks),
        f"{states.nbytes / 2**20:.2f}",
        f"{reading * 1e6:.0f}",
        f"{merging * 1e6:.0f}",
        f"{merging * 1e9 / (ranks * tokens):.2f}",
        f"{merging / reading:.2%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=positive_int, default=4096)
    parser.add_argument("--classes", type=positive_int, default=128256)
    add_device(parser)
    args = parser.parse_args()
    try:
        use_device(device := parse_device(args.device))
    except UsageError as error:
        parser.error(str(error))
    name = backend.backend_name(device, torch.bfloat16)
    print(f"{args.tokens} tokens, {args.classes} classes in bfloat16, on the {name} backend")
    lines = [measure(2**power, args.tokens, args.classes, device) for power in range(1, 11)]
    header = ["ranks", "gathered MiB", "read us", "merge us", "ns per state", "merge over read"]
    print_table(header, lines, numeric=range(len(header)))


if __name__ == "__main__":
    main()
