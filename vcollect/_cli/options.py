"""Options that several subcommands share."""

import argparse
import contextlib
from collections.abc import Callable

import torch

from vcollect._cli.errors import UsageError


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def number(expected: str, accepts: Callable[[float], bool]) -> Callable[[str], float]:
    """The type of an option that takes some floats. `expected` says which."""

    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if accepts(float(text)):
                return float(text)
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return parse


def add_device(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:INDEX (default: cuda if there is a GPU)")


def parse_device(name: str | None) -> torch.device:
    """The device that `--device` names, present or not. The default is the GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, colon, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    # Torch keeps the index in 8 bits, so a larger one would name another GPU.
    if kind == "cuda" and (not colon or (index.isdecimal() and int(index) < 128)):
        return torch.device("cuda", int(index)) if colon else torch.device("cuda")
    raise UsageError(f"--device is {name!r}, expected cpu, cuda or cuda:INDEX")


def use_device(device: torch.device) -> None:
    """Make the device current, so that timing events are recorded on it."""
    require_device(device)
    if device.index is not None:
        torch.cuda.set_device(device)


def require_device(device: torch.device) -> None:
    """Raise unless this machine has the device."""
    if device.type != "cuda":
        return
    if not torch.cuda.is_available():
        raise UsageError(f"--device is {device}, but torch finds no GPU: 'vcollect doctor' says why")
    if (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"--device is {device}, but the last GPU is cuda:{torch.cuda.device_count() - 1}")


def visible_gpus() -> list[torch.device]:
    """The GPUs that torch can use. Under too old a driver it counts GPUs, but cannot use them."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.device("cuda", index) for index in range(count)]
