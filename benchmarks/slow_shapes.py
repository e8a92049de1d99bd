"""Times logsumexp on the shapes that are known to be slow, and on their neighbours, at the sweep's size."""

import argparse
import functools
from collections.abc import Iterator

import torch

import vcollect as vc
from vcollect._cli.bench import sweep, timing
from vcollect._cli.errors import UsageError
from vcollect._cli.options import add_device, parse_device, use_device


def cases(device: torch.device) -> Iterator[tuple[str, timing.Call, float, timing.Ceiling]]:
    """A name, the call, the bytes of its limit, and the ceiling for those."""
    size, dtype = sweep.INPUTS[device.type]
    elements, randn = size // dtype.itemsize, functools.partial(torch.randn, dtype=dtype, device=device)
    for gap, widths in enumerate([(2, 4, 7, 10, 11, 13, 15, 16, 17, 24, 31), (9, 65, 255, 1001)]):
        for width in widths:
            x = randn(elements // width, width + gap)[:, :width]
            name = f"rows of {width}{', with gaps' if gap else ''}"
            yield name, functools.partial(vc.logsumexp, x, 1), size * (1 + 1 / width), "read"
    for columns in (elements // 8, elements // 8 + 1):
        call = functools.partial(gradient, randn(8, columns).requires_grad_(), randn(columns))
        yield f"8 by {columns}, with backward", call, size * (3 + 2 / 8), "copy"


def gradient(x: torch.Tensor, upstream: torch.Tensor) -> torch.Tensor:
    return torch.autograd.grad(vc.logsumexp(x, 0), x, upstream)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_device(parser)
    try:
        use_device(device := parse_device(parser.parse_args().device))
    except UsageError as error:
        parser.error(str(error))
    rate = functools.cache(timing.ceiling_rate)
    for name, call, size, ceiling in cases(device):
        print(
            f"{name:32}{size / rate(ceiling, device) / timing.device_seconds(call, device):5.0%} of the limit"
        )


if __name__ == "__main__":
    main()
